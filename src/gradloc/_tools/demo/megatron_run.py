"""The demo on verl 0.7.0 with Megatron: as that on FSDP, but with a mixture of experts that two ranks share."""

WITHOUT_KERNELS = {
    "use_cpu_initialization": True,
    "masked_softmax_fusion": False,
    "persist_layer_norm": False,
    "moe_grouped_gemm": False,
    "moe_permute_fusion": False,
    "gradient_accumulation_fusion": False,
}
