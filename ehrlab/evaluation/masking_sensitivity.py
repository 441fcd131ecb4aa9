"""The effect of masking records on AUROC and on which patients are flagged."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import pandas as pd

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.evaluation.bootstrap import bootstrap_aurocs, compute_percentile_interval
from ehrlab.evaluation.confidence_intervals import WeightedPatients
from ehrlab.sampling.outcomes import Outcomes


def compute_auroc_decrease[Key: Hashable](
    pairs: Mapping[Key, Sequence[tuple[Floats, Floats]]], outcomes: Outcomes, groups: Ints, seed: int, workers: int
) -> pd.DataFrame:
    """Return the mean decrease in AUROC from the first to the second scores of ``pairs``, with a paired 95%
    interval."""
    distinct = {id(scores): scores for repeats in pairs.values() for pair in repeats for scores in pair}
    point_estimates, draws = bootstrap_aurocs(list(distinct.values()), outcomes, groups, seed, workers)
    auroc = dict(zip(distinct, np.column_stack([point_estimates, draws]), strict=True))
    decreases = (
        np.mean([auroc[id(unmasked)] - auroc[id(masked)] for unmasked, masked in score_pairs], axis=0)
        for score_pairs in pairs.values()
    )
    rows = [(decrease[0], *compute_percentile_interval(decrease[1:])) for decrease in decreases]
    return pd.DataFrame(rows, pd.Index(list(pairs)), ["value", "low", "high"])


def compute_reclassification_rates(
    flagged: Bools, masked: Bools, patients: WeightedPatients
) -> dict[str, tuple[float, float, float]]:
    """Return the proportion of events, or of all patients, with each kind of changed flag, and its 95% limits.

    ``masked`` has a row of flags for each repeat of the mask. Proportions are averaged over the repeats.
    """
    case = 1.0 * patients.case
    changes = {
        "newly_missed": (flagged & ~masked & patients.case, case),
        "newly_caught": (~flagged & masked & patients.case, case),
        "changed_side": (flagged != masked, np.ones(len(flagged))),
    }
    return {
        name: patients.estimate_proportion(changed.mean(axis=0) if len(changed) > 1 else 1.0 * changed[0], denominator)
        for name, (changed, denominator) in changes.items()
    }
