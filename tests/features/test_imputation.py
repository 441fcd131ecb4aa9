import numpy as np
import pytest
from scipy.spatial.distance import cdist

from ehrlab.features import imputation
from ehrlab.features.imputation import NearestNeighborImputer, RegressionImputer
from ehrlab.features.pipeline import Feature


def make_features(count):
    return [Feature(str(index), "", "d") for index in range(count)]


def compute_brute_force_votes(imputer, matrix, columns):
    is_observed = ~np.isnan(imputer.donor_values[:, columns[0]])
    rows = imputer.regression.compute_regressors(matrix[np.isnan(matrix[:, columns[0]])])
    distances = cdist(np.delete(rows, columns, 1), np.delete(imputer.donors[is_observed], columns, 1), "sqeuclidean")
    levels, indices = np.unique(imputer.donor_values[is_observed][:, columns], axis=0, return_inverse=True)
    votes = np.eye(len(levels))[indices.ravel()]
    is_neighbor = distances <= np.sort(distances, axis=1)[:, [min(5, is_observed.sum()) - 1]]
    return levels[np.argmax(is_neighbor @ votes + votes.mean(axis=0) / 2, axis=1)]


@pytest.mark.parametrize("seed", range(20))
def test_neighbor_votes_match_a_brute_force_search_despite_ties(seed):
    rng = np.random.default_rng(seed)
    row_count, categories = [4, 30, 33, 400, 1000][seed % 5], np.split(np.arange(8), [1, 4])
    matrix = rng.normal(size=(row_count, 10)).round(seed % 2)
    for columns in categories:
        matrix[:, columns] = rng.integers(len(columns) + 1, size=(row_count, 1)) == np.arange(len(columns))
        matrix[1:][np.ix_(rng.random(row_count - 1) < rng.choice([0.2, 0.9]), columns)] = np.nan
    imputer = NearestNeighborImputer.fit(matrix, make_features(10), categories)
    filled = imputer.transform(matrix)
    for columns in categories:
        actual = filled[np.isnan(matrix[:, columns[0]])][:, columns]
        np.testing.assert_array_equal(actual, compute_brute_force_votes(imputer, matrix, columns))


def test_a_wide_table_is_imputed_from_regressors_that_cover_each_correlated_block():
    rng = np.random.default_rng(0)
    blocks = np.repeat(np.arange(6), [400, 20, 20, 20, 20, 20])
    complete = rng.normal(size=(120, 6))[:, blocks] + 0.2 * rng.normal(size=(120, 500))
    is_missing = rng.random(complete.shape) < 0.02
    matrix = np.where(is_missing, np.nan, complete)
    imputer = RegressionImputer.fit(matrix, make_features(500))
    assert imputer.slopes.shape == (30, 500)
    assert set(blocks[imputer.regressor_indices]) == set(range(6))
    assert not imputer.slopes[np.arange(30), imputer.regressor_indices].any()
    assert (imputer.transform(matrix) - complete)[is_missing].std() < 0.35


def test_rare_levels_do_not_displace_correlated_regressors():
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(3000, 1)) + 0.7 * rng.normal(size=(3000, 4))
    levels = (rng.integers(100, size=(3000, 5, 1)) == np.arange(100)).reshape(3000, -1)
    complete = np.hstack([numbers, levels])
    matrix = np.where(rng.random(complete.shape) < 0.1, np.nan, complete)
    assert RegressionImputer.fit(matrix, make_features(504)).regressor_indices.tolist() == [0, 1, 2, 3]


def test_regressor_selection_matches_greedy_least_squares():
    rng = np.random.default_rng(0)
    scaled, target_mask = rng.normal(size=(20, 40)), np.arange(40) % 2 == 0
    selected = []
    for _ in range(5):
        errors = {
            index: np.linalg.lstsq(scaled[:, [*selected, index]], scaled[:, target_mask])[1].sum()
            for index in set(range(40)) - set(selected)
        }
        selected.append(min(errors, key=errors.get))
    assert imputation._select_regressors(scaled, target_mask, 5).tolist() == sorted(selected)
