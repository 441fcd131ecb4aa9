import numpy as np
import pytest
from reference.psdf import compute_reference_t_scores
from scipy import stats
from sklearn.linear_model import LogisticRegression

from ehrlab.models import PsDF
from ehrlab.models.reference_panel import sample_reference_panel


def make_psdf_data(kind, seed):
    random = np.random.default_rng(seed)
    y = (random.random(70) < 0.4).astype(int)
    X = random.normal(size=(70, 9)) + 0.6 * y[:, None]
    if kind != "continuous":
        X[:, 2:] = X[:, 2:] > 0.8
    if kind == "duplicates":
        X[10:25], X[60:] = X[0], X[0]
    if kind == "no records":
        X[::2, 2:] = 0
    if kind == "constant domain":
        X[:, 2:5] = 1
    return X[:55], y[:55], X[55:], list("aaaaaaaaa" if kind == "single domain" else "aabbbcccc")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["continuous", "ties", "duplicates", "no records", "constant domain", "single domain"])
def test_t_scores_match_the_reference_implementation(kind, seed):
    X, y, X_test, domains = make_psdf_data(kind, seed)
    model, expected = PsDF(domains).fit(X, y), compute_reference_t_scores(X, y, X_test, domains)
    np.testing.assert_allclose(
        np.vstack([model.training_t_scores_, model.compute_t_scores(X_test)])[:, 0], expected, atol=1e-3
    )
    regression = LogisticRegression(alpha=0, tol=1e-10).fit(expected[:55, None], y)
    np.testing.assert_allclose(
        model.decision_function(X_test), regression.decision_function(expected[55:, None]), atol=5e-3
    )


def test_the_order_of_tied_rows_does_not_matter():
    X, y, X_test, domains = make_psdf_data("ties", 0)
    np.testing.assert_allclose(
        *(PsDF(domains).fit(X[rows], y[rows]).compute_t_scores(X_test) for rows in np.s_[:, ::-1]), atol=1e-4
    )


def test_a_patient_scores_the_same_alone_as_in_a_batch():
    X, y, X_test, domains = make_psdf_data("continuous", 0)
    model = PsDF(domains, "learned").fit(X, y)
    np.testing.assert_allclose(
        model.predict_proba(X_test), [model.predict_proba(row[None])[0] for row in X_test], atol=1e-6
    )


def test_panel_scores_preserve_the_training_prevalence():
    random = np.random.default_rng(0)
    y = (random.random(6000) < 0.04).astype(int)
    X = random.normal(size=(6000, 4)) + 0.7 * y[:, None]
    assert y[sample_reference_panel(y, 600, 0)].sum() == 200
    assert PsDF(list("aabb"), panel=600).fit(X, y).predict_proba(X)[:, 1].mean() == pytest.approx(y.mean(), rel=0.15)


@pytest.mark.parametrize("widths", [(5, 200, 1), (2, 20, 20, 40, 40)])
def test_low_rank_fusion_matches_full_rank_fusion(widths):
    random = np.random.default_rng(0)
    y, domains = random.integers(0, 2, 500), np.repeat(range(len(widths)), widths).tolist()
    X = (random.random((500, len(domains))) < 0.15 + 0.1 * y[:, None] * random.random(len(domains))).astype(float)
    X[:, -1] = random.normal(y)
    model = PsDF(domains).fit(X[:400], y[:400])
    actual = np.vstack([model.training_t_scores_, model.compute_t_scores(X[400:])])[:, 0]
    np.testing.assert_allclose(actual, compute_reference_t_scores(X[:400], y[:400], X[400:], domains), atol=1e-3)


@pytest.mark.parametrize("weighting", ["equal", "learned"])
def test_low_rank_scoring_matches_full_rank_without_label_leakage(weighting):
    random = np.random.default_rng(0)
    y, domains = random.integers(0, 2, 700), np.repeat([0, 1, 2], [3, 10, 60]).tolist()
    X = random.normal(size=(700, len(domains))) + 0.5 * y[:, None] * (np.array(domains) < 2)
    full_rank, thin = (PsDF(domains, weighting, rank=24, thin=thin).fit(X[:500], y[:500]) for thin in (False, True))
    assert np.corrcoef(full_rank.decision_function(X[500:]), thin.decision_function(X[500:]))[0, 1] > 0.999
    excess = (thin.training_t_scores_ - full_rank.training_t_scores_)[:, -1]
    assert weighting == "equal" or abs(excess[y[:500] == 1].mean() - excess[y[:500] == 0].mean()) < 0.05


def test_low_rank_t_scores_equal_welch_t_of_the_similarities():
    random = np.random.default_rng(0)
    X = random.normal(size=(260, 6))
    y = (X[:, 0] + random.normal(size=260) > 0.5).astype(int)
    model = PsDF(list("aabbcc"), rank=12, thin=True).fit(X[:200], y[:200])
    model.use_double_precision()
    cases, controls = np.split(model.compute_similarities(X[200:]), [model.cases_], axis=1)
    expected = stats.ttest_ind(cases, controls, axis=1, equal_var=False).statistic
    np.testing.assert_allclose(model.compute_t_scores(X[200:])[:, 0], expected, atol=1e-4)


@pytest.mark.parametrize("thin", [False, True])
def test_identical_rows_tie_in_any_batch(thin):
    rng = np.random.default_rng(0)
    X = rng.integers(3, size=(900, 6)).astype(float)
    model = PsDF(list("aabbcc"), rank=24, thin=thin).fit(X[:400], X[:400, 0] + rng.normal(size=400) > 1.5)
    batches = np.split(np.arange(900), [1, 8, 150, 407])
    np.testing.assert_array_equal(
        np.vstack([model.compute_t_scores(X[rows]) for rows in batches]), model.compute_t_scores(X)
    )
