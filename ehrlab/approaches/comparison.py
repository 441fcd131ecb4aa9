"""Compare each approach's AUROC with that of the last value: the paper's Table 4, with paired intervals."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd

from ehrlab.approaches.fit_tasks import fit_and_score_approach
from ehrlab.approaches.marker_statistics import SINGLE_INDEX_REQUIRED, validate_markers
from ehrlab.approaches.resumable_tasks import CachePath, ProgressCallback, run_resumable_tasks
from ehrlab.audit.audit import load_selection
from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.core.errors import InputError
from ehrlab.evaluation.bootstrap import bootstrap_aurocs, compute_percentile_interval, compute_significant_signs
from ehrlab.evaluation.probe_selection import ProbeSelection, select_probes
from ehrlab.evaluation.training_variance import FIXED_MODELS, TrainingVariance, estimate_training_variance, scale_spread
from ehrlab.sampling.outcomes import Outcomes
from ehrlab.sampling.splits import assign_folds, build_fold_plan, derive_fold_seed
from ehrlab.settings.approaches import ALL_MARKERS, APPROACHES, DEFAULT_MARKER_COUNT, Comparison
from ehrlab.study import Study

ModelMarker = tuple[str, str]  # (model, marker)
_MAX_MATCHED_SET_FOLDS = 5
_FINAL_SPLIT: tuple[int, ...] = ()


def compare(
    study: Study,
    settings: Comparison | None = None,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: ProgressCallback = lambda _: None,
    cache: CachePath = None,
) -> pd.DataFrame:
    """Evaluate each model and marker on the study's own folds or test patients.

    Parameters
    ----------
    study : Study
        The data, outcome and validation design.
    settings : Comparison, optional
        The models, markers and preset.
    workers : int, optional
        The number of worker processes.
    scheduler : str, optional
        The address of a Dask scheduler.
    progress : callable
        Called with the fraction of fits completed.
    cache : path, optional
        The directory of the task cache. A later call parses and fits only what is not in it.

    Returns
    -------
    pandas.DataFrame
        A row for each model and marker, where the marker "" means all markers together.
        ``auroc`` is at the horizon, and ``gain`` is its difference from the last value of the same marker.
        Each has a 95% interval, which includes the variance from training under cross-validation.
        ``clear`` is the sign of a gain whose simultaneous interval excludes zero, and otherwise 0.
    """
    settings, seed = settings or Comparison(), study.validation.seed
    if study.is_repeated:
        raise InputError(SINGLE_INDEX_REQUIRED)
    selection = load_selection(study, cache)
    sample, available_markers = selection.sample, validate_markers(selection.sample, settings.markers)
    markers = list(
        dict.fromkeys(
            [
                *(settings.markers or available_markers[:DEFAULT_MARKER_COUNT]),
                *[ALL_MARKERS] * (len(available_markers) > 1),
            ]
        )
    )
    folds = build_fold_plan(selection, study)[0]
    if study.validation.folds == "sets" and folds.max() >= _MAX_MATCHED_SET_FOLDS:
        folds = assign_folds(sample, _MAX_MATCHED_SET_FOLDS, seed)
    test_mask = folds >= 0

    # The "base" model uses no measurements, so its cells share one fit for all markers.
    source_by_cell: dict[ModelMarker, ModelMarker] = {
        (model, marker): (model, ALL_MARKERS if model == "base" else marker)
        for model in APPROACHES
        if model in (*settings.models, "last")
        for marker in markers
    }
    # Codes without values would enter every model but "base", and their effect would be attributed to each marker.
    fit_and_score = partial(fit_and_score_approach, sample, use_codes=False)
    probes = select_probes(study, sample, folds, test_mask, repeat_count=1)
    splits = _plan_splits(folds, probes)
    fit_tasks = {
        (cell, split): partial(fit_and_score, *masks, *cell, settings.preset, derive_fold_seed(seed, split))
        for cell in source_by_cell.values()
        for split, masks in splits.items()
    }
    task_results = run_resumable_tasks(
        fit_tasks, experiment_name="comparison", cache=cache, workers=workers, scheduler=scheduler, progress=progress
    )

    scores: dict[ModelMarker, Floats | str] = {}
    predictions, probe_scores = {}, {}
    for cell, source in source_by_cell.items():
        if errors := [error for split in splits if isinstance(error := task_results[source, split], str)]:
            scores[cell] = errors[0]
            continue
        pooled_scores, probe_rows = np.zeros(len(sample)), []
        for split, (training_mask, scored_mask) in splits.items():
            split_scores = np.zeros(len(sample))
            split_scores[scored_mask] = task_results[source, split]
            pooled_scores[~training_mask] = split_scores[~training_mask]
            if probes and (split == _FINAL_SPLIT or split[1] in probes.probed_folds):
                probe_rows.append(split_scores[probes.probe_mask])
        scores[cell] = pooled_scores[test_mask]
        predictions[str(cell)] = [(pooled_scores[test_mask], np.full(test_mask.sum(), np.nan))]  # AUROC needs no risks
        probe_scores[str(cell)] = np.array(probe_rows)
    variance = estimate_training_variance(predictions, probe_scores, probes.design) if probes else FIXED_MODELS
    return tabulate_gains(scores, sample.outcomes.take(test_mask), sample.groups[test_mask], seed, variance)


def _plan_splits(folds: Ints, probes: ProbeSelection | None) -> dict[tuple[int, ...], tuple[Bools, Bools]]:
    """Return the masks of the training rows and the scored rows, keyed by (repeat, fold) as a run's tasks are.

    The variance from training needs the ``probes`` scored by the fold models and by a final model of all rows.
    """
    splits: dict[tuple[int, ...], tuple[Bools, Bools]] = {}
    for fold in range(folds.max() + 1):
        probe_mask = probes.probe_mask if probes and fold in probes.probed_folds else False
        splits[0, fold] = folds != fold, (folds == fold) | probe_mask
    if probes:
        splits[_FINAL_SPLIT] = np.ones(len(folds), bool), probes.probe_mask
    return splits


def tabulate_gains(
    scores: Mapping[ModelMarker, Floats | str],
    outcomes: Outcomes,
    groups: Ints,
    seed: int,
    variance: TrainingVariance = FIXED_MODELS,
) -> pd.DataFrame:
    """Build ``compare``'s table from each cell's held-out scores or error message.

    ``variance`` widens the intervals, and is keyed by ``str(cell)``.
    """
    cells = list(scores)
    auroc, draws = bootstrap_aurocs(
        [None if isinstance(cell_scores, str) else cell_scores for cell_scores in scores.values()],
        outcomes,
        groups,
        seed,
    )
    last_value_indices = [cells.index(("last", marker)) for _, marker in cells]
    gain, gain_draws = auroc - auroc[last_value_indices], draws - draws[last_value_indices]
    for index, cell in enumerate(cells):
        draws[index] = scale_spread(draws[index], variance.compute_multiplier("auroc", str(cell))).clip(0, 1)
        multiplier = variance.compute_multiplier("auroc", str(cell), str(cells[last_value_indices[index]]))
        gain_draws[index] = scale_spread(gain_draws[index], multiplier)
    table = pd.DataFrame(cells, columns=["model", "marker"]).assign(auroc=auroc)
    table[["low", "high"]] = list(map(compute_percentile_interval, draws))
    table["gain"] = gain
    table[["gain_low", "gain_high"]] = list(map(compute_percentile_interval, gain_draws))
    return table.assign(
        clear=compute_significant_signs(gain, gain_draws),
        patients=len(outcomes),
        events=int(outcomes.is_case.sum()),
        problem=[cell_scores if isinstance(cell_scores, str) else "" for cell_scores in scores.values()],
    )
