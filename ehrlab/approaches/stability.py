"""Learning curves from refits on smaller training samples: the paper's Table 3 and Figures 3 and 4."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from ehrlab.approaches.fit_tasks import fit_and_score_approach
from ehrlab.approaches.marker_statistics import SINGLE_INDEX_REQUIRED, validate_markers
from ehrlab.approaches.resumable_tasks import CachePath, ProgressCallback, run_resumable_tasks
from ehrlab.audit.audit import load_selection
from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.core.errors import InputError, format_noun_count
from ehrlab.evaluation.bootstrap import bootstrap_aurocs
from ehrlab.sampling.sample import Sample
from ehrlab.sampling.selection import Selection
from ehrlab.sampling.splits import build_fold_plan, derive_fold_seed, sample_stratified_groups
from ehrlab.settings.approaches import APPROACHES, Stability
from ehrlab.study import Study

PAPER_TRAINING_SIZES = (250, 500, 1000, 5000)
_MAX_TEST_PATIENTS = 5000
_FULL_FIT_COUNT = 3  # fits on all training patients, which differ only in the model's random seed
_MIN_CLASS_COUNT = 5  # patients with the event, and patients without it, in a training sample


@dataclass(frozen=True)
class StabilityResult:
    fits: pd.DataFrame  # model, marker, size, repeat, auroc, problem; the largest size is all training patients
    gains: pd.DataFrame  # model, marker, half, whole, level, gain, low, high, patients, events


def stability(
    study: Study,
    settings: Stability | None = None,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: ProgressCallback = lambda _: None,
    cache: CachePath = None,
) -> StabilityResult:
    """Fit on random subsamples of the training patients, and evaluate every fit on the same test patients.

    Parameters
    ----------
    study : Study
        The data, outcome and validation design.
    settings : Stability, optional
        The models, markers, preset and number of repeats.
    workers : int, optional
        The number of worker processes.
    scheduler : str, optional
        The address of a Dask scheduler.
    progress : callable
        Called with the fraction of the work completed.
    cache : path, optional
        The directory of the task cache. A later call parses and fits only what is not in it.

    Returns
    -------
    StabilityResult
        ``fits`` has the AUROC of each fit.
        ``gains`` has each approach's change in AUROC from ``half`` to ``whole`` training patients.
        Its ``level`` is the mean of those two AUROCs.
        The 95% interval includes the sampling variance of both the test and the training patients.
    """
    settings, seed = settings or Stability(), study.validation.seed
    if study.is_repeated:
        raise InputError(SINGLE_INDEX_REQUIRED)
    selection = load_selection(study, cache)
    sample, test_mask = selection.sample, _select_test_patients(selection, study)
    validate_markers(sample, settings.markers)
    outcomes, training_count = sample.outcomes.take(test_mask), int((~test_mask).sum())
    sizes = choose_training_sizes(
        training_count,
        int(min((sample.outcomes.is_case & ~test_mask).sum(), (sample.outcomes.is_control & ~test_mask).sum())),
    )
    if not outcomes.is_case.any() or not outcomes.is_control.any():
        raise InputError("The test patients must include some with the event and some without. Hold out more.")

    training_masks = {(training_count, repeat): ~test_mask for repeat in range(_FULL_FIT_COUNT)}
    for repeat in range(settings.repeats):
        entry_sizes = _draw_entry_sizes(sample, ~test_mask, np.random.default_rng([seed, repeat]))
        training_masks |= {(size, repeat): entry_sizes <= size for size in sizes}
    fit_tasks = {
        (model, marker, size, repeat): partial(
            fit_and_score_approach,
            sample,
            training_mask,
            test_mask,
            model,
            marker,
            settings.preset,
            derive_fold_seed(seed, (repeat, size)),
        )
        for model in APPROACHES
        if model in settings.models
        for marker in settings.markers
        for (size, repeat), training_mask in sorted(training_masks.items())
    }
    task_results = run_resumable_tasks(
        fit_tasks,
        experiment_name="stability",
        cache=cache,
        workers=workers,
        scheduler=scheduler,
        progress=progress,
        get_cost=lambda key: key[2] + PAPER_TRAINING_SIZES[1],
    )

    scores = [None if isinstance(task_result, str) else task_result for task_result in task_results.values()]
    auroc, draws = bootstrap_aurocs(scores, outcomes, sample.groups[test_mask], seed)
    fits = pd.DataFrame(list(task_results), columns=["model", "marker", "size", "repeat"]).assign(
        auroc=auroc,
        problem=[task_result if isinstance(task_result, str) else "" for task_result in task_results.values()],
    )
    gains = _estimate_gains(fits, draws, sizes[-1], training_count).assign(
        patients=len(outcomes), events=int(outcomes.is_case.sum())
    )
    return StabilityResult(fits, gains)


def choose_training_sizes(training_count: int, minority_count: int) -> list[int]:
    """Return the paper's training sizes, plus 1/2, 1/4 and 1/8 of ``training_count`` where those are too few.

    No size exceeds 60% of ``training_count``, since larger samples overlap and would understate the variance.
    ``minority_count`` is the number of training patients in the smaller class.
    """
    sizes = [
        size
        for size in PAPER_TRAINING_SIZES
        if size <= 0.6 * training_count and size * minority_count >= _MIN_CLASS_COUNT * training_count
    ]
    if max(sizes, default=0) < 0.4 * training_count:
        sizes.append(training_count // 2)
    while len(sizes) < 3:
        sizes.insert(0, sizes[0] // 2)
    if not (sizes := [size for size in sizes if size * minority_count >= _MIN_CLASS_COUNT * training_count]):
        raise InputError(
            "Once the test patients are set aside, the less common outcome is left with "
            f"{format_noun_count(minority_count, 'patient')}. "
            "That is too few to learn from half of them, so more patients would certainly help."
        )
    return sizes


def spread(fits: pd.DataFrame) -> pd.DataFrame:
    """Compute the paper's Table 3: the SD of the AUROC over repeats, averaged over the markers.

    Parameters
    ----------
    fits : pandas.DataFrame
        The ``fits`` of ``stability``'s result.

    Returns
    -------
    pandas.DataFrame
        The columns ``model``, ``size`` and ``sd``, for every size but the full training set.
    """
    subsample_fits = fits[fits["size"] < fits["size"].max()]
    sd_by_marker = subsample_fits.groupby(["model", "size", "marker"], sort=False)["auroc"].std()
    return sd_by_marker.groupby(["model", "size"], sort=False).mean().rename("sd").reset_index()


def _select_test_patients(selection: Selection, study: Study) -> Bools:
    if selection.holdout_mask is not None or study.validation.test_share:
        return build_fold_plan(selection, study)[0] == 0
    return sample_stratified_groups(
        selection.sample, min(1 / 3, _MAX_TEST_PATIENTS / len(selection.sample)), study.validation.seed
    )


def _draw_entry_sizes(sample: Sample, training_mask: Bools, rng: np.random.Generator) -> Floats:
    """Return the sample size at which each row's group enters a sequence of nested random samples.

    Groups with a case are spaced evenly. The size is infinite outside ``training_mask``.
    """
    groups: Ints = np.unique(sample.groups[training_mask], return_inverse=True)[1]
    has_case, sort_keys = np.bincount(groups, sample.outcomes.is_case[training_mask]) > 0, np.zeros(groups.max() + 1)
    for stratum_mask in (has_case, ~has_case):
        sort_keys[stratum_mask] = (rng.permutation(stratum_mask.sum()) + rng.random()) / max(stratum_mask.sum(), 1)
    order, entry_sizes = np.argsort(sort_keys), np.full(len(sample), np.inf)
    entry_sizes[training_mask] = np.cumsum(np.bincount(groups)[order])[np.argsort(order)][groups]
    return entry_sizes


def _estimate_gains(fits: pd.DataFrame, draws: Floats, half_size: int, training_count: int) -> pd.DataFrame:
    """Estimate each approach's change in AUROC from ``half_size`` to ``training_count`` patients.

    The half samples are drawn from the full training set, so its sampling error cancels in the difference.
    """
    rows = []
    for (model, marker), approach_fits in fits.dropna(subset="auroc").groupby(["model", "marker"], sort=False):
        half_aurocs, full_aurocs = (
            approach_fits["auroc"][approach_fits["size"] == size] for size in (half_size, training_count)
        )
        if min(len(half_aurocs), len(full_aurocs)) < 2:
            continue
        test_variance = np.var(draws[full_aurocs.index].mean(axis=0) - draws[half_aurocs.index].mean(axis=0))
        gain = full_aurocs.mean() - half_aurocs.mean()
        training_variance = half_aurocs.var() / len(half_aurocs) + full_aurocs.var() / len(full_aurocs)
        margin = np.sqrt(
            ndtri(0.975) ** 2 * test_variance + stdtrit(len(half_aurocs) - 1, 0.975) ** 2 * training_variance
        )
        rows.append(
            (
                model,
                marker,
                half_size,
                training_count,
                half_aurocs.mean() + gain / 2,
                gain,
                gain - margin,
                gain + margin,
            )
        )
    return pd.DataFrame(rows, columns=["model", "marker", "half", "whole", "level", "gain", "low", "high"])
