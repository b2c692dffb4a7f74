"""A Llama model of about 100,000 parameters, a mixture of experts, and their byte tokenizer. None is downloaded."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, Qwen3MoeConfig, Qwen3MoeForCausalLM

PAD, END = 0, 1
VOCABULARY = 258
_CHAT = "{% for message in messages %}{{ message['content'] }}\n{% endfor %}"


def tiny_tokenizer() -> PreTrainedTokenizerFast:
    """One token for each byte, after `PAD` and `END`."""
    symbols = ["<pad>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token=symbols[PAD],
        eos_token=symbols[END],
        chat_template=_CHAT,
        model_input_names=["input_ids", "attention_mask"],
    )


def tiny_model(seed: int = 0, **changes: Any) -> LlamaForCausalLM:
    """Random weights that depend on `seed` alone. `changes` are fields of `LlamaConfig`."""
    fields = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "tie_word_embeddings": False,
        "pad_token_id": PAD,
        "bos_token_id": None,
        "eos_token_id": END,
        "attn_implementation": "sdpa",
    }
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return LlamaForCausalLM(LlamaConfig(**fields | changes))


def tiny_mixture() -> Qwen3MoeForCausalLM:
    """Of the same size, with four experts in each layer, of which a token takes two."""
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
    config = Qwen3MoeConfig(vocab_size=VOCABULARY, head_dim=16, pad_token_id=PAD, eos_token_id=END, **sizes, **experts)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return Qwen3MoeForCausalLM(config)


def save_taught(model: Any, folder: Path, examples: Sequence[tuple[str, str]], steps: int = 120) -> Path:
    """Teach a tiny model these (question, response) pairs, and save it with its tokenizer.

    A question that has several responses is answered with any of them, which gives GRPO its advantages.
    """
    tokenizer = tiny_tokenizer()
    texts = [f"{question}\n{response}{tokenizer.eos_token}" for question, response in examples]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        model(**batch, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
