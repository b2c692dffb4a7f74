"""What arguments do on the TRL that is installed: a real trainer's loss, advantages and sampling, on small input."""

import contextlib
import functools
import io
import warnings
from types import SimpleNamespace

import torch
from trl import GRPOConfig, GRPOTrainer

from gradloc import Settings
from gradloc._diagnose.advice import Option, advise
from gradloc._tools.demo.tiny_model import END, tiny_model, tiny_tokenizer
from gradloc.hosts._trl_host import TrlHost
from support.hosts import on_trl
from support.hosts.scene import GROUP

LENGTHS, WIDTH, LOG_PROB = (2, 3, 12, 12, 12, 5, 4, 4), 12, -12.0
MASK = torch.arange(WIDTH) < torch.tensor(LENGTHS)[:, None]
_MICRO = 2
_DEFAULTS = {
    **{"use_vllm": True, "loss_type": "grpo", "bf16": False, "gradient_accumulation_steps": len(MASK) // _MICRO},
    **{"vllm_importance_sampling_mode": "token_truncate", "vllm_importance_sampling_clip_max": 3.0},
}
_model = functools.cache(tiny_model)


def _save(folder):
    _model().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


class _OnATable(GRPOTrainer):
    """Its log-probs and entropies are given."""

    outputs = None

    def _get_per_token_logps_and_entropies(self, *_, **__):
        return *self.outputs, None


class Trial:
    """One set of arguments. `GRPOConfig` checks them as they are; the trainer then has a stand-in for vLLM's engine."""

    def __init__(self, folder, **arguments):
        self._folder, self._arguments = folder, _DEFAULTS | arguments
        with warnings.catch_warnings(action="ignore"):
            self.args = GRPOConfig(str(folder), use_cpu=True, **self._arguments)
        self.host = TrlHost("trl", Settings())
        self.host.read(self.args)
        self._scene = SimpleNamespace(
            model=_model,
            save=_save,
            prompts=[torch.tensor([END + 2])] * len(MASK),
            responses=[torch.full((length,), END + 3) for length in LENGTHS],
            advantages=torch.tensor([1000.0, 0, 1, 0, 1, 0, 1, 0]),  # the rewards
        )

    @functools.cached_property
    def trainer(self):
        arguments = dict(self._arguments)
        vllm = arguments.pop("use_vllm")
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            trainer = on_trl.build(self._scene, self._folder, trainer_class=_OnATable, vllm=vllm, **arguments)
        trainer.current_gradient_accumulation_steps = trainer.args.gradient_accumulation_steps
        trainer.model.train()
        return trainer

    def pasted(self, overrides):
        return Trial(self._folder, **self._arguments | eval(f"dict({', '.join(overrides)})"))

    def follow(self, change):
        """How the advice came out, `pasted`, `in force` or `words`, and the trial after it."""
        options = (Option("Do it.", change), Option("In force.", only_if_on=change))
        advice = advise(options, self.host)
        if not advice.overrides:
            return "in force" if advice.text == "In force." else "words", self
        after = self.pasted(advice.overrides)
        assert not advise(options, after.host).overrides, "it is advised again"
        return "pasted", after

    def _batch(self, gaps=0.0):
        """`gaps` are the old log-probs less the rollout's."""
        old = torch.full(MASK.shape, LOG_PROB)
        self._scene.rollout_log_probs = [row[kept] for row, kept in zip(old - gaps, MASK, strict=True)]
        self.trainer.outputs = old, None
        return self.trainer._generate_and_score_completions([{"prompt": str(row // GROUP)} for row in range(len(MASK))])

    def advantages(self):
        return self._batch()["advantages"]

    def coefficients(self, *, shifts=0.0, gaps=0.0, advantage=1, reference_gap=0):
        """The size of the loss's derivative by each token's log-prob, and by its entropy."""
        old = torch.full(MASK.shape, LOG_PROB)
        batch = self._batch(gaps) | {"old_per_token_logps": old, "ref_per_token_logps": old + reference_gap}
        batch["advantages"] = torch.full((len(MASK),), float(advantage))
        outputs = torch.stack([old + shifts, torch.ones(MASK.shape)]).requires_grad_()
        for rows in torch.arange(len(MASK)).split(_MICRO):
            self.trainer.outputs = outputs[:, rows]
            inputs = {name: each[rows] if getattr(each, "ndim", 0) else each for name, each in batch.items()}
            self.trainer.compute_loss(self.trainer.model, inputs).backward()
        return outputs.grad.abs()

    def weights(self, gaps):
        """The factor by which a gap between trainer and rollout multiplies each token's coefficient."""
        return torch.where(MASK, self.coefficients(gaps=gaps)[0] / self.coefficients()[0], 0)

    def sampling(self):
        """What transformers samples with. TRL gives vLLM the same arguments, with the same precedence."""
        config = self.trainer.generation_config
        return {name: getattr(config, name) for name in ("temperature", "top_p", "top_k", "min_p")}

    def assert_nothing_else_changes(self, after, *changed):
        aspects = {
            "loss": lambda trial: trial.coefficients().tolist(),
            "advantages": lambda trial: trial.advantages().tolist(),
            "sampling": Trial.sampling,
        }
        for name, aspect in aspects.items():
            assert name in changed or after is self or aspect(self) == aspect(after), name
