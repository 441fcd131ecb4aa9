"""Metrics of repeated predictions in periods of the time since the origin, beside those of two baselines."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.evaluation import subgroups
from ehrlab.sampling.outcomes import Outcomes
from ehrlab.sampling.repeated_rows import RepeatedRows

UPDATED, FIRST_INDEX, TIME_ALONE = "updated", "first index", "time alone"
ALL_PERIODS = -1
MIN_PERIOD_EVENTS = subgroups.MIN_OUTCOME_COUNT
_MAX_PERIODS, _MAX_BASELINE_PERIODS = 8, 20

type Repeats = Sequence[tuple[Floats, Floats]]  # the score and the risk in each repeat of cross-validation


def assign_periods(elapsed: Floats, event_mask: Bools, max_count: int = _MAX_PERIODS) -> Ints:
    """Number each row's period, so that periods have similar counts of ``event_mask``, and ``MIN_PERIOD_EVENTS``.

    Rows with equal ``elapsed`` are in one period. A remainder with too few events joins the last period.
    """
    event_times, ends, start = np.sort(elapsed[event_mask]), [], 0
    size = max(MIN_PERIOD_EVENTS, -(-len(event_times) // max_count))
    while start + size <= len(event_times):
        end = event_times[start + size - 1]
        start = int(np.searchsorted(event_times, end, "right"))
        if len(event_times) - start >= MIN_PERIOD_EVENTS:
            ends.append(end)
    return np.searchsorted(ends, elapsed)


def predict_from_time(rows: RepeatedRows, outcomes: Outcomes, folds: Ints) -> Floats:
    """Return each row's risk from its time alone, learned on the other ``folds``. It is NaN if the fold is negative.

    The risk is interpolated linearly between the censoring-weighted risks of the training rows' periods.
    """
    risk = np.full(len(folds), np.nan)
    for fold in np.unique(folds[folds >= 0]):
        is_training = folds != fold
        elapsed, training = rows.elapsed[is_training], outcomes.take(is_training)
        periods = assign_periods(elapsed, training.is_case, _MAX_BASELINE_PERIODS)
        totals, time_totals, case_totals = (
            np.bincount(periods, training.weights * values) for values in (1, elapsed, training.is_case)
        )
        risk[~is_training] = np.interp(rows.elapsed[~is_training], time_totals / totals, case_totals / totals)
    return risk


def evaluate_by_time(
    variants: Mapping[str, Repeats], rows: RepeatedRows, outcomes: Outcomes, groups: Ints
) -> pd.DataFrame:
    """Return the metrics of one method's ``variants`` in ``ALL_PERIODS``, and in each period if there are several.

    ``auroc_gain`` is the AUROC of ``UPDATED`` minus that of the variant. ``TIME_ALONE`` is omitted from a period with
    one time, where it ranks nobody. A period without enough cases or controls has no rows.
    """
    periods = assign_periods(rows.elapsed, outcomes.is_case & rows.is_last)
    members = {ALL_PERIODS: np.arange(len(periods))}
    if periods.any():
        members |= {period: np.flatnonzero(periods == period) for period in np.unique(periods).tolist()}
    tables = []
    for period, indices in members.items():
        period_outcomes, elapsed, patients = outcomes.take(indices), rows.elapsed[indices], rows.patient[indices]
        if not subgroups.is_subgroup_evaluable(period_outcomes, groups[indices]):
            continue
        compared = {name: repeats for name, repeats in variants.items() if name != TIME_ALONE or np.ptp(elapsed)}
        tables.append(
            compare_variants(compared, indices, outcomes, groups).assign(
                period=period,
                start=elapsed.min(),
                end=np.nan if period in (ALL_PERIODS, periods.max()) else elapsed.max(),
                predictions=len(indices),
                patients=len(np.unique(patients)),
                case_patients=len(np.unique(patients[period_outcomes.is_case])),
                control_patients=len(np.unique(patients[period_outcomes.is_control])),
            )
        )
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def compare_variants(
    variants: Mapping[str, Repeats], indices: Ints, outcomes: Outcomes, groups: Ints, *, prevalence: float | None = None
) -> pd.DataFrame:
    """Evaluate each variant as a subgroup with its own copy of the rows. Shared ``groups`` pair the differences."""
    repeats = [
        (
            np.concatenate([score[indices] for score, _ in predictions]),
            np.concatenate([risk[indices] for _, risk in predictions]),
        )
        for predictions in zip(*variants.values(), strict=True)
    ]
    copies = np.tile(indices, len(variants))
    labels = pd.Categorical.from_codes(np.repeat(np.arange(len(variants)), len(indices)), list(variants))
    estimates = subgroups.estimate_subgroup_metrics(
        repeats,
        subgroups.SubgroupPartition(outcomes.take(copies), groups[copies], labels, prevalence),
        reference=UPDATED,
        min_outcome_count=1,
    )
    losses = subgroups.compute_subgroup_differences(estimates[estimates["metric"] == "auroc"], UPDATED)
    gains = losses.assign(metric="auroc_gain", value=-losses["value"], low=-losses["high"], high=-losses["low"])
    table = pd.concat([estimates.drop(columns="correlation"), gains]).dropna(subset="low")
    return table.rename(columns={"subgroup": "variant"})
