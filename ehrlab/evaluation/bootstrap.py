"""The cluster bootstrap. A seed gives every metric the same draws, so differences between methods are paired."""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from ehrlab.core.arrays import Bools, Floats, Ints, make_batch_slices
from ehrlab.core.memory_limit import release_free_memory
from ehrlab.evaluation.discrimination import CurveAreas, ScoreRanking
from ehrlab.models.forest.intrinsics import map_in_threads
from ehrlab.sampling.outcomes import Outcomes

DRAW_COUNT = 1000
_DRAWS_PER_BLOCK = 40  # draws from one random stream
# A small sample evaluates several blocks in one call, whose overhead would otherwise exceed its arithmetic.
_MAX_BLOCKS_PER_CALL, _MAX_CELLS_PER_CALL = 5, 100_000
_MAX_CONCURRENT_ROWS = 2_000_000  # summed over threads, each of which holds about 1 kB per row
_SUMMED_BLOCK_ROWS, _SHARED_BLOCK_ROWS = 1024, 2**15
_LARGE_SAMPLE_ROWS = 20_000


def run_bootstrap[Value](
    statistic: Callable[[Floats], Value],
    groups: Ints,
    seed: int,
    workers: int,
    draw_count: int = DRAW_COUNT,
    row_order: Ints | slice = slice(None),
) -> tuple[Value, list[Value]]:
    """Evaluate ``statistic`` on the sample and on bootstrap draws of whole ``groups``.

    ``statistic`` receives the number of times each row was drawn, with shape (rows, draws). Returns its value for the
    sample, and a list of its values for consecutive batches of draws. ``row_order`` permutes the rows of the counts.
    """
    group_indices, workers = (
        pd.factorize(groups)[0][row_order],
        min(workers, max(_MAX_CONCURRENT_ROWS // len(groups), 1)),
    )

    def evaluate_counts(counts: Floats) -> Value:
        with np.errstate(divide="ignore", invalid="ignore"):  # a draw may contain no case
            return statistic(counts)

    def evaluate_blocks(block_indices: range) -> Value:
        group_count = group_indices.max() + 1
        group_counts = np.empty((len(block_indices), _DRAWS_PER_BLOCK, group_count), np.uint16)
        for block_index, block_counts in zip(block_indices, group_counts, strict=True):
            rng = np.random.default_rng([seed, block_index])
            for counts in block_counts:
                counts[:] = np.bincount(rng.integers(group_count, size=group_count), minlength=group_count)
        return evaluate_counts(_gather_counts(group_counts.reshape(-1, group_count), group_indices))

    if len(groups) >= _LARGE_SAMPLE_ROWS:
        release_free_memory()  # that of the threads of earlier bootstraps, and of preparing this one
    point_estimate = evaluate_counts(np.ones((len(group_indices), 1)))
    block_indices = range(draw_count // _DRAWS_PER_BLOCK)
    blocks_per_call = min(max(_MAX_CELLS_PER_CALL // (len(groups) * _DRAWS_PER_BLOCK), 1), _MAX_BLOCKS_PER_CALL)
    return point_estimate, Parallel(workers, backend="threading")(
        delayed(evaluate_blocks)(block_indices[batch])
        for batch in make_batch_slices(len(block_indices), blocks_per_call)
    )


def _gather_counts(group_counts: Ints, group_indices: Ints) -> Floats:
    """Convert counts of shape (draws, groups) to shape (rows, draws). Each step accesses memory in short strides."""
    by_group = np.empty(group_counts.shape[::-1], group_counts.dtype)
    for block in make_batch_slices(len(by_group), _SUMMED_BLOCK_ROWS):
        by_group[block] = group_counts[:, block].T
    return by_group.take(group_indices, axis=0).astype(float)


def share_weight_rows(groups: Ints, *, is_weighted: bool) -> tuple[Ints | None, Ints]:
    """Return each row's index in the counts, and the ``groups`` to give ``run_bootstrap`` for the same draws.

    Unless ``is_weighted``, the rows of a group have equal weights in every draw, so they share one row of counts. Under
    a repeated index, that keeps the counts in the CPU cache. The first item is None if no rows are shared.
    """
    group_indices, labels = pd.factorize(groups)
    return (None, groups) if is_weighted or len(labels) == len(groups) else (group_indices, np.arange(len(labels)))


class WeightedSums:
    """Sums of patients' terms under each column of weights. Blocks of weights stay in the CPU cache for all terms.

    ``terms`` has shape (..., terms, patients), or is a function that computes it for a slice of the patients.
    ``weight_rows`` is from ``share_weight_rows``. Rounding does not depend on the leading axes.
    """

    def __init__(self, terms: Floats | Bools | Callable[[slice], Floats], weight_rows: Ints | None) -> None:
        self._get_terms = terms if callable(terms) else lambda rows: terms[..., rows]
        if weight_rows is not None:
            shared_terms = np.zeros((*self._get_terms(slice(0)).shape[:-1], weight_rows.max() + 1))
            for rows in make_batch_slices(len(weight_rows), _SHARED_BLOCK_ROWS):
                block = self._get_terms(rows)
                for index in np.ndindex(block.shape[:-1]):
                    shared_terms[index] += np.bincount(weight_rows[rows], block[index], shared_terms.shape[-1])
            self._get_terms = lambda rows: shared_terms[..., rows]

    def compute_sums(self, weights: Floats) -> Floats:
        """Return the sums, with shape (..., terms, draws)."""
        blocks = make_batch_slices(len(weights), _SUMMED_BLOCK_ROWS)
        return reduce(np.add, (self._get_terms(rows).astype(float, copy=False) @ weights[rows] for rows in blocks))


def map_over_predictions[Item, Value](
    function: Callable[[Item], Value], items: Sequence[Item], row_count: int, workers: int
) -> list[Value]:
    """Apply ``function`` to ``items`` of ``row_count`` rows each, on threads if they are large enough to gain."""
    return map_in_threads(function, items, workers if row_count >= _LARGE_SAMPLE_ROWS else 1)


def compute_percentile_interval(draws: Floats) -> Floats:
    """Return the 2.5th and 97.5th percentiles of the finite ``draws``."""
    finite_draws = np.sort(draws[np.isfinite(draws)])
    if not (count := len(finite_draws)):
        return np.full(2, np.nan)
    # Equals np.quantile, which takes five times as long.
    return np.interp((0.025 * (count - 1), 0.975 * (count - 1)), np.arange(count), finite_draws)


def bootstrap_aurocs(
    scores: Sequence[Floats | None], outcomes: Outcomes, groups: Ints, seed: int, workers: int = 1
) -> tuple[Floats, Floats]:
    """Return the AUROC of each of ``scores`` at the horizon (NaN for None), and its draws, with shape (scores, draws).

    Draws that lack cases or controls are dropped.
    """
    present = {index: score for index, score in enumerate(scores) if score is not None}
    curves = map_over_predictions(
        lambda score: CurveAreas(ScoreRanking(score), outcomes.is_case), list(present.values()), len(outcomes), workers
    )

    def compute_aurocs(counts: Floats) -> Floats:
        weights = np.ascontiguousarray(outcomes.compute_censoring_weights(counts))
        aurocs = np.full((len(scores), counts.shape[1]), np.nan)
        for index, curve in zip(present, curves, strict=True):
            aurocs[index] = curve.compute_areas(weights)[0]
        return aurocs

    point_estimates, blocks = run_bootstrap(compute_aurocs, groups, seed, workers)
    draws = np.hstack(blocks)
    return point_estimates[:, 0], draws[:, np.isfinite(draws[list(present)]).all(axis=0)]


def compute_significant_signs(differences: Floats, draws: Floats) -> Ints:
    """Return the sign of each of ``differences`` whose simultaneous 95% interval excludes zero, and 0 for the others.

    The critical value is the 95th percentile of the maximum standardized deviation in ``draws``. This controls the
    family-wise error rate at 5%, for any number and correlation of differences.
    """
    standard_errors = draws.std(axis=1)
    testable_mask, signs = standard_errors > 1e-12, np.zeros(len(differences), np.int64)
    if testable_mask.any():
        max_deviations = (
            np.abs(draws - differences[:, None])[testable_mask] / standard_errors[testable_mask, None]
        ).max(axis=0)
        significant_mask = testable_mask & (np.abs(differences) > np.quantile(max_deviations, 0.95) * standard_errors)
        signs[significant_mask] = np.sign(differences[significant_mask])
    return signs
