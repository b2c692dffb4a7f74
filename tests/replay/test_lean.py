"""The passes that save memory give what a plain pass gives. tests/hosts runs these under transformers 5 too."""

import math
from unittest import mock

import peft
import pytest
import torch
from replay.plain import CONDITIONS, TEMPERATURE, blamed, made_up_row, plain_pass
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3 import modeling_qwen3

from gradloc._tools.replay import lean, models
from gradloc._tools.replay.passes import Scorer

VOCABULARY, PROMPT, RESPONSE = 50, 6, 14
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 32}
LONG_ROPE = {"rope_type": "longrope", "factor": 4.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
MODELS = {
    "dense": ("qwen3", GROUPED | {"tie_word_embeddings": True, "attention_dropout": 0.5}),
    "experts": ("qwen3_moe", GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    "lora": ("llama", GROUPED),
    "capped-sliding": ("gemma2", GROUPED | {"final_logit_softcapping": 2.0, "sliding_window": 5}),
    "learnt-positions": ("gpt2", {}),
    "decoder-called-directly": ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 16}),
    "long-rope": ("llama", GROUPED | {"max_position_embeddings": 16, "rope_scaling": LONG_ROPE}),
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Uneven parts: 15 queries of 20, 3 heads of 4, and 4 positions of 14."""
    monkeypatch.setattr(lean, "MOST_SCORES", 3 * 20 * 20)
    monkeypatch.setattr(lean, "MOST_LOGITS", 4 * VOCABULARY)


@pytest.fixture
def load(tmp_path):
    def saved_and_loaded(name, kernel, precision="float32"):
        kind, fields = MODELS[name]
        torch.manual_seed(0)
        tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
        config = AutoConfig.for_model(kind, **SIZES, **fields, **tokens, initializer_range=0.2)
        model = AutoModelForCausalLM.from_config(config)
        model.save_pretrained(tmp_path)
        if name == "lora":
            adapter = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5)
            peft.get_peft_model(model, adapter).save_pretrained(tmp_path / "lora_adapter")
        model, _ = models.load_model(tmp_path, precision, kernel, torch.device("cpu"))
        models.train_as_recorded(model, mock.Mock(layers=None))
        return model

    return saved_and_loaded


def row(**options):
    return made_up_row(PROMPT, RESPONSE, VOCABULARY, **options)


def gradient(model):
    """An expert that no token took has none."""
    grads = [torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters()]
    return torch.cat([each.flatten().double() for each in grads])


def assert_as_plain(model, target, tolerance):
    log_probs, expected = plain_pass(model, target), gradient(model)
    model.zero_grad()
    with mock.patch.object(model, "zero_grad"):
        log_prob, norm = Scorer(model, TEMPERATURE, True).measure(target, CONDITIONS)
    assert (gradient(model) - expected).norm() < tolerance * expected.norm()
    assert (log_prob, norm) == pytest.approx((log_probs.mean().item(), expected.norm().item()), rel=tolerance)
    model.zero_grad()
    return log_probs


@pytest.mark.parametrize("kernel", ["eager", "sdpa"])
@pytest.mark.parametrize("name", MODELS)
def test_a_lean_pass_gives_the_plain_gradient(load, name, kernel):
    model = load(name, kernel)
    assert_as_plain(model, blamed(row(), position=3), 1e-4)
    assert_as_plain(model, blamed(row(), row(masked=[2, 9], seed=1)), 1e-4)
    expected = assert_as_plain(model, blamed(row()), 1e-4)
    torch.testing.assert_close(Scorer(model, TEMPERATURE, True).log_probs(row()), expected)


@pytest.mark.parametrize("kernel", ["eager", "sdpa"])
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_in_16_bits_only_the_rounding_of_sums_differs(load, precision, kernel):
    assert_as_plain(load("dense", kernel, precision), blamed(row()), 4 * torch.finfo(getattr(torch, precision)).eps)


def test_sdpa_with_a_bias_for_each_head_is_split_with_it():
    query, key, value, bias = torch.randn(4, 1, 4, 20, 20, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, bias, 0.0)
    with lean.recomputing(torch.nn.Identity()):
        found = torch.nn.functional.scaled_dot_product_attention(query, key, value, bias, 0.0)
    torch.testing.assert_close(found, expected)


def test_a_pass_stops_after_the_blamed_token_and_makes_only_its_logits(load):
    model, lengths = load("dense", "sdpa"), {"embedded": [], "scored": []}
    for name, module in [("embedded", model.get_input_embeddings()), ("scored", model.get_output_embeddings())]:
        module.register_forward_hook(lambda _, __, output, name=name: lengths[name].append(output.shape[1]))
    Scorer(model, TEMPERATURE, True).measure(blamed(row(), position=3), CONDITIONS)
    assert lengths["embedded"] == [PROMPT + 4] and set(lengths["scored"]) == {1}


def test_a_later_token_still_spoils_a_gradient_that_was_not_finite(load):
    model, spoilt = load("learnt-positions", "eager"), row()
    model.transformer.wpe.weight.data[PROMPT + RESPONSE - 1] = math.inf
    _, norm = Scorer(model, TEMPERATURE, True).measure(blamed(spoilt, position=3, recorded_norm=math.nan), CONDITIONS)
    assert math.isnan(norm)


def test_a_token_that_leading_padding_predicts_is_given_the_whole_row(load):
    assert_as_plain(load("dense", "eager"), blamed(row(masked=range(PROMPT)), position=0), 1e-4)


def test_a_row_without_a_response_adds_nothing(load):
    assert_as_plain(load("dense", "sdpa"), blamed(row(), made_up_row(PROMPT, 0, VOCABULARY)), 1e-4)


def test_a_pass_that_fails_leaves_torch_and_the_model_as_they_were(load):
    def state():
        layer = set(vars(model.model.layers[0]))
        return torch.nn.functional.scaled_dot_product_attention, modeling_qwen3.eager_attention_forward, layer

    model = load("dense", "eager")
    before = state()
    model.model.layers[0].mlp.up_proj.weight.register_hook(mock.Mock(side_effect=torch.OutOfMemoryError, __name__=""))
    with pytest.raises(torch.OutOfMemoryError):
        Scorer(model, TEMPERATURE, True).measure(blamed(row()), CONDITIONS)
    assert state() == before and all(each.grad is None for each in model.parameters())
