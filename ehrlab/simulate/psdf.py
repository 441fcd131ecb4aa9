"""The simulation study of "Similarity-based health risk prediction using Domain Fusion and electronic health records
data", section 2.2. Its patients are drawn afresh for each repeat, not from a pool of 10,000.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from ehrlab.approaches.resumable_tasks import CachePath, ProgressCallback, run_resumable_tasks
from ehrlab.core.arrays import Floats, Ints
from ehrlab.core.errors import InputError
from ehrlab.evaluation.discrimination import CurveAreas, ScoreRanking
from ehrlab.evaluation.operating_points import HALF_THRESHOLD_METRICS, compute_classification_rates
from ehrlab.methods.psdf.training import create_psdf_estimator
from ehrlab.settings.approaches import PSDF_SIMULATION_MODELS, PsDFSimulation

STRONG_FEATURES = 5
TRAINING_CASES, TEST_CASES = 200, 100
WEAK_FEATURES, CASE_SDS = (10, 50, 100, 150, 200), (0.2, 0.4, 0.6, 0.8, 1.0)
# By direction: the probability of a strong feature in (controls, cases), then that of a weak feature.
_FEATURE_PROBABILITIES = {"more": ((0.1, 0.4), (0.1, 0.12)), "fewer": ((0.5, 0.2), (0.5, 0.48))}


@dataclass(frozen=True)
class PsDFScenario:
    """One simulation setting: cases have ``direction`` records than controls, with ``ratio`` controls per case."""

    direction: str = "more"
    ratio: int = 1
    weak_features: int = 10
    case_sd: float = 1.0

    @property
    def domains(self) -> list[str]:
        return ["strong"] * STRONG_FEATURES + ["weak"] * self.weak_features + ["continuous"]

    def draw_patients(self, case_count: int, rng: np.random.Generator) -> tuple[Floats, Ints]:
        y = np.repeat([1, 0], [case_count, case_count * self.ratio])
        strong, weak = (np.array(probabilities)[y, None] for probabilities in _FEATURE_PROBABILITIES[self.direction])
        binary = [rng.random((len(y), STRONG_FEATURES)) < strong, rng.random((len(y), self.weak_features)) < weak]
        return np.column_stack([*binary, rng.normal(0.1 * y, np.where(y == 1, self.case_sd, 1))]), y


def run_psdf_repeat(setting: PsDFScenario, repeat: int, seed: int = 0) -> pd.DataFrame:
    """Return each model's AUROC, and its rates at a score of 0.5, on one draw of training and test patients."""
    rng = np.random.default_rng(
        [seed, repeat, setting.direction == "more", setting.ratio, setting.weak_features, round(100 * setting.case_sd)]
    )
    training, (X, y), rows = setting.draw_patients(TRAINING_CASES, rng), setting.draw_patients(TEST_CASES, rng), []
    for model in PSDF_SIMULATION_MODELS:
        score = (
            create_psdf_estimator(model, setting.domains, int(rng.integers(2**31)), rank=16)
            .fit(*training)
            .predict_proba(X)[:, 1]
        )
        case, flagged = y == 1, score >= 0.5
        rates_at_half = compute_classification_rates(
            *(
                np.sum(cell_mask, keepdims=True)
                for cell_mask in (flagged & case, ~flagged & case, flagged & ~case, ~flagged & ~case)
            )
        )
        metric_values = {"auroc": CurveAreas(ScoreRanking(score), case).compute_areas(np.ones((len(y), 1)))[0]} | {
            name: rates_at_half[name] for name in HALF_THRESHOLD_METRICS
        }
        rows += [(model, metric, value[0]) for metric, value in metric_values.items()]
    return pd.DataFrame(rows, columns=["model", "metric", "value"])


def simulate(
    settings: PsDFSimulation | None = None,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: ProgressCallback = lambda _: None,
    cache: CachePath = None,
) -> pd.DataFrame:
    """Run the simulation study.

    Parameters
    ----------
    settings : PsDFSimulation, optional
        The ratios, directions, scenarios, number of repeats and seed.
    workers : int, optional
        The number of worker processes.
    scheduler : str, optional
        The address of a Dask scheduler.
    progress : callable
        Called with the fraction of tasks completed.
    cache : path, optional
        The directory of the task cache. A later call runs only the tasks that are not in it.

    Returns
    -------
    pandas.DataFrame
        A row for each ratio, direction, scenario, x, model and metric, with the mean over repeats and its 95% interval.
        ``repeats`` counts those in which the metric was defined; precision is undefined without predicted positives.
    """
    settings = settings or PsDFSimulation()
    panels = {
        (ratio, direction, scenario, x): PsDFScenario(
            direction, ratio, *((int(x), 1.0) if scenario == "features" else (10, x))
        )
        for ratio in settings.ratios
        for direction in settings.directions
        for scenario in settings.scenarios
        for x in (WEAK_FEATURES if scenario == "features" else CASE_SDS)
    }
    fit_tasks = {
        (setting, repeat): partial(run_psdf_repeat, setting, repeat, settings.seed)
        for repeat in range(settings.repeats)
        for setting in panels.values()
    }
    task_results = run_resumable_tasks(
        fit_tasks,
        experiment_name="psdf-simulation",
        cache=cache,
        workers=workers,
        scheduler=scheduler,
        progress=progress,
    )
    tables_by_setting: dict[PsDFScenario, list[pd.DataFrame]] = {}
    for (setting, _), task_result in task_results.items():
        if isinstance(task_result, str):
            raise InputError(task_result)
        tables_by_setting.setdefault(setting, []).append(task_result)
    summaries = {
        panel: pd.concat(tables_by_setting[setting])
        .groupby(["model", "metric"], sort=False)["value"]
        .agg(value="mean", standard_error="sem", repeats="count")
        for panel, setting in panels.items()
    }
    table = pd.concat(summaries, names=["ratio", "direction", "scenario", "x"]).reset_index()
    return add_intervals(table)


def add_intervals(table: pd.DataFrame) -> pd.DataFrame:
    """Set ``low`` and ``high`` to Student's 95% interval, clipped to [0, 1]. They are NaN if ``repeats`` is under 2."""
    if "standard_error" not in table:  # results of format 1 hold only a normal interval
        table = table.assign(standard_error=(table["high"] - table["value"]) / 1.96)
    margin = stdtrit(table["repeats"] - 1, 0.975) * table["standard_error"]
    return table.assign(low=(table["value"] - margin).clip(0, 1), high=(table["value"] + margin).clip(0, 1))
