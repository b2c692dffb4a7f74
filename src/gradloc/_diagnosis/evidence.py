"""Fetch the facts about what is blamed from the ranks that hold it, and the batch's typical values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch
from torch import Tensor

from gradloc._batch import PER_TOKEN_EVIDENCE
from gradloc._engine.ranks import Ranks
from gradloc._engine.tokens import Tokens, finite, on_host
from gradloc._search.census import Census
from gradloc._search.probe import Measure
from gradloc._search.run import Finding
from gradloc._search.selection import select_tokens
from gradloc._trigger import NEGLIGIBLE_ADVANTAGE

# An input can stand in every row of a batch. These bound its record.
_MOST_INPUT_ROWS, _MOST_TEXTS, _CONTEXT = 64, 16, 24


@dataclass(frozen=True, kw_only=True)
class Blamed:
    kind: str  # the record's list: culprits, sequences or inputs
    place: dict[str, Any]  # its fields that say where
    measure: Measure | None
    values: dict[str, float]  # the factors of its gradient that are known, and `pull`, the root of summed cotangent^2
    facts: dict[str, Any]
    context: tuple[list[int], list[int]] | None = None  # the ids before and after it


@dataclass(frozen=True)
class Text:
    rank: int
    row: int
    prompt: list[int]
    response: list[int]
    shades: list[float]


@dataclass(frozen=True)
class Evidence:
    blamed: list[Blamed] = field(default_factory=list)
    texts: list[Text] = field(default_factory=list)
    typical: dict[str, float] = field(default_factory=dict)
    absent: list[str] = field(default_factory=list)  # what the host did not supply
    nonfinite: list[str] = field(default_factory=list)  # tensors that are not finite somewhere in the batch


def gather_evidence(finding: Finding, census: Census, local: Sequence[Tokens], ranks: Ranks) -> Evidence:
    own = [index for index, row in enumerate(census.rows) if row.rank == ranks.data_rank]
    homes = [(tokens, row) for tokens in local for row in range(len(tokens.ids))]
    views = {index: _RowView(*home) for index, home in zip(own, homes, strict=True)}

    wanted: list[tuple[str, int, Any, Measure | None]] = []
    wanted += [("culprits", census.row_of(token), token, each) for token, each in finding.culprits.items()]
    wanted += [("sequences", index, None, each) for index, each in finding.sequences.items()]
    wanted += [("sequences", index, None, None) for index in finding.bad_layers if index not in finding.sequences]
    for inputs, joint in finding.inputs:
        wanted += [("inputs", index, at, joint) for index in list(inputs)[:_MOST_INPUT_ROWS] for at in inputs[index]]
    blamed_rows = list(dict.fromkeys(index for _, index, _, _ in wanted))

    blamed = []
    for kind, index, detail, measure in wanted:
        if index in views:
            row = census.rows[index]
            place = {"rank": row.rank, "row": row.row, "micro_batch": row.micro_batch, "sample": views[index].sample()}
            facts = {"first_bad_layer": finding.bad_layers[index]} if index in finding.bad_layers else {}
            blamed.append(views[index].blamed(kind, detail, measure, place, facts))
    texts = [
        views[each].text(ranks.data_rank, census.rows[each].row) for each in blamed_rows[:_MOST_TEXTS] if each in views
    ]
    ordinary = [view.ordinary() for index, view in views.items() if index not in blamed_rows]
    rest = sum(float(finite(tokens.pull)[~tokens.mask(finding.blamed)].square().sum()) for tokens in local)
    nonfinite = {name for view in views.values() for name in view.nonfinite(slice(None))}

    parts = ranks.exchange_by_data_rank((blamed, texts, ordinary, rest, nonfinite))
    typical = _medians([row for part in parts for row in part[2]])
    pull = math.sqrt(sum(part[3] for part in parts))
    if pull and finding.remainder and finding.blamed and math.isfinite(finding.remainder):
        typical["jacobian"] = finding.remainder / pull
    return Evidence(
        blamed=sorted((each for part in parts for each in part[0]), key=_largest_first),
        texts=[each for part in parts for each in part[1]],
        typical=typical,
        absent=[name for name in PER_TOKEN_EVIDENCE if getattr(local[0].recording.batch, name) is None],
        nonfinite=sorted({name for part in parts for name in part[4]}),
    )


def _largest_first(blamed: Blamed) -> float:
    return -blamed.measure.norm if blamed.measure and math.isfinite(blamed.measure.norm) else -math.inf


def _medians(rows: list[dict[str, float]]) -> dict[str, float]:
    """The median row's values. Zeros do not count: most advantages can be zero."""
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            if 0 < value < math.inf:
                columns.setdefault(name, []).append(value)
    if "advantage" in columns:
        least = NEGLIGIBLE_ADVANTAGE * min(max(columns["advantage"]), 1)
        columns["advantage"] = [value for value in columns["advantage"] if value > least]
    return {name: median(values) for name, values in columns.items()}


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


class _RowView:
    def __init__(self, tokens: Tokens, row: int) -> None:
        self._tokens, self._row = tokens, row
        self._counted = tokens.weights[row] > 0
        batch = tokens.recording.batch
        given = {name: getattr(batch, name) for name in PER_TOKEN_EVIDENCE}
        self._given = {name: on_host(tensor[row]) for name, tensor in given.items() if tensor is not None}
        self._log_probs = tokens.log_probs[row]
        self._mismatch = None  # log of trainer probability over rollout probability
        if "rollout_log_probs" in self._given:
            rollout, old = self._given["rollout_log_probs"], self._given.get("old_log_probs")
            # Some setups copy the rollout's log-probs into the old ones.
            self._bypassed = old is None or torch.equal(old, rollout)
            self._mismatch = (self._log_probs if old is None or self._bypassed else old) - rollout

    def sample(self) -> dict[str, Any] | None:
        samples = self._tokens.recording.batch.samples
        return None if samples is None else dict(samples[self._row])

    def nonfinite(self, where: Any) -> list[str]:
        named = {"log_probs": self._log_probs, **self._given}
        return [name for name, values in named.items() if not bool(values[where].isfinite().all())]

    def ordinary(self) -> dict[str, float]:
        if not bool(self._counted.any()):
            return {}
        values = self._factors(self._counted)
        if self._mismatch is not None:
            values["mismatch"] = _rms(self._mismatch[self._counted])
        return values

    def blamed(
        self, kind: str, detail: Any, measure: Measure | None, place: dict[str, Any], facts: dict[str, Any]
    ) -> Blamed:
        tokens, row = self._tokens, self._row
        where, column = self._counted, None
        if kind == "culprits":
            where = tokens.mask(select_tokens([detail]))[row]
            position = int(where.nonzero())
            column = tokens.prompt_width + position
            place |= {"position": position, "padding": not bool(self._counted[position])}
            facts["probability"] = float(self._log_probs[position].exp())
        elif kind == "inputs":
            column = detail
            place |= {"position": column, "response_position": column - tokens.prompt_width}
            if column < tokens.prompt_width:
                place["response_position"] = None
        context = None
        if column is not None:
            place["token_id"] = int(tokens.ids[row, column])
            ids, shown = tokens.ids[row], tokens.attended[row]
            context = (
                ids[:column][shown[:column]][-_CONTEXT:].tolist(),
                ids[column + 1 :][shown[column + 1 :]][:_CONTEXT].tolist(),
            )

        facts["tokens_in_row"] = int(self._counted.sum())
        if bad := self.nonfinite(where if kind == "culprits" else slice(None)):
            facts["not_finite"] = ", ".join(bad)
        if self._mismatch is not None and bool(self._counted.any()):
            row_mismatch = self._mismatch[self._counted]
            worst = row_mismatch[row_mismatch.abs().argmax()]
            facts["rollout_ratio"] = float((self._mismatch[where][0] if kind == "culprits" else worst).exp())
            facts["row_rollout_ratio"] = float(row_mismatch.mean().exp())
            if self._bypassed:
                facts["old_log_probs_are_rollout"] = True
        values = self._factors(where) if bool(where.any()) else {}
        return Blamed(kind=kind, place=place, measure=measure, values=values, facts=facts, context=context)

    def _factors(self, where: Tensor) -> dict[str, float]:
        """Root mean squares over some tokens of the factors whose product is |cotangent|."""
        tokens, row, given = self._tokens, self._row, self._given
        weights, pull = tokens.weights[row], tokens.pull[row]
        values = {"aggregation_weight": _rms(weights[where]), "pull": float(pull[where].norm())}
        load = _rms((pull / weights)[where])
        if "advantages" not in given:
            return values
        expected = given["advantages"].abs()
        values["advantage"] = _rms(expected[where])
        if "importance_weights" in given:
            values["importance_weight"] = _rms(given["importance_weights"][where])
            expected = expected * given["importance_weights"]

        # A loss may use no ratio, the token's, or the row's mean or product. It is the one that fits the cotangent.
        ratios = [torch.ones_like(expected)]
        if "old_log_probs" in given:
            change = self._log_probs - given["old_log_probs"]
            logs = [change, change[self._counted].mean(), change[self._counted].sum()]
            ratios += [log.clamp(-20, 20).exp().expand_as(change) for log in logs]
        fits = [(_rms((expected * ratio)[where]), ratio) for ratio in ratios]
        explained, ratio = min(
            fits, key=lambda fit: abs(math.log(fit[0] / load)) if 0 < fit[0] < math.inf and 0 < load < math.inf else 0
        )
        if "old_log_probs" in given:
            values["policy_ratio"] = _rms(ratio[where])
        entropy = _rms((tokens.other_cotangent[row] / weights)[where])
        if "ref_log_probs" in given or entropy:
            values["kl_or_entropy"] = max(load - explained, 0.0)
            values["entropy"] = entropy
        if "ref_log_probs" in given:
            values["reference_gap"] = _rms((given["ref_log_probs"] - self._log_probs)[where])
        return values

    def text(self, rank: int, name: int) -> Text:
        tokens, row = self._tokens, self._row
        split, attended = tokens.prompt_width, tokens.attended[row]
        shown = (attended[split:] | tokens.live[row]).nonzero()
        length = int(shown.max()) + 1 if len(shown) else 0
        prior = tokens.prior[row, :length]
        shades = finite(prior / prior.max()) if length else prior
        shades = shades.masked_fill(~tokens.pull[row, :length].isfinite(), 1)
        ids = tokens.ids[row]
        return Text(
            rank,
            name,
            ids[:split][attended[:split]].tolist(),
            ids[split : split + length].tolist(),
            [float(f"{shade:.2g}") for shade in shades.tolist()],
        )
