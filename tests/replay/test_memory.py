"""The launcher's default model and row length on an 80 GB card, counted with fake tensors. No GPU runs.

`PYTHONPATH=tests python -m replay.test_memory` prints the figures of docs/replay.md.
"""

import math
import weakref
from contextlib import nullcontext

import pytest
import torch
from replay.plain import CONDITIONS, TEMPERATURE, blamed, made_up_row, plain_pass
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, Qwen3Config
from transformers.modeling_utils import PreTrainedModel

from gradloc._tools.launch.overrides import _PUBLISHED_PROMPT, _PUBLISHED_RESPONSE
from gradloc._tools.replay import models
from gradloc._tools.replay.passes import Scorer

CARD = 80e9
SPARE = 10e9  # for what is not counted: the CUDA context, kernels' workspaces and the allocator's gaps
# Qwen/Qwen3-4B-Instruct-2507
QWEN3_4B = {
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": True,
}


class Card(TorchDispatchMode):
    """Counts the bytes of all fake tensors that are alive. A row's own tensors stay real, since their values steer."""

    def __init__(self, capacity):
        super().__init__()
        self.capacity, self.peak, self.used, self.alive = capacity, 0, 0, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.prim.device.default:  # two calls in three
            return args[0].fake_device
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        if tensors and not any(isinstance(each, FakeTensor) for each in tensors):
            with unset_fake_temporarily():
                return func(*args, **kwargs or {})
        if func is torch.ops.aten._local_scalar_dense.default:
            return 1
        result = func(*args, **kwargs or {})
        for each in tree_leaves(result):
            if isinstance(each, FakeTensor):
                self.hold(each.untyped_storage())
        return result

    def hold(self, storage):
        if id(storage) not in self.alive:
            self.alive.add(id(storage))
            weakref.finalize(storage, self.release, id(storage), storage.nbytes())
            self.used += storage.nbytes()
            self.peak = max(self.peak, self.used)
            if self.used > self.capacity:
                raise torch.OutOfMemoryError

    def release(self, key, size):
        self.alive.remove(key)
        self.used -= size


def lean_pass(model, target):
    Scorer(model, TEMPERATURE, True).measure(target, CONDITIONS)


def peak(run, precision, kernel, capacity=math.inf, **changes):
    """The worst case: a whole row with an entropy term, while an earlier row's gradient is held."""
    target = blamed(made_up_row(_PUBLISHED_PROMPT, _PUBLISHED_RESPONSE, QWEN3_4B["vocab_size"]))
    attention = "eager" if kernel == "eager" else "sdpa"
    chosen_kernel = sdpa_kernel(SDPBackend.MATH) if kernel == "sdpa, unfused" else nullcontext()
    with pytest.MonkeyPatch.context() as patch, FakeTensorMode(allow_non_fake_inputs=True), Card(capacity) as card:
        patch.setattr(PreTrainedModel, "initialize_weights", lambda _: None)
        options = {"dtype": getattr(torch, precision), "attn_implementation": attention}
        model = AutoModelForCausalLM.from_config(Qwen3Config(**QWEN3_4B | changes), **options).eval()
        assert changes or model.num_parameters() == 4_022_468_096
        for each in model.parameters():
            each.grad = torch.empty_like(each)
        assert card.used == pytest.approx(2 * model.num_parameters() * model.dtype.itemsize, rel=1e-3)
        with chosen_kernel:
            run(model, target)
    return card.peak


@pytest.mark.slow
def test_the_largest_variant_fits_a_whole_row_on_the_card():
    assert peak(lean_pass, "float32", "eager") < CARD - SPARE


@pytest.mark.slow
def test_no_other_variant_needs_more():
    """One layer tells, as each further one adds only its weights, their gradient and its input."""
    variants = [(each, kernel) for each in models.precisions("float16") for kernel in ("eager", "sdpa, unfused")]
    largest, *others = (peak(lean_pass, *each, num_hidden_layers=1) for each in variants)
    assert variants[0] == ("float32", "eager") and max(others) < largest


def test_a_plain_pass_does_not_fit_even_in_the_smallest_variant():
    with pytest.raises(torch.OutOfMemoryError):
        peak(plain_pass, "bfloat16", "sdpa, fused", CARD)


if __name__ == "__main__":
    for precision in ("float32", "bfloat16"):
        for kernel in ("eager", "sdpa, unfused", "sdpa, fused"):
            lean, plain = (peak(run, precision, kernel) / 1e9 for run in (lean_pass, plain_pass))
            print(f"| {precision} | {kernel} | {lean:.0f} GB | {plain:,.0f} GB |", flush=True)
