"""The attention that stands in for flash-attn, against plain attention on one sequence at a time."""

import torch

from gradloc._tools.demo.cpu_attention import install_attention
from gradloc._tools.demo.tiny_model import tiny_model

SEQUENCES = [torch.arange(10, 15), torch.tensor([99]), torch.arange(40, 47)]


def packed_logits(model):
    positions = torch.cat([torch.arange(len(sequence)) for sequence in SEQUENCES])
    return model(input_ids=torch.cat(SEQUENCES)[None], position_ids=positions[None], use_cache=False).logits[0]


def test_packed_rows_give_the_logits_and_gradients_of_separate_rows():
    model, oracle = tiny_model(attn_implementation=install_attention()), tiny_model(attn_implementation="eager")
    packed = packed_logits(model)
    separate = torch.cat([oracle(sequence[None]).logits[0] for sequence in SEQUENCES])
    torch.testing.assert_close(packed, separate)
    packed.square().mean().backward()
    separate.square().mean().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in oracle.parameters()])


def test_padding_on_either_side_is_ignored():
    ids, mask = torch.tensor([[0, 0, 7, 8, 9, 0]]), torch.tensor([[0, 0, 1, 1, 1, 0]])
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    model = tiny_model(attn_implementation=install_attention())
    padded = model(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=False).logits
    torch.testing.assert_close(padded[:, 2:5], tiny_model(attn_implementation="eager")(ids[:, 2:5]).logits)


def test_a_nan_stays_in_its_own_sequence():
    model = tiny_model(attn_implementation=install_attention())
    model.get_input_embeddings().weight.data[99] = torch.nan
    assert packed_logits(model).isnan().any(dim=1).nonzero().flatten().tolist() == [5]
