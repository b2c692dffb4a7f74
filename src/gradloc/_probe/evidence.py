"""Fetch the facts about what is blamed from the ranks that hold it, and the batch's typical values."""

import math
from collections.abc import Sequence
from statistics import median
from typing import Any

import torch

from gradloc._batch import MOST_MOVE, NEGLIGIBLE_ADVANTAGE, PER_TOKEN_EVIDENCE
from gradloc._diagnose.evidence import DEAD_EMBEDDING, Evidence, Observed
from gradloc._probe.collectives import Collectives
from gradloc._probe.rows import SOURCES, RowView
from gradloc._probe.tokens import TokenTable, finite
from gradloc._search.census import Census
from gradloc._search.probe import Measure
from gradloc._search.run import Finding

# An input can stand in every row of a batch. These bound its record.
_MOST_INPUT_ROWS, _MOST_TEXTS = 64, 16


def gather_evidence(
    finding: Finding, census: Census, tables: Sequence[TokenTable], ranks: Collectives, vocabulary: int | None
) -> Evidence:
    own = [index for index, row in enumerate(census.rows) if row.rank == ranks.topology.data_rank]
    homes = [(table, row) for table in tables for row in range(len(table.ids))]
    views = {index: RowView(*home, census.rows[index], vocabulary) for index, home in zip(own, homes, strict=True)}

    wanted: list[tuple[str, int, Any, Measure | None]] = []
    wanted += [("token", census.row_of(token), token, each) for token, each in finding.culprits.items()]
    wanted += [("row", index, None, each) for index, each in finding.sequences.items()]
    for inputs, joint in finding.inputs:
        wanted += [("input", index, at, joint) for index in list(inputs)[:_MOST_INPUT_ROWS] for at in inputs[index]]
    blamed_rows = list(dict.fromkeys(index for _, index, _, _ in wanted))

    observed = [
        views[index].observe(kind, detail, measure, finding.first_bad.get(index))
        for kind, index, detail, measure in wanted
        if index in views
    ]
    texts = [views[index].text() for index in blamed_rows[:_MOST_TEXTS] if index in views]
    ordinary = [view.ordinary() for index, view in views.items() if index not in blamed_rows]
    sums = [
        sum(float(finite(table.pull)[~table.mask(finding.blamed)].square().sum()) for table in tables),
        sum(float(finite(table.signal)[~table.attended].square().sum()) for table in tables),
        sum(float(finite(table.signal).square().sum()) for table in tables),
        sum(_moves(table) for table in tables),
        sum(int((table.weights > 0).sum()) for table in tables),
    ]
    bad = [] if math.isfinite(finding.remainder.norm) else [view.not_finite() for view in views.values()]

    parts = ranks.exchange_by_data_rank((observed, texts, ordinary, sums, set(bad) - {None}))
    typical = _medians([row for part in parts for row in part[2]])
    pull, at_padding, signal, moves, count = (sum(part[3][index] for part in parts) for index in range(5))
    if pull and finding.blamed and 0 < finding.remainder.norm < math.inf:
        typical["jacobian"] = finding.remainder.norm / math.sqrt(pull)
    sources = [each for part in parts for each in part[4] if each is not None]
    return Evidence(
        observed=sorted((each for part in parts for each in part[0]), key=_largest_first),
        texts=[each for part in parts for each in part[1]],
        typical=typical,
        absent=[name for name in PER_TOKEN_EVIDENCE if name not in tables[0].given],
        not_finite=min(sources, key=lambda each: (SOURCES.index(each.source), each.padding), default=None),
        half_precision=any(table.recorded.computed_in == torch.float16 for table in tables),
        entropy_term=any(table.term_of(index) == "entropy" for table in tables for index in table.per_token if index),
        policy_kl=moves / count / 2 if count else 0.0,
        padding_signal=at_padding / signal if signal else 0.0,
    )


def peaks_at_faulty_input(tables: Sequence[TokenTable], ranks: Collectives) -> bool:
    """Whether the backward signal is largest at padding or a dead embedding, on whichever rank has seen that."""
    peak = faulty_peak = 0.0
    for table in (each for each in tables if each.signal.numel()):
        signal, faulty = finite(table.signal), ~table.attended
        if (norms := table.embedding_norms) is not None:
            faulty |= (norms > 0) & (norms < DEAD_EMBEDDING * norms[norms > 0].median())
        peak, faulty_peak = max(peak, float(signal.max())), max(faulty_peak, float((signal * faulty).max()))
    peak, faulty_peak = map(max, zip(*ranks.exchange((peak, faulty_peak)), strict=True))
    return faulty_peak == peak > 0


def _moves(table: TokenTable) -> float:
    """The summed squares of the log-ratios."""
    moves = finite(table.log_probs - table.given.get("old_log_probs", table.log_probs)).clamp(-MOST_MOVE, MOST_MOVE)
    return 0.0 if table.bypassed else float(moves[table.weights > 0].square().sum())


def _largest_first(observed: Observed) -> float:
    return -observed.measure.norm if observed.measure and math.isfinite(observed.measure.norm) else -math.inf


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
