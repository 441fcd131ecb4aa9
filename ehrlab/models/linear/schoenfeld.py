"""The test of proportional hazards on scaled Schoenfeld residuals."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
from scipy import sparse
lazy from lifelines.statistics import proportional_hazard_test

from ehrlab.core.arrays import Bools, Floats
from ehrlab.models.linear.partial_likelihood import RiskSets
from ehrlab.models.matrix_operations import standardize_design

MAX_WIDE_TERMS = 500  # the test's memory is quadratic in the terms, and its time is cubic


def compute_schoenfeld_statistics(
    terms: Floats, duration: Floats, event: Bools, *, coefficients: Floats | None = None
) -> Floats:
    """Return lifelines' chi-square statistic (1 df) for each of the ``terms`` that sum to a Cox linear predictor.

    If ``coefficients`` are given, the predictor is ``terms @ coefficients``.

    The test regresses the scaled Schoenfeld residuals on Kaplan-Meier time. The residuals are computed here, at the
    fitted coefficients, because a refit by ``CoxPHFitter`` cannot reproduce a ridge, lasso or spline penalty. The
    statistic is NaN if it is undefined, as when all events share one time, or there are more terms than both the
    rows and ``MAX_WIDE_TERMS``.
    """
    risk_sets, term_count = RiskSets(duration, event), terms.shape[1]
    if len(risk_sets.times) < 2 or not 0 < term_count <= max(len(duration), MAX_WIDE_TERMS):
        return np.full(term_count, np.nan)
    hazards = risk_sets.evaluate_predictor(terms.sum(axis=1) if coefficients is None else terms @ coefficients)
    terms, _, _, sd = standardize_design(terms)  # the test is invariant to each term's origin and scale
    covariance = np.linalg.pinv(hazards.compute_information(terms), hermitian=True)
    residuals = terms[risk_sets.events].toarray() if sparse.issparse(terms) else terms[risk_sets.events]
    residuals[np.argsort(risk_sets.event_time_indices, kind="stable")] -= hazards.compute_risk_set_means(
        terms
    )  # the means are in time order
    variances = np.diag(covariance)
    # Given residuals, the test reads only these attributes of a fitted CoxPHFitter.
    fitted_model = SimpleNamespace(
        durations=duration,
        event_observed=pd.Series(event),
        weights=None,
        params_=pd.Series(np.ones(len(variances))),
        standard_errors_=np.sqrt(np.where(variances > 0, variances, np.nan)),
    )
    scaled_residuals = pd.DataFrame(len(residuals) * residuals @ covariance)
    # Equals time_transform="km", whose full Kaplan-Meier fit in every fold would triple the cost of the test.
    at_risk_counts = len(duration) - np.searchsorted(np.sort(duration), risk_sets.times)
    incidence = np.append(0, 1 - np.cumprod(1 - np.bincount(risk_sets.event_time_indices) / at_risk_counts))
    times = pd.Series(incidence[risk_sets.times_at_risk])
    test = proportional_hazard_test(fitted_model, None, lambda *_: times, precomputed_residuals=scaled_residuals)
    statistics = np.full(term_count, np.nan)
    statistics[np.isfinite(sd)] = test.test_statistic
    return statistics
