"""AUROC, AUPRC and concordance, vectorized over bootstrap draws: each draw is a column of weights."""

from typing import NamedTuple

import numpy as np

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.core.jit import compile_kernel
from ehrlab.sampling.outcomes import Outcomes

TARGET_RECALL = 0.8
# Weights are read three times faster in sequence than in the order of the scores, once they exceed the CPU cache.
_MIN_PATIENTS_PER_SEGMENT = 3


class ScoreRanking:
    """The dense ``rank`` of each patient by descending ``score``. Equal scores share a rank.

    ``weight_rows`` is each patient's row in the arrays of counts and weights; by default, each has their own.
    """

    def __init__(self, score: Floats, weight_rows: Ints | None = None) -> None:
        self.weight_rows = weight_rows
        self.rank = np.unique(-score, return_inverse=True)[1].astype(np.int32)

    def get_weight_rows(self, patients: Ints) -> Ints:
        rows = patients if self.weight_rows is None else self.weight_rows.take(patients)
        return rows.astype(np.int32, copy=False)

    def compute_coarse_ranks(self, is_queried: Bools) -> Ints:
        """Return ranks that are odd for the scores of ``is_queried`` patients, and merge all scores between those."""
        has_query = np.bincount(self.rank[is_queried], minlength=len(self.rank)) > 0
        return (2 * np.cumsum(has_query, dtype=np.int32) - has_query).take(self.rank)

    def count_pairs_within_sets(self, case: Bools, sets: Ints) -> tuple[Floats, Floats]:
        """Return, for each case, the concordant pairs (a tie counts one half) and all pairs within its matched set."""
        rank_count = np.int64(len(self.rank))
        key = sets * rank_count + self.rank
        control_keys = np.sort(key[~case])
        first, last = (np.searchsorted(control_keys, (sets + offset) * rank_count) for offset in (0, 1))
        concordant_counts = (
            last - (np.searchsorted(control_keys, key) + np.searchsorted(control_keys, key, side="right")) / 2
        )
        return concordant_counts * case.astype(float), (last - first) * case.astype(float)


class CurveAreas:
    """The areas under the ROC and precision-recall curves of the score of ``ranking``, for the outcome ``case``.

    The patients of one class and coarse rank form a segment. With a rare outcome, its weights are summed first.
    """

    def __init__(self, ranking: ScoreRanking, case: Bools) -> None:
        keys = 2 * ranking.compute_coarse_ranks(case) + case
        is_used = np.bincount(keys) > 0
        self._segments: Ints | None = None
        if is_used.sum() * _MIN_PATIENTS_PER_SEGMENT <= len(case):
            self._segments, self._weight_rows = (np.cumsum(is_used, dtype=np.int32) - 1).take(keys), ranking.weight_rows
            ordered_keys: Ints = np.flatnonzero(is_used)
            self._rows: Ints = np.arange(len(ordered_keys), dtype=np.int32)
        else:
            order = np.argsort(keys, kind="stable")
            ordered_keys, self._rows = keys.take(order), ranking.get_weight_rows(order)
        self._case = ordered_keys % 2 == 1
        self._starts = np.flatnonzero(np.diff(ordered_keys // 2, prepend=-1, append=-1))

    def compute_areas(
        self, weights: Floats, pseudo_control_weight: Floats | float = 0
    ) -> tuple[Floats, Floats, Floats]:
        """Return AUROC, AUPRC, and the precision at the highest threshold with 80% recall.

        In AUROC, a tie counts one half. AUPRC is average precision, not the trapezoidal area. Only AUPRC counts
        ``pseudo_control_weight``: for each draw, the weight of an added control that outscores every patient.
        """
        if self._segments is not None:
            rows = (
                np.empty(0, np.int64) if self._weight_rows is None else self._weight_rows.astype(np.int64, copy=False)
            )
            weights = _sum_segments(self._segments, len(self._rows), weights, rows)
        pseudo_control_weights = pseudo_control_weight + np.zeros(weights.shape[1])
        return _compute_areas(self._rows, self._starts, self._case, weights, pseudo_control_weights)


class _Sweep(NamedTuple):
    """A sequence of patients, in which each event is paired with the patients before its run of tied events."""

    rows: Ints  # in the arrays of counts and weights
    leaves: Ints  # in a prefix-sum tree over score ranks
    is_case: Bools
    run_starts: Ints  # of each run of events at one time
    run_stops: Ints
    level_offsets: Ints  # of the tree's levels, leaves first, followed by its number of nodes
    branching_bits: int  # a node has ``2 ** branching_bits`` children


class Concordance:
    """Harrell's and Uno's C: the proportion of comparable pairs that the score of ``ranking`` orders correctly.

    Equal scores count one half. Two events at one time are not comparable, but an event precedes a censoring at the
    same time. Harrell's C uses all follow-up, which a competing event ends. Uno's C uses events up to the horizon,
    weights each pair by its inverse probability of being observed, and treats a patient with a competing event as never
    having the event.
    """

    def __init__(self, ranking: ScoreRanking, outcomes: Outcomes) -> None:
        order = outcomes.descending_time_order
        self._sweep, self._competing_sweep = _build_sweep(ranking, outcomes, order, outcomes.event), None
        if outcomes.competing.any():
            # Reverse the order, to pair each case with the competing events before it.
            order = order[(outcomes.is_case | outcomes.competing)[order]][::-1].copy()
            self._competing_sweep = _build_sweep(ranking, outcomes, order, outcomes.is_case)

    def compute_indices(self, counts: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Return Harrell's and Uno's C for each column of ``counts`` and of their censoring ``weights``."""
        discordant, pairs = _count_pairs(self._sweep, counts, weights, False)
        if self._competing_sweep:
            competing_counts = _count_pairs(self._competing_sweep, weights, weights, True)
            discordant[1], pairs[1] = discordant[1] + competing_counts[0][1], pairs[1] + competing_counts[1][1]
        harrell, uno = 1 - discordant / (2 * pairs)
        return harrell, uno


def _build_sweep(ranking: ScoreRanking, outcomes: Outcomes, order: Ints, event: Bools) -> _Sweep:
    assert outcomes.duration is not None
    leaves, positions = ranking.compute_coarse_ranks(event).take(order), np.flatnonzero(event.take(order))
    is_boundary = np.ones(len(positions) + 1, bool)
    is_boundary[1:-1] = (np.diff(positions) > 1) | (np.diff(outcomes.duration[order[positions]]) != 0)
    # An update costs a row for each level, and a query half a node's children, so rare events favor a flat tree.
    last_leaf = int(leaves.max(initial=1))
    level_counts = {bits: -(-last_leaf.bit_length() // bits) for bits in range(2, 10)}
    bits = min(level_counts, key=lambda bits: level_counts[bits] * (len(order) + len(positions) * 2 ** (bits - 1)))
    level_offsets = np.cumsum([0, *((last_leaf >> level * bits) + 1 for level in range(level_counts[bits]))])
    runs = positions[is_boundary[:-1]], positions[is_boundary[1:]] + 1
    return _Sweep(ranking.get_weight_rows(order), leaves, outcomes.is_case.take(order), *runs, level_offsets, bits)


@compile_kernel(inline="always")
def _add_row(totals: Floats, total_index: int, rows: Floats, row: int) -> None:
    for draw in range(rows.shape[1]):
        totals[np.uint64(total_index), draw] += rows[np.uint64(row), draw]


@compile_kernel
def _sum_segments(segments: Ints, segment_count: int, weights: Floats, weight_rows: Ints) -> Floats:
    """Sum the ``weights`` of each segment's patients. ``weight_rows`` is empty if each patient has their own row."""
    totals = np.zeros((segment_count, weights.shape[1]))
    for patient in range(len(segments)):
        _add_row(totals, segments[patient], weights, weight_rows[patient] if len(weight_rows) else patient)
    return totals


@compile_kernel
def _compute_areas(
    rows: Ints, starts: Ints, case: Bools, weights: Floats, pseudo_control_weight: Floats
) -> tuple[Floats, Floats, Floats]:
    """``rows`` and ``case`` are in the order of descending scores, and each rank begins at one of ``starts``."""
    draw_count = weights.shape[1]
    # row 0 is controls, row 1 cases
    total, cumulative, tied = np.zeros((1, draw_count)), np.zeros((2, draw_count)), np.zeros((2, draw_count))
    for index in range(len(case)):
        if case[index]:
            _add_row(total, 0, weights, rows[index])
    discordant, precision, precision_at_recall = np.zeros(draw_count), np.zeros(draw_count), np.zeros(draw_count)
    for rank in range(len(starts) - 1):
        has_case = False
        for index in range(starts[rank], starts[rank + 1]):
            has_case |= case[index]
        for index in range(starts[rank], starts[rank + 1]):
            if has_case:
                _add_row(tied, int(case[index]), weights, rows[index])
            else:
                _add_row(cumulative, 0, weights, rows[index])
        for draw in range(draw_count if has_case else 0):
            controls, cases = cumulative[0, draw] + tied[0, draw], cumulative[1, draw] + tied[1, draw]
            discordant[draw] += tied[1, draw] * (cumulative[0, draw] + controls) / 2
            precision[draw] += tied[1, draw] * (cases / (cases + controls + pseudo_control_weight[draw] + 1e-300))
            is_below_recall = cumulative[1, draw] < TARGET_RECALL * (1 - 1e-12) * total[0, draw]
            precision_at_recall[draw] = (
                cases / (cases + controls + 1e-300) if is_below_recall else precision_at_recall[draw]
            )
            cumulative[0, draw], cumulative[1, draw], tied[0, draw], tied[1, draw] = controls, cases, 0, 0
    for draw in range(draw_count):
        discordant[draw] = 1 - discordant[draw] / (cumulative[0, draw] * cumulative[1, draw])
        precision[draw] /= cumulative[1, draw]
        precision_at_recall[draw] *= cumulative[1, draw] / cumulative[1, draw]  # NaN if the draw has no case
    return discordant, precision, precision_at_recall


@compile_kernel
def _count_pairs(sweep: _Sweep, counts: Floats, weights: Floats, is_competing: bool) -> tuple[Floats, Floats]:
    """Count twice the discordant pairs, and all pairs, between each event and the rows before it in ``sweep``.

    In row 0 of both results, an event is weighted by ``counts``. In row 1, only cases count, weighted by
    ``weights**2 / counts``. If ``is_competing``, they are weighted by ``weights``, and paired only with non-events.
    """
    rows, leaves, is_case, run_starts, run_stops, level_offsets, bits = sweep
    draw_count, level_count = counts.shape[1], len(level_offsets) - 1
    tree = np.zeros((level_offsets[-1], draw_count))  # sums the counts of the rows still at risk
    sums = np.zeros((2, draw_count))  # row 0 sums higher scores, row 1 all scores
    discordant, pairs, added_count = np.zeros((2, draw_count)), np.zeros((2, draw_count)), 0
    for run in range(len(run_starts)):
        for index in range(added_count, run_starts[run]):
            for level in range(level_count):
                _add_row(tree, level_offsets[level] + (leaves[index] >> level * bits), counts, rows[index])
        added_count = run_stops[run] if is_competing else run_starts[run]
        for node in range(level_offsets[-2], len(tree)):
            _add_row(sums, 1, tree, node)
        for index in range(run_starts[run], run_stops[run]):
            row, leaf = rows[index], leaves[index]
            for level in range(level_count):
                node = leaf >> level * bits
                for sibling in range(node >> bits << bits, node):
                    _add_row(sums, 0, tree, level_offsets[level] + sibling)
            for draw in range(draw_count):
                discordant_weight, count = 2 * sums[0, draw] + tree[leaf, draw], counts[row, draw]
                weight = weights[row, draw] * is_case[index]
                weight *= 1 if is_competing else weight / max(count, 1)
                discordant[0, draw] += count * discordant_weight
                discordant[1, draw] += weight * discordant_weight
                pairs[0, draw] += count * sums[1, draw]
                pairs[1, draw] += weight * sums[1, draw]
                sums[0, draw] = 0
        for draw in range(draw_count):
            sums[1, draw] = 0
    return discordant, pairs
