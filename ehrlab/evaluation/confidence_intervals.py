"""Wilson intervals for proportions of weighted, clustered patients."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from statistics import NormalDist

import numpy as np
import pandas as pd

from ehrlab.core.arrays import Bools, Floats, Ints

Number = Floats | float
_Z = NormalDist().inv_cdf(0.975)


def compute_wilson_interval(proportion: Number, sample_size: Number) -> tuple[Floats, Floats]:
    """Return Wilson's 95% interval for ``proportion`` among ``sample_size`` patients."""
    center, half_width = (
        proportion + _Z**2 / (2 * sample_size),
        _Z * np.sqrt(proportion * (1 - proportion) / sample_size + (_Z / (2 * sample_size)) ** 2),
    )
    return np.clip((center - half_width) / (1 + _Z**2 / sample_size), 0, 1), np.clip(
        (center + half_width) / (1 + _Z**2 / sample_size), 0, 1
    )


@dataclass(frozen=True)
class WeightedPatients:
    """The outcome, weight and cluster of each evaluated patient."""

    case: Bools
    weight: Floats  # for censoring and prevalence
    group: Ints
    is_case_control: bool = False  # whether the design fixed the numbers of cases and controls

    @cached_property
    def has_shared_groups(self) -> bool:
        return bool(np.bincount(self.group).max(initial=0) > 1)

    @cached_property
    def _squared_weight(self) -> Floats:
        return self.weight**2

    def estimate_proportion(self, numerator: Floats, denominator: Floats) -> tuple[float, float, float]:
        """Return the weighted ratio of ``numerator`` to ``denominator``, and Wilson's limits at the effective sample
        size.

        The effective size follows from the sandwich variance over groups. For equally weighted, independent patients it
        is their count.
        """
        return self.estimate_proportion_with_influence(numerator, denominator)[:3]

    def estimate_proportion_with_influence(
        self, numerator: Floats, denominator: Floats
    ) -> tuple[float, float, float, Floats]:
        """Return the result of ``estimate_proportion``, followed by each row's influence on the proportion."""
        total = self.weight @ denominator
        if total == 0:
            return np.nan, np.nan, np.nan, np.zeros(len(denominator))
        proportion = min(float(self.weight @ numerator / total), 1)
        influence = denominator * (-proportion)
        influence += numerator
        influence *= self.weight
        influence /= total
        for class_mask in (self.case, ~self.case) if self.is_case_control else ():
            influence[class_mask] -= (
                self.weight[class_mask] * influence[class_mask].sum() / self.weight[class_mask].sum()
            )
        group_influence = np.bincount(self.group, influence) if self.has_shared_groups else influence
        variance, kish_size = group_influence @ group_influence, float(total**2 / (self._squared_weight @ denominator))
        low, high = compute_proportion_interval(proportion, variance, kish_size, is_case_control=self.is_case_control)
        return proportion, float(low), float(high), influence


def compute_proportion_interval(
    proportion: Number, variance: Number, kish_size: Number, *, is_case_control: bool
) -> tuple[Floats, Floats]:
    """Return Wilson's interval at the number of independent patients that would give ``variance``."""
    with np.errstate(divide="ignore", invalid="ignore"):
        # In a cohort, Kish's size is an upper bound. With sampled controls, many low-weight cases can exceed it.
        effective_size = np.minimum(
            np.divide(proportion * (1 - proportion), variance), np.inf if is_case_control else kish_size
        )
    return compute_wilson_interval(
        proportion, np.where((variance * kish_size > 1e-10) & (effective_size > 0), effective_size, kish_size)
    )


# Each rate's numerator and denominator, as coefficients of flagged cases, flagged controls, cases and controls.
_RATE_COEFFICIENTS = {
    "flagged": ((1, 1, 0, 0), (0, 0, 1, 1)),
    "sensitivity": ((1, 0, 0, 0), (0, 0, 1, 0)),
    "specificity": ((0, -1, 0, 1), (0, 0, 0, 1)),
    "precision": ((1, 0, 0, 0), (1, 1, 0, 0)),
    "npv": ((0, -1, 0, 1), (-1, -1, 1, 1)),
    "accuracy": ((1, -1, 0, 1), (0, 0, 1, 1)),
}


def count_thresholds_reached(values: Floats, sorted_thresholds: Floats) -> Ints:
    """Return the number of ``sorted_thresholds`` at or below each of ``values``."""
    if len(sorted_thresholds) == 1:  # a comparison is ten times as fast as a search
        return (~(values < sorted_thresholds[0])).astype(np.intp)
    return np.searchsorted(sorted_thresholds, values, side="right")


def compute_rate_intervals(patients: WeightedPatients, values: Floats, thresholds: Floats) -> pd.DataFrame:
    """Return each rate and its limits at all ``thresholds``, as the columns NAME, NAME_low and NAME_high.

    This equals ``WeightedPatients.estimate_proportion``, in one pass. ``values`` has a row for each repeat. A group's
    influence on a rate is linear in its four sums, so the sandwich variance needs only their cross products summed over
    groups, which accumulate as the threshold decreases.
    """
    sorted_thresholds, inverse = np.unique(thresholds, return_inverse=True)
    step_count, values = len(sorted_thresholds), np.atleast_2d(values)
    first_steps = step_count - count_thresholds_reached(values, sorted_thresholds)  # flagged from this step on
    bins, weight = first_steps + (step_count + 1) * ~patients.case, patients.weight / len(values)

    def compute_sums(weights: Floats) -> Floats:
        histograms = sum(np.bincount(repeat_bins, weights, 2 * (step_count + 1)) for repeat_bins in bins)
        flagged = np.cumsum(np.reshape(histograms, (2, -1)), axis=1)
        return np.vstack([flagged, np.broadcast_to(flagged[:, -1:], flagged.shape)])

    totals, squares = compute_sums(weight), compute_sums(weight * patients.weight)
    if len(values) > 1 or patients.has_shared_groups:
        increments = np.tile(weight * np.array([patients.case, ~patients.case]), len(values))
        group = np.tile(patients.group, len(values))
        products = _sum_cross_products(increments, group, first_steps.ravel(), step_count)
    else:  # each group is one row, which is a case or a control, and is either flagged or not
        a, b = np.indices((4, 4))
        products = squares[np.minimum(a, b)] * (a % 2 == b % 2)[..., None]

    columns: dict[str, Floats] = {}
    for name, (numerator, denominator) in ((name, np.array(pair, float)) for name, pair in _RATE_COEFFICIENTS.items()):
        with np.errstate(divide="ignore", invalid="ignore"):
            total = np.where(denominator @ totals > 1e-9, denominator @ totals, np.nan)
            proportion = np.clip(numerator @ totals / total, 0, 1)
            influence = (numerator[:, None] - proportion * denominator[:, None]) / total
            if patients.is_case_control:  # influences sum to zero among cases, and among controls
                influence[2:] = -influence[:2] * totals[:2] / totals[2:]
            variance = np.einsum("at,abt,bt->t", influence, products, influence)
            limits = compute_proportion_interval(
                proportion, variance, total**2 / (denominator @ squares), is_case_control=patients.is_case_control
            )
        columns |= dict(zip((name, f"{name}_low", f"{name}_high"), (proportion, *limits), strict=True))
    return pd.DataFrame({name: column[step_count - 1 - inverse] for name, column in columns.items()})


def _accumulate_by_step(first_steps: Ints, weights: Floats, step_count: int) -> Floats:
    return np.cumsum(np.bincount(first_steps, weights, step_count + 1))


def _sum_cross_products(increments: Floats, group: Ints, first_steps: Ints, step_count: int) -> Floats:
    """Return the product of each pair of the four sums at each step, summed over groups."""
    group_totals = np.array([np.bincount(group, class_weight) for class_weight in increments])
    order = np.argsort(group.astype(np.int64) * (step_count + 1) + first_steps, kind="stable")
    first_steps, group, increments = first_steps[order], group[order], increments[:, order]
    after = np.cumsum(increments, axis=1) - (np.cumsum(group_totals, axis=1) - group_totals)[:, group]
    before, products = after - increments, np.empty((4, 4, step_count + 1))
    for a, b in combinations_with_replacement(range(4), 2):
        if a >= 2:
            products[a, b] = group_totals[a - 2] @ group_totals[b - 2]
        elif b >= 2:
            products[a, b] = _accumulate_by_step(first_steps, increments[a] * group_totals[b - 2, group], step_count)
        else:
            products[a, b] = _accumulate_by_step(first_steps, after[a] * after[b] - before[a] * before[b], step_count)
        products[b, a] = products[a, b]
    return products


def tabulate_rates(row: pd.Series) -> pd.DataFrame:
    """Return the rates in one ``row`` of ``compute_rate_intervals`` as a table of value, low and high."""
    rows = [[row[name + suffix] for suffix in ("", "_low", "_high")] for name in _RATE_COEFFICIENTS]
    return pd.DataFrame(rows, list(_RATE_COEFFICIENTS), ["value", "low", "high"])
