"""Compare ``stack`` with LightGBM and CatBoost on flat tables, in the same folds and on one thread.

    pip install -e ".[benchmark]"
    python benchmarks/flat.py [--public DIRECTORY] [--designs readmission rare-levels] [--folds 0 1]

The synthetic tables have 70,000 patients, a weak signal and many categories. DIRECTORY holds CSV files with the columns
patient_id and outcome. Each library does the work of ``stack``: it chooses its number of trees on three inner folds,
and averages those three models. Times are CPU seconds for each outer fold. CatBoost has no build for Python 3.15, so it
runs in another process: give ``--catboost-python`` an interpreter that has catboost and the same version of pandas.
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from flat_tables import simulate_categories
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from timing import Row, print_table

from ehrlab import Study
from ehrlab.audit.audit import load_selection
from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.core.parallel import limit_native_threads
from ehrlab.methods.fitting import fit_with_scores
from ehrlab.methods.stack.config import StackConfig
from ehrlab.sampling.sample import Sample
from ehrlab.sampling.splits import INNER_FOLD_COUNT, assign_folds

DESIGNS = ("readmission", "rare-levels", "interactions", "nonlinear", "confounded")
FOLD_COUNT, MAX_TREE_COUNT, STOPPING_ROUNDS = 5, 1000, 40
LIGHTGBM_SETTINGS = {
    "objective": "binary",
    "learning_rate": 0.03,
    "min_data_in_leaf": 50,
    "feature_fraction": 0.5,
    "lambda_l2": 10,
    "cat_smooth": 50,
    "num_threads": 1,
    "verbose": -1,
}

type Learner = Callable[[Sample, Bools], tuple[Floats, float]]  # returns the test rows' scores and the CPU seconds


def simulate_table(design: str, patient_count: int, seed: int) -> pd.DataFrame:
    """Return the predictors of ``flat_tables.simulate_categories``, with an outcome that depends on ``design``."""
    rng = np.random.default_rng(seed)
    table = simulate_categories(patient_count, rng)
    levels = [pd.factorize(table[name], use_na_sentinel=False)[0] for name in table.filter(like="category")]
    counts = table.filter(like="count").apply(lambda column: (column - column.mean()) / column.std()).to_numpy().T

    def draw_effects(codes: Ints, sd: float) -> Floats:
        return rng.normal(0, sd, codes.max() + 1)[codes]

    match design:
        case "readmission":
            return table
        case "rare-levels":  # a tenth of the levels of three columns have large effects
            is_active = [draw_effects(codes, 1) > 1.28 for codes in levels[:3]]
            log_odds = 0.8 * np.sum(is_active, axis=0) + 0.2 * counts[6]
        case "interactions":
            log_odds = sum(draw_effects(levels[a] * 30 + levels[b], 0.25) for a, b in ((4, 5), (7, 8), (3, 34)))
            log_odds += draw_effects(levels[5], 0.2) * counts[1] + draw_effects(levels[0], 0.15) + 0.2 * counts[6]
        case "nonlinear":
            log_odds = 0.3 * np.sin(2 * counts[1]) + 0.5 * (counts[0] > 0) * (counts[3] < 0) + 0.4 * (counts[6] > 0)
            log_odds += 0.15 * counts[2] * counts[7] + draw_effects(levels[8], 0.3) + draw_effects(levels[1], 0.1)
        case _:  # an unobserved severity shifts the counts and selects among the levels
            severity = rng.normal(size=patient_count)
            for name in table.filter(like="count"):
                table[name] += rng.poisson(0.5 * table[name].std() * np.exp(0.3 * severity))
            for name in table.columns[[0, 1, 2, 5, 8, 11]]:
                keys = draw_effects(pd.factorize(table[name], use_na_sentinel=False)[0], 1)
                ranks = np.argsort(np.argsort(severity + rng.normal(0, 3, patient_count)))
                table[name] = table[name].to_numpy()[np.argsort(keys)][ranks]
            log_odds = 0.7 * severity
    return table.assign(outcome=rng.random(patient_count) < expit(log_odds - log_odds.mean() - 2.4))


def build_sample(table: pd.DataFrame) -> Sample:
    with tempfile.TemporaryDirectory() as directory:
        table.astype({"outcome": int}).to_csv(Path(directory, "patients.csv"), index_label="patient_id")
        settings = {"data": {"patients": "patients.csv", "id": "patient_id"}, "outcome": {"event": "outcome"}}
        return load_selection(Study.from_settings(settings, directory=Path(directory))).sample


def to_frame(sample: Sample) -> pd.DataFrame:
    """Return the predictors as ehrlab parsed them. A missing category is a level."""
    columns = (
        column.values if column.levels is None else pd.Categorical(np.nan_to_num(column.values + 1).astype(int))
        for column in sample.columns
    )
    return pd.DataFrame({f"x{index}": values for index, values in enumerate(columns)})


def run_stack(sample: Sample, is_test: Bools) -> tuple[Floats, float]:
    start = time.process_time()
    predictor, _ = fit_with_scores(sample.take(~is_test), StackConfig(), 0, needs_scores=True)
    return predictor.score(sample.take(is_test)), time.process_time() - start


def run_lightgbm(sample: Sample, is_test: Bools) -> tuple[Floats, float]:
    frame, folds = to_frame(sample), assign_folds(sample.take(~is_test), INNER_FOLD_COUNT, 0)
    start = time.process_time()
    boosters = lightgbm.cv(
        LIGHTGBM_SETTINGS,
        lightgbm.Dataset(frame[~is_test], sample.outcomes.is_case[~is_test]),
        MAX_TREE_COUNT,
        [(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in range(INNER_FOLD_COUNT)],
        callbacks=[lightgbm.early_stopping(STOPPING_ROUNDS, verbose=False)],
        return_cvbooster=True,
    )["cvbooster"]
    return np.mean(boosters.predict(frame[is_test], num_threads=1), axis=0), time.process_time() - start


def run_catboost(python: str, sample: Sample, is_test: Bools) -> tuple[Floats, float]:
    folds = np.full(len(sample), -1)
    folds[~is_test] = assign_folds(sample.take(~is_test), INNER_FOLD_COUNT, 0)
    with tempfile.TemporaryDirectory() as directory:
        to_frame(sample).assign(outcome=sample.outcomes.is_case, fold=folds).to_pickle(Path(directory, "table.pickle"))
        subprocess.run([python, Path(__file__).with_name("flat_catboost.py").resolve()], cwd=directory, check=True)
        with np.load(Path(directory, "scores.npz")) as output:
            return output["scores"], float(output["seconds"])


def iter_rows(options: argparse.Namespace) -> Iterator[Row]:
    learners: dict[str, Learner] = {"stack": run_stack, "LightGBM": run_lightgbm}
    if options.catboost_python:
        learners["CatBoost"] = partial(run_catboost, options.catboost_python)
    yield ("Table", "Patients", *(f"{name} {unit}" for unit in ("AUROC", "seconds") for name in learners))
    paths = sorted(options.public.glob("*.csv")) if options.public else []
    tables = {path.stem: pd.read_csv(path, index_col="patient_id") for path in paths}
    tables |= {design: simulate_table(design, options.patients, options.seed) for design in options.designs}
    for name, table in tables.items():
        sample = build_sample(table)
        folds = assign_folds(sample, FOLD_COUNT, 0)
        run_stack(sample, folds == 0)  # loads the compiled kernels
        results = []
        for is_test in folds == np.array(options.folds)[:, None]:
            outputs = [learner(sample, is_test) for learner in learners.values()]
            results.append([(roc_auc_score(sample.outcomes.is_case[is_test], x), seconds) for x, seconds in outputs])
        aurocs, seconds = np.mean(results, axis=0).T
        yield (name, f"{len(sample):,}", *(f"{x:.3f}" for x in aurocs), *(f"{x:.2f}" for x in seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--public", type=Path, metavar="DIRECTORY")
    parser.add_argument("--designs", nargs="*", choices=DESIGNS, default=DESIGNS)
    parser.add_argument("--patients", type=int, default=70_000)
    parser.add_argument("--seed", type=int, default=1, help="of the synthetic tables")
    parser.add_argument("--folds", type=int, nargs="+", default=range(FOLD_COUNT), help="the folds to test")
    parser.add_argument("--catboost-python", metavar="PATH", help="without it, CatBoost is omitted")
    with limit_native_threads():
        print_table(iter_rows(parser.parse_args()))


if __name__ == "__main__":
    main()
