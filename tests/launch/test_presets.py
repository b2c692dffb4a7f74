"""Each preset, from the launcher through verl's correction and the patched actor, against its formula."""

import math

import pytest
import torch
import torch.distributed as dist
from launch.launching import ACTOR, dry_run

from gradloc import Settings
from gradloc._tools.demo.tiny_model import tiny_model
from gradloc._tools.launch.preflight import compose

PROMPT, WIDTH, MICRO = 3, 5, 2
# Trainer probability over rollout probability. The limits are 0.5 and 5 for a token, and 0.995 and 1.005 for a row.
MISMATCH = torch.tensor(
    [
        [5.1, 1 / 5.1, 4.9, 1 / 4.9, 1.0],
        [0.49, 0.51, 4.0, 1.02, 1.0],  # geometric mean 1.0039
        [0.996, 0.996, 0.996, 0.996, 0.996],
        [1.006, 1.006, 1.006, 1e-6, 1e-6],  # the last two are padding
        [0.994, 0.994, 0.994, 0.994, 0.994],
        [1.004, 1.004, 1.004, 1e6, 1e6],  # the last two are padding
        [30.0, 0.1, 6.0, 0.2, 9.0],  # icepop and seqclip both mask all of this last micro-batch
        [0.4, 0.3, 0.2, 0.1, 0.4],
    ]
)
MASK = (torch.arange(WIDTH) < torch.tensor([5, 5, 5, 3, 5, 3, 5, 5])[:, None]).long()
ADVANTAGES = torch.tensor([1.0, -1.0, 0.5, -2.0, 1.5, -0.5, 1.0, -1.0])[:, None] * MASK
# The policy's ratio to the old one: GSPO's limits are 0.9997 and 1.0004 on a row's geometric mean.
DRIFT = torch.tensor([1.0002, 0.9998, 1.0006, 1.001, 0.999, 0.9995, 1.00035, 0.99965])[:, None]
DRIFT = DRIFT * torch.tensor([1.3, 1 / 1.3, 1.0, 1.0, 1.0])
IDS = torch.randint(2, 258, (len(MASK), PROMPT + WIDTH), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def log_probs_of(model):
    return model(IDS).logits[:, PROMPT - 1 : -1].log_softmax(-1).gather(-1, IDS[:, PROMPT:, None]).squeeze(-1)


def launch(presets, patched_verl, tmp_path, *overrides):
    """A model, and a function that updates it as verl's trainer would and returns the metrics and applied gradient."""
    from verl import DataProto
    from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.actor.dp_actor import DataParallelPPOActor

    settings = f"ppo_micro_batch_size_per_gpu={MICRO} use_dynamic_bsz=False use_torch_compile=False grad_clip=1e9"
    arguments = dry_run(
        f"--preset={presets}",
        f"--output={tmp_path}",
        *(f"{ACTOR}.{setting}" for setting in (*settings.split(), "fsdp_config.dtype=float32", *overrides)),
        f"+{ACTOR}.use_rollout_log_probs=True",  # Else a single update ignores old_log_probs.
        "actor_rollout_ref.model.use_remove_padding=False",
    )
    config, model = compose(patched_verl / "verl", arguments), tiny_model()
    optimizer, applied = torch.optim.SGD(model.parameters(), lr=0), {}
    optimizer.register_step_pre_hook(
        lambda *_: applied.update({n: p.grad.clone() for n, p in model.named_parameters()})
    )
    actor = DataParallelPPOActor(omega_conf_to_dataclass(config.actor_rollout_ref.actor), model, optimizer)
    old = log_probs_of(model).detach() - DRIFT.log()

    def update():
        tensors = {
            "input_ids": IDS,
            "responses": IDS[:, PROMPT:],
            "attention_mask": torch.cat([torch.ones_like(IDS[:, :PROMPT]), MASK], dim=1),
            "position_ids": torch.arange(IDS.shape[1]).expand_as(IDS),
            "response_mask": MASK,
            "advantages": ADVANTAGES,
            "old_log_probs": old,
            "rollout_log_probs": old - MISMATCH.log(),
        }
        batch = DataProto.from_dict(tensors, meta_info={"temperature": 1.0})
        batch, _ = compute_rollout_correction_and_add_to_batch(batch, config.algorithm.rollout_correction)
        return actor.update_policy(batch), dict(applied)

    return model, update


def by_formula(presets):
    """The gradient of the loss as docs/launch.md states it, and the tokens that it keeps."""
    model, kept, weight = tiny_model(), MASK.bool(), torch.ones_like(MISMATCH)
    if "tis" in presets:
        weight = MISMATCH.clamp(max=5)
    if "icepop" in presets:
        weight, kept = MISMATCH, kept & (MISMATCH >= 0.5) & (MISMATCH <= 5)
    if "seqclip" in presets:
        geometric = torch.where(kept, MISMATCH, 1).prod(dim=1, keepdim=True) ** (1 / kept.sum(dim=1, keepdim=True))
        kept = kept & (geometric >= 0.995) & (geometric <= 1.005)
    log_probs = log_probs_of(model)
    log_ratio = log_probs - log_probs.detach() + DRIFT.log()

    def objective(row):
        live = kept[row]
        ratio, low, high = log_ratio[row, live].exp(), 0.8, 1.2
        if "gspo" in presets:  # The row's ratio, with each token's own gradient.
            ratio, low, high = ratio / ratio.detach() * ratio.detach().log().mean().exp(), 0.9997, 1.0004
        advantage = ADVANTAGES[row, live]
        return weight[row, live] * torch.minimum(ratio * advantage, ratio.clamp(low, high) * advantage)

    loss = 0
    for start in range(0, len(MASK), MICRO):
        terms = [objective(row) for row in range(start, start + MICRO) if kept[row].any()]
        if terms:
            mean = torch.stack([term.mean() for term in terms]).mean() if "gspo" in presets else torch.cat(terms).mean()
            loss -= mean * MICRO / len(MASK)
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}, kept


@pytest.mark.parametrize(
    "presets", ["tis", "icepop", "seqclip", "gspo", "tis,seqclip", "icepop,gspo", "tis,seqclip,gspo,layerclip"]
)
def test_the_applied_gradient_follows_the_formula(presets, patched_verl, tmp_path):
    _, update = launch(presets, patched_verl, tmp_path)
    metrics, applied = update()
    expected, kept = by_formula(presets)
    assert kept[-MICRO:].any() == ("icepop" not in presets and "seqclip" not in presets)
    torch.testing.assert_close(applied, expected, rtol=1e-4, atol=1e-6)  # fp32 sums in another order
    assert math.isfinite(metrics["actor/grad_norm"][0])
    assert not list(tmp_path.glob("bisect_dump/spike_*"))


def test_layerclip_holds_an_exploding_layer_to_alpha_times_its_scale(patched_verl, tmp_path):
    model, update = launch("layerclip", patched_verl, tmp_path, "spike_detection=False")
    defaults = Settings()
    for _ in range(defaults.layer_clip_warmup_steps):
        _, healthy = update()
    for parameter in model.model.layers[0].parameters():
        parameter.register_hook(lambda gradient: gradient * 1000)
    _, applied = update()
    alpha = defaults.layer_clip_alpha
    expected = {name: gradient * (alpha if ".layers.0." in name else 1) for name, gradient in healthy.items()}
    torch.testing.assert_close(applied, expected, rtol=1e-4, atol=1e-6)
