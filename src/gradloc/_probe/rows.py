"""What one row of a recorded pass says about its own gradient."""

import math
from typing import Any

import torch
from torch import Tensor

from gradloc._batch import PER_TOKEN_EVIDENCE, unsampled
from gradloc._diagnose.evidence import NotFinite, Observed
from gradloc._probe.tokens import TokenTable, finite
from gradloc._record import Blamed, Culprit, Input, RowText
from gradloc._search.census import Row
from gradloc._search.probe import FirstBad, Measure
from gradloc._search.selection import select_tokens

SOURCES = (
    *("weights", "log_probs", *PER_TOKEN_EVIDENCE),
    *("policy_ratio", "reference_ratio", "entropy", "auxiliary", "loss_scale", "loss"),
)
"""What can be the first value that is not finite, in the order in which a loss uses them."""

_CONTEXT = 24
_MOST_GAP = 100.0  # nats. An infinite gap counts as this, so that it can be compared and stored


class RowView:
    """One row of a token table."""

    def __init__(self, table: TokenTable, index: int, row: Row, vocabulary: int | None) -> None:
        self._table, self._index, self._row, self._vocabulary = table, index, row, vocabulary
        self._counted = table.weights[index] > 0
        self._given = {name: tensor[index] for name, tensor in table.given.items()}
        self._log_probs = table.log_probs[index]
        self._mismatch = None if table.mismatch is None else table.mismatch[index].clamp(-_MOST_GAP, _MOST_GAP)

    def ordinary(self) -> dict[str, float]:
        """Its part in the batch's typical values."""
        if not bool(self._counted.any()):
            return {}
        values = self._factors(self._counted)
        if self._mismatch is not None:
            mismatch = self._mismatch[self._counted]
            values |= {"mismatch": _rms(mismatch), "row_rollout_ratio": float(mismatch.mean().exp())}
        return values

    def observe(self, kind: str, detail: Any, measure: Measure | None, first_bad: FirstBad | None) -> Observed:
        """`detail` is the number of a blamed token, or the position of a blamed input."""
        table, index, samples = self._table, self._index, self._table.recorded.batch.samples
        place: dict[str, Any] = {"rank": self._row.rank, "row": self._row.row, "micro_batch": self._row.micro_batch}
        place["sample"] = None if samples is None else dict(samples[index])
        facts: dict[str, Any] = {"tokens_in_row": int(self._counted.sum())}
        where, column, entry = self._counted, None, Blamed(**place)
        if kind == "token":
            where = table.mask(select_tokens([detail]))[index]
            position = int(where.nonzero())
            column, padding = table.prompt_width + position, not bool(self._counted[position])
            entry = Culprit(**place, position=position, token_id=int(table.ids[index, column]), padding=padding)
            facts["probability"] = float(self._log_probs[position].exp())
        elif kind == "input":
            column = detail
            in_response = column - table.prompt_width if column >= table.prompt_width else None
            token_id = int(table.ids[index, column])
            entry = Input(**place, position=column, token_id=token_id, response_position=in_response)
            facts |= self._input_facts(column)
        if first_bad is not None:
            facts |= {"first_bad_layer": first_bad.layer, "first_bad_pass": first_bad.direction}
        bad = measure is None or not math.isfinite(measure.norm)
        if not_finite := self.not_finite(where if kind == "token" else None) if bad else None:
            facts["not_finite"] = not_finite.source
        if bool(where.any()) and bool(self._counted.any()):
            facts |= self._sampling_facts(where)
        return Observed(
            entry=entry,
            measure=measure,
            values=self._factors(where) if bool(where.any()) else {},
            facts=facts,
            not_finite=not_finite,
            context=None if column is None else self._around(column),
        )

    def not_finite(self, where: Tensor | None = None) -> NotFinite | None:
        """The first source at the tokens whose cotangent is bad, and else anywhere in the row."""
        table, index = self._table, self._index
        spoilt = ~table.pull[index].isfinite() & (True if where is None else where)
        largest = math.log(torch.finfo(table.recorded.log_probs.dtype).max)
        bad = {name: ~values.isfinite() for name, values in self._given.items()}
        bad |= {"weights": ~table.weights[index].isfinite(), "log_probs": ~self._log_probs.isfinite()}
        if "old_log_probs" in self._given:
            bad["policy_ratio"] = spoilt & (self._log_probs - self._given["old_log_probs"] > largest)
        if "ref_log_probs" in self._given:
            bad["reference_ratio"] = spoilt & (self._given["ref_log_probs"] - self._log_probs > largest)
        for output in filter(None, table.cotangents):
            broken = ~(table.cotangents[output].isfinite() & table.output(output).isfinite())
            # What is bad for every term alike comes from the loss as a whole.
            own = (broken[index] if output in table.per_token else broken.any()) & table.cotangent[index].isfinite()
            bad[table.term_of(output)] = own | bad.get(table.term_of(output), False)
        if bool(self._counted.any()) and not bool(table.pull[table.weights > 0].isfinite().any()):
            bad["loss_scale"] = spoilt
        for within in (spoilt, torch.ones_like(spoilt)):
            for source in SOURCES:
                if source in bad and bool((found := bad[source] & within).any()):
                    return NotFinite(source, source != "weights" and not bool((found & self._counted).any()))
        return NotFinite("loss", not bool((spoilt & self._counted).any())) if bool(spoilt.any()) else None

    def text(self) -> tuple[RowText, list[int]]:
        """The row's ids, and a shade for each token of its response."""
        table, index = self._table, self._index
        split, attended, ids = table.prompt_width, table.attended[index], table.ids[index]
        shown = (attended[split:] | table.live[index]).nonzero()
        length = int(shown.max()) + 1 if len(shown) else 0
        sizes = (table.estimate if table.shares is None else table.shares)[index, :length].clamp(min=0)
        shades = finite(sizes / sizes.max()) if length else sizes
        shades = shades.masked_fill(~table.pull[index, :length].isfinite(), 1)
        text = RowText(
            self._row.rank,
            self._row.row,
            token_ids=ids[split : split + length].tolist(),
            shades=[float(f"{shade:.2g}") for shade in shades.tolist()],
            shades_source="estimated" if table.shares is None else "measured",
        )
        return text, ids[:split][attended[:split]].tolist()

    def _around(self, column: int) -> tuple[list[int], list[int]]:
        ids, shown = self._table.ids[self._index], self._table.attended[self._index]
        return ids[:column][shown[:column]][-_CONTEXT:].tolist(), ids[column + 1 :][shown[column + 1 :]][
            :_CONTEXT
        ].tolist()

    def _input_facts(self, column: int) -> dict[str, Any]:
        table = self._table
        facts: dict[str, Any] = {"masked": not bool(table.attended[self._index, column])}
        if table.embedding_norms is not None and bool(table.embedding_norms.any()):
            usual = table.embedding_norms[table.embedding_norms > 0].median()
            facts["embedding_norm"] = float(table.embedding_norms[self._index, column])
            facts["usual_embedding_norm"] = float(usual)
        return facts

    def _sampling_facts(self, where: Tensor) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        if self._vocabulary:
            old, rollout = self._given.get("old_log_probs", self._log_probs), self._given.get("rollout_log_probs")
            facts["unsampled_in_row"] = int((unsampled(old, rollout, self._vocabulary) & self._counted).sum())
        if self._mismatch is not None:
            chosen = self._mismatch[where]
            facts["rollout_ratio"] = float(chosen[chosen.abs().argmax()].exp())
            facts["row_rollout_ratio"] = float(self._mismatch[self._counted].mean().exp())
            if bool((self._given["rollout_log_probs"][where] == -math.inf).any()):
                facts["rollout_log_prob_is_infinite"] = True
            if self._table.bypassed:
                facts["old_log_probs_are_rollout"] = True
        return facts

    def _factors(self, where: Tensor) -> dict[str, float]:
        """Root mean squares over some tokens of the factors whose product is |cotangent|."""
        table, index, given = self._table, self._index, self._given
        weights, pull = table.weights[index], table.pull[index]
        values = {"aggregation_weight": _rms(weights[where]), "pull": float(pull[where].norm())}
        for output in filter(None, table.per_token):
            values[table.term_of(output)] = _rms((table.cotangents[output][index] / weights)[where])
        if "advantages" not in given:
            return values
        load, expected = _rms((pull / weights)[where]), given["advantages"].abs()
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
        if "ref_log_probs" in given or len(table.per_token) > 1:
            values["kl_or_entropy"] = max(load - explained, 0.0)
        if "ref_log_probs" in given:
            values["reference_gap"] = _rms((given["ref_log_probs"] - self._log_probs)[where])
        return values


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
