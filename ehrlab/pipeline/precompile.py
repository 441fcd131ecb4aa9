"""Import libraries and compile or load the numba kernels ahead of a run, by running a tiny study."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy import sparse

from ehrlab.data.cohort import read_cohort
from ehrlab.features.imputation import NearestNeighborImputer
from ehrlab.features.pipeline import Feature
from ehrlab.methods.fitting import fit_predictor
from ehrlab.methods.registry import METHODS
from ehrlab.models import CoxLasso, CoxModel, ForestClassifier, SurvivalForest
from ehrlab.models.ensemble.dropout_mlp import iter_network_path
from ehrlab.models.ensemble.losses import LogLoss
from ehrlab.models.joint import JointModel
from ehrlab.models.matrix_operations import compute_weighted_gram
from ehrlab.pipeline.run import Progress, run
from ehrlab.sampling.selection import select_sample
from ehrlab.settings import MaskingSettings, ValidationSettings
from ehrlab.simulate.joint import simulate_joint_cohort
from ehrlab.simulate.kidney import kidney_cohort


class _Interrupted(Exception):
    pass


def precompile_kernels(should_stop: Callable[[], bool] = lambda: False) -> None:
    def check_interruption(_: Progress) -> None:
        if should_stop():
            raise _Interrupted

    with tempfile.TemporaryDirectory() as directory:
        study = kidney_cohort(80, noise_codes=3).write(Path(directory))
        small_study = study.model_copy(
            update={"validation": ValidationSettings(folds=2, repeats=1), "masking": MaskingSettings(rates=(0.5,))}
        )
        sample = select_sample(read_cohort(study.data, study.directory), study).sample
        try:
            run(small_study, out=Path(directory, "out"), workers=1, progress=check_interruption)
        except _Interrupted:
            return
    if not should_stop():
        _fit_non_default_models()
    for config_class in METHODS.values():
        if config_class not in map(type, study.methods) and not should_stop():
            fit_predictor(sample, config_class.model_validate({}), 0)


def _fit_non_default_models() -> None:
    """Compile the kernels that default models on a narrow cohort do not use."""
    wide_matrix = sparse.csr_array(np.eye(4, 300))
    ForestClassifier(1).fit(wide_matrix, [0, 1, 0, 1]).predict(wide_matrix)
    X = np.random.default_rng(0).random((40, 2))
    y = np.column_stack([X[:, 0], X[:, 1] < 0.7])
    SurvivalForest(1).fit(X, y).hazard_shap_values(X, X, 1)
    compute_weighted_gram(wide_matrix, np.ones(4))
    incomplete = np.array([[np.nan], [0], [1]])
    NearestNeighborImputer.fit(incomplete, [Feature("x", "", "")], [np.array([0])]).transform(incomplete)
    next(iter_network_path(X, LogLoss(y[:, 1] == 1, np.ones(len(X))), 0))
    CoxLasso(penalty=0.1).fit(X, y)
    CoxModel().fit(np.tile(X[:, 1:], (128, 1)), np.tile(y, (128, 1)))  # enough rows for the tiled Gram matrix
    cohort = simulate_joint_cohort(60, 1, seed=0)
    JointModel.fit(cohort.markers, cohort.mean_curve, cohort.X, cohort.y)


if __name__ == "__main__":
    precompile_kernels()
