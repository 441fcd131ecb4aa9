"""The simulation study of "A comparison of risk prediction methods using repeated observations: An application to
Electronic Health Records for Hemodialysis", section 5. Its formula is garbled, so this is no replica of its figures.
"""

from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from scipy import optimize

from ehrlab.approaches.fit_tasks import fit_approach
from ehrlab.approaches.resumable_tasks import CachePath, ProgressCallback, run_resumable_tasks
from ehrlab.core.arrays import Floats
from ehrlab.evaluation.discrimination import Concordance, ScoreRanking
from ehrlab.methods.predictor import Predictor
from ehrlab.sampling.outcomes import Outcomes
from ehrlab.sampling.sample import Sample
from ehrlab.sampling.time_series import PatientTimeSeries
from ehrlab.settings.approaches import ALL_MARKERS, APPROACHES, CoxSimulation

GRID_SIZE, HARMONIC_COUNT, TEST_PATIENTS = 60, 10, 5000
LEVEL_SD = 5
WEIBULL_SHAPE, MEDIAN_SURVIVAL, FOLLOW_UP = 1.25, 5 * 365.25, 365.25  # Weibull shape; the others in days
# By interpretation of the paper's formula: the maximum of s, and the SD of the slopes.
INTERPRETATIONS = {"printed": (10, 2.0), "described": (6, 0.2)}
_CODES = pd.DataFrame({name: ["marker"] for name in ("key", "label", "domain", "code", "name")})


@dataclass(frozen=True)
class SimulationDesign:
    reading: str = "described"
    effect: str = "rising"
    observed: int = 50  # per cent
    size: int = 500

    @property
    def times(self) -> Floats:
        return np.linspace(0, INTERPRETATIONS[self.reading][0], GRID_SIZE)

    @property
    def beta(self) -> Floats:
        return 2 * (self.times / 10) ** 2 if self.effect == "rising" else 2 * np.sin(np.pi * self.times / 5)

    def draw(self, patients: int, rng: np.random.Generator) -> Sample:
        s, k = self.times, np.arange(1, HARMONIC_COUNT + 1)[:, None]
        waves = [wave(2 * np.pi * k * s / 10) / k for wave in (np.sin, np.cos)]
        basis = np.vstack([np.full(GRID_SIZE, LEVEL_SD), INTERPRETATIONS[self.reading][1] * s, *waves])
        curves = rng.standard_normal((patients, len(basis))) @ basis
        log_hazard = curves @ self.beta / GRID_SIZE + _solve_log_baseline(
            float(np.linalg.norm(basis @ self.beta / GRID_SIZE))
        )
        death = MEDIAN_SURVIVAL * (rng.exponential(np.exp(-log_hazard))) ** (1 / WEIBULL_SHAPE)
        patient, point = np.nonzero(rng.random(curves.shape) < self.observed / 100)
        histories = PatientTimeSeries.from_records(
            patient, 0 * patient, GRID_SIZE - 1.0 - point, curves[patient, point], _CODES
        )
        outcomes = Outcomes(death <= FOLLOW_UP, np.zeros(patients, bool), np.minimum(death, FOLLOW_UP), FOLLOW_UP)
        ids = np.char.zfill(np.arange(patients).astype(str), 6).astype(object)
        return Sample(ids, (), histories, outcomes, np.arange(patients), GRID_SIZE - 1)


def _solve_log_baseline(sd: float) -> float:
    """Solve for the log cumulative hazard at which half die, when log hazard ratios are normal with SD ``sd``."""
    z = np.linspace(-8, 8, 1601)
    density = np.exp(-(z**2) / 2)
    return optimize.brentq(
        lambda log_hazard: np.average(np.exp(-np.exp(log_hazard + sd * z)), weights=density) - 0.5, -5, 5
    )


def evaluate_simulated_fit(
    design: SimulationDesign, repeat: int, model: str, preset: str = "quick", seed: int = 0
) -> float:
    """Return Harrell's C on new patients. A repeat uses the same test patients for all models, sizes and sparsities."""
    rng = np.random.default_rng([seed, repeat])
    test, training = design.draw(TEST_PATIENTS, rng), design.draw(design.size, rng)
    predictor, outcomes = fit_approach(training, model, ALL_MARKERS, preset, int(rng.integers(2**31))), test.outcomes
    unit_weights, ranking = np.ones((len(test), 1)), ScoreRanking(_rank_by_risk(predictor, training, test))
    return float(Concordance(ranking, outcomes).compute_indices(unit_weights, unit_weights)[0][0])


def _rank_by_risk(predictor: Predictor, training: Sample, test: Sample) -> Floats:
    """Rank ``test`` by one-year risk. Where that rounds to 1, risks at earlier times break the ties."""
    assert training.outcomes.duration is not None
    matrix, deaths = predictor.design.build_matrix(test), training.outcomes.duration[training.outcomes.event]
    risks = [predictor.score_matrix(matrix)]
    for time in np.quantile(deaths, [0.5, 0.25, 0.1, 0]):
        if risks[-1].max() < 1 - 1e-9:
            break
        risks.append(replace(predictor, horizon=time).score_matrix(matrix))
    return np.unique(np.transpose(risks), axis=0, return_inverse=True)[1].ravel().astype(float)


def simulate(
    settings: CoxSimulation | None = None,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: ProgressCallback = lambda _: None,
    cache: CachePath = None,
) -> pd.DataFrame:
    """Run the simulation study.

    Parameters
    ----------
    settings : CoxSimulation, optional
        The designs, models, number of repeats, preset and seed.
    workers : int, optional
        The number of worker processes.
    scheduler : str, optional
        The address of a Dask scheduler.
    progress : callable
        Called with the fraction of fits completed.
    cache : path, optional
        The directory of the task cache. A later call runs only the tasks that are not in it.

    Returns
    -------
    pandas.DataFrame
        A row for each reading, effect, percentage observed, size, model and repeat, with its ``c_index`` or
        ``problem``.
    """
    settings = settings or CoxSimulation()
    fit_tasks = {
        (*design, model, repeat): partial(
            evaluate_simulated_fit, SimulationDesign(*design), repeat, model, settings.preset, settings.seed
        )
        for design in product(settings.readings, settings.effects, settings.observed, settings.sizes)
        for model in APPROACHES
        if model in settings.models
        for repeat in range(settings.repeats)
    }
    task_results = run_resumable_tasks(
        fit_tasks,
        experiment_name="cox-simulation",
        cache=cache,
        workers=workers,
        scheduler=scheduler,
        progress=progress,
    )
    rows = [
        (*key, *((np.nan, task_result) if isinstance(task_result, str) else (task_result, "")))
        for key, task_result in task_results.items()
    ]
    return pd.DataFrame(
        rows, columns=[*(field.name for field in fields(SimulationDesign)), "model", "repeat", "c_index", "problem"]
    )


def tabulate_true_weights(reading: str) -> pd.DataFrame:
    """Return the true weight function β(s) of each effect: the paper's Figure 5."""
    designs = [SimulationDesign(reading, effect) for effect in ("rising", "wave")]
    return pd.concat(
        [pd.DataFrame({"effect": design.effect, "s": design.times, "beta": design.beta}) for design in designs]
    )
