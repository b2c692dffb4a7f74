"""`gradloc.replay`: every variant in turn, and the result."""

import gc
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradloc._record import Culprit, Input, Record
from gradloc._saved import SavedRows
from gradloc._tools.replay import files, models
from gradloc._tools.replay.judgement import judge, match_weights
from gradloc._tools.replay.passes import Scorer
from gradloc._tools.replay.result import CannotReplay, Measured, Replay, Replayed, ReplayedCulprit, ReplayedToken
from gradloc._tools.replay.targets import Target, counted, read_rows, targets_of, witnesses
from gradloc._tools.report import words


def replay(record: str | os.PathLike[str], model: str | os.PathLike[str], *, device: str | None = None) -> Replay:
    """Run a spike's blamed rows again, in several precisions and with several attention kernels.

    Args:
        record: a `spike_*.json` file, with its `.safetensors` file beside it.
        model: a folder in transformers' format or a name on the Hugging Face Hub, with the weights from just before
            the spike.
        device: by default the GPU, if there is one. What does not fit on it is left out, with a warning.

    Returns:
        An object with the fields of `gradloc replay --json`. `print` shows it as the command does.

    Raises:
        ValueError: saying what is missing or wrong, and what to do.
    """
    path = Path(record).expanduser()
    spike = files.read_record(path)
    folder, saved = files.model_folder(model, spike), read_rows(path, spike)
    trials = _Trials(spike, saved, folder, _device(device))
    trials.run_all()

    result = Replay(
        record=str(path),
        model=str(folder),
        global_step=spike.global_step,
        trained_in=saved.conditions.precision,
        temperature=trials.scorer.temperature,
        weights=match_weights(_joined([row.log_probs[counted(row)] for row in trials.witnesses]), trials.witnessed),
        warnings=list(dict.fromkeys(trials.warnings)),
    )
    for target, variants in trials.measured.items():
        _add(result, target, variants, saved)
    _conclude(result, spike, saved)
    return result


class _Trials:
    """Holds one model at a time. What cannot run becomes a warning, and the rest goes on."""

    def __init__(self, record: Record, saved: SavedRows, folder: Path, device: torch.device) -> None:
        self._record, self._saved, self._folder, self._device = record, saved, folder, device
        self.witnesses = witnesses(record, saved)
        self.scorer = Scorer(None, saved.conditions.temperature or 1.0, (record.host or "").startswith("trl"))
        self.measured: dict[Target, list[Measured]] = {each: [] for each in targets_of(record, saved)}
        self.witnessed: list[Tensor] = []  # the witnesses' log-probs, in each variant
        self.warnings: list[str] = []
        self._reasons: list[str] = []

    def run_all(self) -> None:
        for precision in models.precisions(self._saved.conditions.precision):
            for attention in models.kernels(precision, self._device):
                with self._or_left_out(f"{precision} with {attention} attention did not run"):
                    self._run(precision, attention)
                if self._device.type != "cpu":
                    gc.collect()
        if not self.witnessed and not any(self.measured.values()):
            raise CannotReplay(
                f"The model in {self._folder} cannot be run on {self._device}: {self._reasons[0]} A replay needs a "
                "causal language model that transformers 4.56 or later knows, and room for it and its gradient."
            )

    def _run(self, precision: str, attention: str) -> None:
        model, missing = models.load_model(self._folder, precision, attention, self._device)
        models.train_as_recorded(model, self._record)
        self._check(model, missing)
        scorer, conditions = replace(self.scorer, model=model), self._saved.conditions
        variant = f"{precision} with {attention} attention"
        if self.witnesses:
            with self._or_left_out(f"{variant} did not check the weights"):
                if not self.witnessed:
                    scorer = scorer.calibrated(self.witnesses[0], fit_temperature=conditions.temperature is None)
                    self.scorer = replace(scorer, model=None)
                self.witnessed.append(_joined([scorer.log_probs(row) for row in self.witnesses]))
        for target, variants in self.measured.items():
            with self._or_left_out(f"{variant} did not run on rank {target.entry.rank}, row {target.entry.row}"):
                variants.append(Measured(precision, attention, *scorer.measure(target, conditions)))

    @contextmanager
    def _or_left_out(self, what: str) -> Iterator[None]:
        try:
            yield
        except CannotReplay:
            raise
        except Exception as error:  # a model can lack a kernel, and a device the memory
            self._reasons.append(_reason(error, self._device))
            self.warnings.append(f"{what}: {self._reasons[-1]}")

    def _check(self, model: Any, missing: list[str]) -> None:
        size = model.get_input_embeddings().num_embeddings
        largest = max(int(row.input_ids.max()) for row in self._saved.rows.values())
        if largest >= size:
            raise CannotReplay(
                f"The record has token id {largest}, but the model in {self._folder} knows only {size} tokens. "
                f"{files.which_checkpoint(self._record)}"
            )
        if missing:
            self.warnings.append(f"The folder lacks {len(missing)} of the model's weights, such as {missing[0]}.")


def _reason(error: Exception, device: torch.device) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return f"it does not fit in the memory of {device}. Free that device, or give another, such as --device cpu."
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        return "it does not fit in this machine's main memory."
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line.rstrip('.')}."


def _device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise CannotReplay(f"There is no device {name!r} here. Give cpu, or a GPU such as cuda:0.") from error


def _joined(pieces: list[Tensor]) -> Tensor:
    return torch.cat(pieces) if pieces else torch.zeros(0)


def _add(result: Replay, target: Target, variants: list[Measured], saved: SavedRows) -> None:
    entry, conditions = target.entry, saved.conditions
    as_trained = [each for each in variants if each.precision == conditions.precision]
    nearest = next(iter(as_trained[-1:] or variants), Measured("", "", math.nan, math.nan))
    conclusion, explanation = judge(target, variants, conditions, result.weights)
    place = f"rank {entry.rank}, row {entry.row}"
    common = Replayed(
        subject=f"The row at {place}",
        rank=entry.rank,
        row=entry.row,
        recorded_log_prob=target.recorded_log_prob,
        log_prob=nearest.log_prob,
        recorded_grad_norm=target.recorded_norm,
        grad_norm=nearest.grad_norm,
        variants=variants,
        conclusion=conclusion,
        explanation=explanation,
    )
    if not isinstance(entry, Culprit | Input):
        result.sequences.append(common)
        return
    token = ReplayedToken(**vars(common), position=entry.position, token_id=entry.token_id, token_text=entry.token_text)
    if isinstance(entry, Input):
        rows = words.count(target.rows_blamed, "row")
        part = f", of which {len(target.parts)} are replayed" * (len(target.parts) < target.rows_blamed)
        result.inputs.append(replace(token, subject=f"The input {words.token(entry)} in {rows}{part}"))
        return
    weight = abs(float(target.values("weights").sum()))  # padding has none, and a record then divides by 1
    token.subject = f"The token {words.token(entry)} at {place}, position {entry.position}"
    result.culprits.append(
        ReplayedCulprit(
            **vars(token),
            weight=weight,
            recorded_token_grad_norm=math.nan if entry.token_grad_norm is None else entry.token_grad_norm,
            token_grad_norm=nearest.grad_norm / (weight or 1),
        )
    )


def _conclude(result: Replay, record: Record, saved: SavedRows) -> None:
    if result.weights.state == "different":
        result.warnings.append(
            f"These are not the spike's weights. {files.which_checkpoint(record)} If this is that model, training "
            "scored the rows in a way that a replay does not, as with dropout, images or a fault in its own pass."
        )
    if saved.conditions.temperature is None:
        how = "fits the recorded log-probs" if result.weights.state in ("same", "near") else "is a guess"
        result.warnings.append(f"The host did not give its temperature. {result.temperature:g} {how}.")
    if saved.conditions.other_terms:
        result.warnings.append("The loss also uses outputs besides log-probs and entropy. Their gradient is left out.")
    first, *rest = result.blamed
    result.conclusion, result.explanation = first.conclusion, first.explanation
    if rest:
        differing = sum(each.conclusion != first.conclusion for each in rest)
        others = f"For {differing} of the others it differs" if differing else "It is the same for the others"
        result.explanation += f" That is the conclusion on the first that is blamed. {others}."
