"""Metrics within subgroups, and differences between subgroups, with influence-function intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.evaluation import influence
from ehrlab.evaluation.confidence_intervals import WeightedPatients, compute_proportion_interval
from ehrlab.evaluation.hypothesis_tests import Z_95
from ehrlab.sampling.outcomes import Outcomes


def correlate_estimates(influence: Floats, reference_influence: Floats | None) -> float:
    """Return the correlation of two estimates from their cluster-level influence values, or NaN without a reference."""
    if reference_influence is None:
        return np.nan
    norm = np.linalg.norm(influence) * np.linalg.norm(reference_influence)
    return float(influence @ reference_influence / norm) if norm > 1e-20 else 0.0


def compute_subgroup_differences(estimates: pd.DataFrame, reference: str) -> pd.DataFrame:
    """Each subgroup's estimate minus that of ``reference``, as rows of subgroup, metric, value, low and high.

    ``estimates`` has those columns and each estimate's ``correlation`` with the reference's. The limits are recovered
    from the two intervals (MOVER; Zou and Donner, 2008). For independent proportions that is Newcombe's hybrid score
    interval.
    """
    rows = estimates.dropna(subset=["value", "low", "high"])
    is_reference = rows["subgroup"] == reference
    pairs = rows[~is_reference].merge(rows[is_reference], on="metric", suffixes=("", "_reference"))
    difference = pairs["value"] - pairs["value_reference"]

    def compute_margin(limit: str, reference_limit: str) -> pd.Series:
        margin = (pairs[limit] - pairs["value"]).abs()
        reference_margin = (pairs[f"{reference_limit}_reference"] - pairs["value_reference"]).abs()
        return (margin**2 + reference_margin**2 - 2 * pairs["correlation"] * margin * reference_margin).clip(
            lower=0
        ) ** 0.5

    return pairs[["subgroup", "metric"]].assign(
        value=difference,
        low=difference - compute_margin("low", "high"),
        high=difference + compute_margin("high", "low"),
    )


MIN_OUTCOME_COUNT = 20  # of events, and of non-events, for a subgroup to be evaluated
_NO_INTERVAL = (np.nan, np.nan, np.nan)

type _Row = tuple[str, str, float, float, float, float]


def is_subgroup_evaluable(outcomes: Outcomes, groups: Ints, min_outcome_count: int = MIN_OUTCOME_COUNT) -> bool:
    if outcomes.strata is not None:  # a repeated index gives one patient's outcome many rows
        return (
            min(len(np.unique(groups[mask])) for mask in (outcomes.is_case, outcomes.is_control)) >= min_outcome_count
        )
    return bool(min(outcomes.is_case.sum(), outcomes.is_control.sum()) >= min_outcome_count)


@dataclass(frozen=True)
class SubgroupPartition:
    """Patients divided by ``subgroup``, with censoring estimated within each subgroup.

    ``prevalence`` refers to all subgroups together. Rows with the same label in ``groups`` may be correlated.
    """

    outcomes: Outcomes
    groups: Ints
    subgroup: pd.Categorical
    prevalence: float | None = None
    is_case_control: bool = False

    @cached_property
    def members(self) -> dict[str, Ints]:
        """The row indices of each subgroup that has any."""
        indices = (np.flatnonzero(self.subgroup.codes == code) for code in range(len(self.subgroup.categories)))
        return {name: rows for name, rows in zip(self.subgroup.categories, indices, strict=True) if len(rows)}

    @cached_property
    def subgroup_outcomes(self) -> dict[str, Outcomes]:
        return {name: self.outcomes.take(rows) for name, rows in self.members.items()}

    @cached_property
    def patients(self) -> WeightedPatients:
        weights = np.zeros(len(self.outcomes))
        for name, rows in self.members.items():
            weights[rows] = self.subgroup_outcomes[name].weights
        reweighted = self.outcomes.reweight_to_prevalence(weights, self.prevalence)
        return WeightedPatients(self.outcomes.is_case, reweighted, self.groups, self.is_case_control)

    @property
    def has_independent_estimates(self) -> bool:
        """Whether each row influences only its own subgroup's estimates, independently of every other row."""
        return not (self.prevalence or self.is_case_control or self.patients.has_shared_groups)

    def select_evaluable(self, min_outcome_count: int = MIN_OUTCOME_COUNT) -> dict[str, Ints]:
        """Return the ``members`` that have ``min_outcome_count`` patients with the event, and as many without."""
        return {
            name: rows
            for name, rows in self.members.items()
            if is_subgroup_evaluable(self.subgroup_outcomes[name], self.groups[rows], min_outcome_count)
        }


def estimate_subgroup_metrics(
    repeats: Sequence[tuple[Floats, Floats]],
    partition: SubgroupPartition,
    *,
    reference: str | None = None,
    min_outcome_count: int = MIN_OUTCOME_COUNT,
) -> pd.DataFrame:
    """Return rows of subgroup, metric, value, low and high for the metrics that need no threshold.

    The intervals account for the estimated censoring weights, the prevalence and the groups. A subgroup below
    ``min_outcome_count`` has only its counts. The column ``correlation`` is that of each estimate with the estimate in
    the subgroup ``reference``.
    """
    outcomes, groups, prevalence = partition.outcomes, partition.groups, partition.prevalence
    members, subgroup_outcomes, weights = partition.members, partition.subgroup_outcomes, partition.patients.weight
    evaluable_members = partition.select_evaluable(min_outcome_count)

    def sum_by_group(name: str, weighted_influence: Floats, direct_influence: Floats | float) -> Floats:
        if reference is None and partition.has_independent_estimates:
            return subgroup_outcomes[name].add_censoring_influence(weighted_influence) + direct_influence
        row_influence = np.zeros(len(outcomes))
        row_influence[members[name]] = weighted_influence
        for class_mask in (outcomes.is_case, ~outcomes.is_case) if prevalence else ():
            row_influence[class_mask] -= (
                weights[class_mask] * row_influence[class_mask].sum() / weights[class_mask].sum()
            )
        for item in members if prevalence else [name]:
            row_influence[members[item]] = subgroup_outcomes[item].add_censoring_influence(row_influence[members[item]])
        row_influence[members[name]] += direct_influence
        return np.bincount(groups, row_influence)

    rows_by_subgroup: dict[str, list[_Row]] = {name: [] for name in members}
    reference_influences: dict[str, Floats] = {}
    for name in sorted(members, key=lambda name: name != reference):
        rows, case = members[name], subgroup_outcomes[name].is_case
        rows_by_subgroup[name] += [
            (name, "patients", len(rows), *_NO_INTERVAL),
            (name, "events", int(case.sum()), *_NO_INTERVAL),
        ]
        if name not in evaluable_members:
            continue
        item = [
            _compute_metric_influences(score[rows], risk[rows], case, weights[rows], bool(prevalence))
            for score, risk in repeats
        ]
        for metric in item[0]:
            value, *influences = (
                sum(component[1:], component[0]) / len(repeats)
                for component in zip(*(repeat_influences[metric] for repeat_influences in item), strict=True)
            )
            minority_count, group_influence = (
                int(min(case.sum(), subgroup_outcomes[name].is_control.sum())),
                sum_by_group(name, *influences),
            )
            if name == reference:
                reference_influences[metric] = group_influence
            limits = _compute_metric_interval(
                metric, float(value), float(group_influence @ group_influence), minority_count
            )
            correlation = correlate_estimates(group_influence, reference_influences.get(metric))
            rows_by_subgroup[name].append((name, metric, float(value), *limits, correlation))
    return _tabulate_rows(rows_by_subgroup)


def estimate_subgroup_rates(
    flagged: Floats, patients: WeightedPatients, members: dict[str, Ints], reference: str | None = None
) -> pd.DataFrame:
    """Return rows like those of ``estimate_subgroup_metrics``, for the rates at a threshold.

    ``flagged`` is averaged over repeats. A case-control design fixes the class counts in the full sample and not in a
    subgroup, so there every patient influences every subgroup's rates.
    """
    rows_by_subgroup: dict[str, list[_Row]] = {name: [] for name in members}
    reference_influences: dict[str, Floats] = {}
    for name in sorted(members, key=lambda name: name != reference):
        is_member = np.zeros(len(flagged))
        is_member[members[name]] = 1
        rows = slice(None) if patients.is_case_control else members[name]
        scope = WeightedPatients(
            patients.case[rows], patients.weight[rows], patients.group[rows], patients.is_case_control
        )
        member_weights, positive = is_member[rows], flagged[rows] * is_member[rows]
        fractions = {
            "flagged": (positive, member_weights),
            "sensitivity": (positive * scope.case, member_weights * scope.case),
            "specificity": ((member_weights - positive) * ~scope.case, member_weights * ~scope.case),
            "precision": (positive * scope.case, positive),
        }
        for rate, (numerator, denominator) in fractions.items():
            value, low, high, row_influence = scope.estimate_proportion_with_influence(numerator, denominator)
            correlation = np.nan
            if reference is not None:
                group_influence = np.bincount(scope.group, row_influence, patients.group.max() + 1)
                if name == reference:
                    reference_influences[rate] = group_influence
                correlation = correlate_estimates(group_influence, reference_influences.get(rate))
            rows_by_subgroup[name].append((name, rate, value, low, high, correlation))
    return _tabulate_rows(rows_by_subgroup)


def _tabulate_rows(rows_by_subgroup: dict[str, list[_Row]]) -> pd.DataFrame:
    rows = [row for rows in rows_by_subgroup.values() for row in rows]
    return pd.DataFrame(rows, columns=["subgroup", "metric", "value", "low", "high", "correlation"])


def _compute_metric_influences(
    score: Floats, risk: Floats, case: Bools, weights: Floats, is_prevalence_weighted: bool
) -> dict[str, tuple[float, Floats, Floats | float]]:
    """Return each metric's value, the influences that act through ``weights``, and those that act directly."""
    influences: dict[str, tuple[float, Floats, Floats | float]] = {
        "auroc": (*influence.compute_auroc_influence(score, case, weights), 0)
    }
    if np.isnan(risk).any():
        return influences
    # A censored patient has zero weight, but their risk counts toward the expected total.
    observed, observed_influence = influence.compute_mean_influence(case, weights)
    expected, expected_influence = influence.compute_mean_influence(
        risk, weights if is_prevalence_weighted else np.ones(len(risk))
    )
    observed_influence, expected_influence = observed_influence / expected, -expected_influence * observed / expected**2
    influences["observed_expected"] = (
        observed / expected,
        observed_influence + expected_influence * is_prevalence_weighted,
        expected_influence * (not is_prevalence_weighted),
    )
    return influences | {"calibration_slope": (*influence.compute_slope_influence(risk, case, weights), 0)}


def _compute_metric_interval(metric: str, value: float, variance: float, minority_count: int) -> tuple[float, float]:
    if metric == "auroc":
        low, high = compute_proportion_interval(value, variance, minority_count, is_case_control=True)
        return float(low), float(high)
    margin = Z_95 * np.sqrt(variance)
    if metric == "observed_expected":
        return value * np.exp(-margin / value), value * np.exp(margin / value)
    return value - margin, value + margin
