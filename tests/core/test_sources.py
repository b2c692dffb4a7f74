"""Data sources whose rewards have different scales, with undivided advantages. All faults here are planted."""

import pytest
import torch
from torch import nn

import gradloc

VOCABULARY, GROUPS, GROUP, WIDTH = 24, 4, 4, 12
ROWS = GROUPS * GROUP
SMALL, LARGE, MIXED = [1] * GROUPS, [10] * GROUPS, [1] * (GROUPS - 1) + [100]


class Loop:
    """Each group comes from the source that scores from 0 to its scale. The weights never change."""

    def __init__(self, folder, *, named=True, gives_rewards=True):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY))
        settings = gradloc.Settings(grad_norm_threshold="auto", on_spike="drop", bisect_dump_dir=folder)
        self.watcher, self.named, self.gives_rewards = gradloc.Watcher(self.model, settings), named, gives_rewards
        self.global_step = 0

    def is_untouched(self, scales, *, on_rewards=1, on_advantages=1, on_backward=1):
        ids = torch.randint(VOCABULARY, (ROWS, WIDTH + 1))
        scale = torch.tensor(scales).repeat_interleave(GROUP)
        rewards = scale * on_rewards * torch.rand(ROWS)
        advantages = on_advantages * (rewards - rewards.view(GROUPS, GROUP).mean(1).repeat_interleave(GROUP))
        batch = gradloc.MicroBatch(
            input_ids=ids,
            weights=torch.full((ROWS, WIDTH), 1 / ROWS / WIDTH),
            advantages=advantages[:, None].expand(-1, WIDTH),
            rewards=rewards if self.gives_rewards else None,
            groups=[row // GROUP for row in range(ROWS)],
            samples=[{"data_source": f"up to {each}"} for each in scale.tolist()] if self.named else None,
        )

        def forward():
            logits = self.model(ids[:, :-1])
            if logits.requires_grad:
                logits.register_hook(lambda grad: grad * on_backward)
            return logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]

        (-batch.weights * batch.advantages * self.watcher.record(forward, batch)).sum().backward()
        self.global_step += 1
        outcome = self.watcher.finish_step(self.global_step, grad_clip=1.0)
        self.watcher.finish_batch()
        self.model.zero_grad()
        return outcome.apply and not outcome.spike

    def cycles(self, count, rare, usual=SMALL):
        """Whether each batch of the `rare` kind was left untouched. The usual ones between them must all be."""
        kept = []
        for _ in range(count):
            assert all(self.is_untouched(usual) for _ in range(5))
            kept.append(self.is_untouched(rare))
        return kept


def warmed_up(folder, **options):
    loop = Loop(folder, **options)
    assert all(loop.is_untouched(SMALL) for _ in range(20))
    return loop


@pytest.mark.parametrize("gives_rewards", [True, False])
@pytest.mark.parametrize("rare", [LARGE, MIXED, [0.01] * GROUPS], ids=str)
def test_a_named_source_loses_nothing_even_if_it_is_first_seen_late(tmp_path, rare, gives_rewards):
    assert all(warmed_up(tmp_path, gives_rewards=gives_rewards).cycles(6, rare))


@pytest.mark.parametrize(("rare", "gives_rewards"), [(LARGE, True), (LARGE, False), (MIXED, True)], ids=str)
def test_without_names_a_scale_is_the_runs_own_once_it_has_come_twice(tmp_path, rare, gives_rewards):
    assert warmed_up(tmp_path, named=False, gives_rewards=gives_rewards).cycles(7, rare) == [False] * 2 + [True] * 5


@pytest.mark.parametrize("named", [True, False])
def test_each_source_still_has_its_spikes_caught(tmp_path, named):
    loop = warmed_up(tmp_path, named=named)
    loop.cycles(4, LARGE)
    faults = ["on_advantages", "on_backward"]
    for scales, fault in [*((SMALL, each) for each in faults), *((LARGE, each) for each in [*faults, "on_rewards"])]:
        assert not loop.is_untouched(scales, **{fault: 10}), (scales, fault)
        assert all(loop.cycles(1, LARGE))


@pytest.mark.parametrize("scale", [0.01, 100])
def test_spikes_are_caught_whatever_the_scale_of_a_runs_rewards(tmp_path, scale):
    loop, usual = Loop(tmp_path), [scale] * GROUPS
    assert all(loop.cycles(4, usual, usual))
    assert not any(loop.is_untouched(usual, **{fault: 10}) for fault in ("on_advantages", "on_backward"))


def test_one_sources_scale_does_not_excuse_anothers_rewards(tmp_path):
    loop = warmed_up(tmp_path)
    for _ in range(4):
        assert all(loop.cycles(1, LARGE)) and not loop.is_untouched(SMALL, on_rewards=10)


def test_a_graders_glitch_in_one_response_never_becomes_a_scale(tmp_path):
    loop, glitch = warmed_up(tmp_path, named=False), torch.ones(ROWS).index_fill(0, torch.tensor(3), 1e4)
    for _ in range(5):
        assert not loop.is_untouched(SMALL, on_rewards=glitch) and all(loop.cycles(1, SMALL))


def test_a_resumed_run_knows_its_scales(tmp_path):
    loop = warmed_up(tmp_path, named=False)
    loop.cycles(1, LARGE)
    loop.watcher.save(tmp_path)
    resumed = Loop(tmp_path, named=False)
    resumed.watcher.load(tmp_path)
    resumed.global_step = loop.global_step
    assert resumed.cycles(3, LARGE) == [False, True, True]
