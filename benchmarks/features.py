"""Time each capability beyond the published methods at two sizes, through Python and the command line.

    python benchmarks/features.py [--only centers terms] [--interfaces python command browser] [--keep DIRECTORY]

Each scenario grows one dimension tenfold, so a ratio above 10 is superlinear. Times are CPU seconds on one thread.
Python's exclude imports and the loading of compiled kernels. ``present`` writes the report with its risk-of-bias
review, the slides and the calculator. The browser's times are wall seconds, from the click until the page is complete.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit
from timing import Row, call_in_subprocess, measure_command, print_table

import ehrlab
lazy from ehrlab.dashboard.server.authentication import SECRET_COOKIE_NAME, generate_browser_secret
lazy from ehrlab.dashboard.workspace.projects import Workspace
lazy from ehrlab.dashboard.workspace.uploads import import_study
lazy from ehrlab.pipeline.inference.score_command import write_scores
lazy from ehrlab.pipeline.inference.scoring import ScoringOptions
lazy from ehrlab.pipeline.precompile import precompile_kernels
lazy from ehrlab.report.manuscript import write_manuscript

sys.path.append(str(Path(__file__).parents[1] / "tests"))
lazy from support import browser

type Settings = dict[str, Any]
type Inputs = tuple[dict[str, pd.DataFrame], Settings]  # the tables by file name, and the study's settings

HORIZON = 1000
REGRESSION, POINTS, COX = ({"name": name} for name in ("regression", "points", "cox"))
INTERFACES = ("python", "command", "browser")
STEPS = ("run", "present", "manuscript", "score")
PAGES = ("Performance", "Thresholds", "Subgroups", "Explain", "Patients", "Present", "Study", "Data")


def simulate_patients(patient_count: int, column_count: int = 6, *, seed: int = 0) -> pd.DataFrame:
    """Return patients with incomplete columns x0, x1 and so on, and untied times to an event or a competing death."""
    rng = np.random.default_rng([seed, patient_count, column_count])
    values = rng.normal(size=(patient_count, column_count))
    log_hazard = values[:, :4] @ [0.6, -0.4, 0.3, 0.3]
    values[:, 1:][rng.random((patient_count, column_count - 1)) < 0.05] = np.nan
    times = rng.exponential(np.column_stack([3000 * np.exp(-log_hazard), np.full((patient_count, 2), [6000, 4000])]))
    return (
        pd.DataFrame((50 + 10 * values).round(2))
        .add_prefix("x")
        .assign(
            patient_id=np.arange(patient_count) + seed * 10**7,
            age=rng.integers(30, 90, patient_count),
            sex=rng.choice(["F", "M"], patient_count),
            status=np.array(["event", "died", "censored"])[times.argmin(axis=1)],
            time=times.min(axis=1).round(4) + 1,
        )
    )


def simulate_records(patient_count: int, per_patient: int, first_time: float, last_time: float) -> pd.DataFrame:
    """Return records of creatinine, glucose and 2,000 ICD-10 codes."""
    rng, count = np.random.default_rng(1), patient_count * per_patient
    codes = np.array([f"{letter}{number:03d}" for letter in "CEIJN" for number in range(100, 500)])
    is_measurement = rng.random(count) < 0.5
    return pd.DataFrame(
        {
            "patient_id": rng.integers(patient_count, size=count),
            "time": rng.uniform(first_time, last_time, count).round(2),
            "domain": np.where(is_measurement, "laboratory", "diagnosis"),
            "code": np.where(is_measurement, rng.choice(["creatinine", "glucose"], count), rng.choice(codes, count)),
            "value": np.where(is_measurement, rng.lognormal(0, 0.3, count).round(2), np.nan),
        }
    )


def build_inputs(
    patients: pd.DataFrame, method: Settings, tables: dict[str, pd.DataFrame] | None = None, **sections: Any
) -> Inputs:
    """Return a study of the time to the event with one ``method``. ``sections`` extend its settings."""
    settings: Settings = {
        "data": {"patients": "patients.csv", "id": "patient_id"},
        "outcome": {"event": "status", "event_values": ["event"], "competing_values": [], "time": "time"},
        "window": {"index": 0, "horizon": HORIZON},
        "methods": [method],
    }
    settings |= {name: settings[name] | value if name in settings else value for name, value in sections.items()}
    return {"patients.csv": patients} | (tables or {}), settings


def build_splines(patient_count: int) -> Inputs:
    terms = ["spline(x0)", "spline(x1)", "spline(age) * sex", "x2", "log(x3)"]
    return build_inputs(simulate_patients(patient_count), REGRESSION | {"terms": terms})


def build_terms(term_count: int) -> Inputs:
    terms = [f"spline(x{index})" if index % 4 == 0 else f"x{index}" for index in range(term_count)]
    return build_inputs(simulate_patients(5000, term_count), REGRESSION | {"terms": terms})


def build_levels(level_count: int) -> Inputs:
    patients = simulate_patients(5000)
    return build_inputs(patients.assign(clinic=[f"clinic {i % level_count}" for i in patients.index]), REGRESSION)


def build_competing(patient_count: int, column_count: int, method: Settings) -> Inputs:
    return build_inputs(simulate_patients(patient_count, column_count), method, outcome={"competing_values": ["died"]})


def build_formulas(patient_count: int, variable_count: int) -> Inputs:
    formulas = ["ckd_epi_2021(last('creatinine'), age, sex == 'F')", "charlson()", "elixhauser()", "slope('glucose')"]
    formulas += [f"count('I{10 + i % 40}*', within={300 + i}) + x0 / 100" for i in range(variable_count - 4)]
    return build_inputs(
        simulate_patients(patient_count),
        COX | {"model": "base"},
        {"records.csv": simulate_records(patient_count, 20, -700, 0)},
        data={"events": ["records.csv"]},
        variables=[{"name": f"variable_{index}", "formula": formula} for index, formula in enumerate(formulas)],
    )


def build_joins(patient_count: int) -> Inputs:
    echoes = simulate_records(patient_count, 10, -700, 300).query("domain == 'laboratory'")
    joins = [
        {"file": "wards.csv", "on": "ward_id", "columns": ["beds"]},
        {"file": "echoes.csv", "on": "patient_id", "time": "time", "keep": "latest", "columns": ["value"]},
    ]
    joins[1]["filter"], ward_ids = "code == 'glucose'", np.arange(patient_count // 10)
    return build_inputs(
        simulate_patients(patient_count).assign(ward_id=np.resize(ward_ids, patient_count)),
        COX,
        {
            "wards.csv": pd.DataFrame({"ward_id": ward_ids, "beds": ward_ids % 37}),
            "echoes.csv": echoes.drop_duplicates(["patient_id", "time"]),
        },
        data={"joins": joins, "filter": "age >= 35", "exclude": ["ward_id"]},
    )


def build_scores(patient_count: int, score_count: int) -> Inputs:
    patients = simulate_patients(patient_count)
    risks = {
        f"score_{index}": expit((patients["x0"] - patients[f"x{1 + index % 5}"]) / (20 + index) - 1).round(4)
        for index in range(score_count)
    }
    scores = [{"column": name, "scale": "probability"} for name in risks]
    return build_inputs(patients.assign(**risks), COX, data={"existing_scores": scores})


def build_centers(center_count: int) -> Inputs:
    patients = simulate_patients(10_000)
    patients["hospital"] = [f"hospital {index % center_count}" for index in patients.index]
    return build_inputs(patients, COX, validation={"leave_one_out": "hospital"})


def build_external(patient_count: int) -> Inputs:
    tables = {"external.csv": simulate_patients(patient_count, seed=1)}
    return build_inputs(simulate_patients(2000), REGRESSION, tables, external={"patients": "external.csv"})


def build_repeated(time_count: int) -> Inputs:
    return build_inputs(
        simulate_patients(1000),
        COX | {"model": "last"},
        {"records.csv": simulate_records(1000, 60, -200, HORIZON).query("domain == 'laboratory'")},
        data={"events": ["records.csv"]},
        window={"index": {"every": HORIZON / time_count, "until": HORIZON - 1}, "horizon": 200},
    )


class Scenario(NamedTuple):
    title: str
    dimension: str
    small_size: int
    build: Callable[[int], Inputs]


SCENARIOS = {
    "splines": Scenario("`regression` with splines and multiple imputation", "patients", 2000, build_splines),
    "terms": Scenario("`regression`, 5,000 patients", "terms", 6, build_terms),
    "levels": Scenario("`regression` with a category, 5,000 patients", "levels", 8, build_levels),
    "points": Scenario("`points`", "patients", 2000, lambda size: build_inputs(simulate_patients(size), POINTS)),
    "items": Scenario(
        "`points`, 2,000 patients", "columns", 20, lambda size: build_inputs(simulate_patients(2000, size), POINTS)
    ),
    "formulas": Scenario("Formulas and clinical definitions", "patients", 2000, lambda size: build_formulas(size, 6)),
    "variables": Scenario("Formulas, 2,000 patients", "variables", 10, partial(build_formulas, 2000)),
    "joins": Scenario("Joins and filters", "patients", 5000, build_joins),
    "scores": Scenario("Existing scores, 5,000 patients", "scores", 1, partial(build_scores, 5000)),
    "competing": Scenario(
        "Competing risks, `regression`", "distinct times", 2000, lambda size: build_competing(size, 6, REGRESSION)
    ),
    "wide-competing": Scenario(
        "Competing risks, `cox`, 500 patients", "columns", 100, lambda size: build_competing(500, size, COX)
    ),
    "centers": Scenario("Leave one hospital out, 10,000 patients", "hospitals", 10, build_centers),
    "external": Scenario("A second cohort, with model updating", "patients", 5000, build_external),
    "repeated": Scenario("Repeated prediction, 1,000 patients", "times", 10, build_repeated),
}


def write_study(directory: Path, name: str, size: int) -> dict[str, list[str]]:
    """Write the inputs of the scenario ``name``. Return the files that scoring needs, by option."""
    tables, settings = SCENARIOS[name].build(size)
    directory.mkdir(parents=True, exist_ok=True)
    for file_name, table in tables.items():
        table.to_csv(directory / file_name, index=False)
    (directory / "study.toml").write_text(ehrlab.Study.from_settings(settings, directory=directory).to_toml())
    joins = [join["file"] for join in settings["data"].get("joins", [])]
    return {"events": settings["data"].get("events", []), "joins": joins}


def time_python(directory: Path, files: dict[str, list[str]]) -> list[float]:
    """Return the seconds of each of ``STEPS``."""
    results, paths = directory / "results", [directory / name for name in (*files["events"], *files["joins"])]
    shutil.rmtree(results, ignore_errors=True)
    steps = (
        lambda: ehrlab.run(ehrlab.Study.load(directory / "study.toml"), out=results, workers=1),
        lambda: ehrlab.present(ehrlab.Result.load(results), directory / "talk"),
        lambda: write_manuscript(ehrlab.Result.load(results), directory / "paper"),
        lambda: [*write_scores(results, directory / "patients.csv", paths, directory / "scores.csv", ScoringOptions())],
    )
    times = [time.process_time()]
    for step in steps:
        step()
        times.append(time.process_time())
    return np.diff(times).tolist()


def time_python_scenarios(inputs: dict[Path, dict[str, list[str]]]) -> dict[Path, list[float]]:
    precompile_kernels()
    time_python(*next(iter(inputs.items())))  # imports the writers of documents
    return {directory: time_python(directory, files) for directory, files in inputs.items()}


def time_commands(directory: Path, files: dict[str, list[str]]) -> list[float]:
    """Return the seconds of each of ``STEPS``, and then their peak gigabytes."""
    shutil.rmtree(directory / "results", ignore_errors=True)
    file_options = "".join(f" --{option} {' '.join(names)}" for option, names in files.items() if names)
    commands = (
        "run study.toml --out results --workers 1",
        "present results --out talk",
        "manuscript results --out paper",
        f"score results --patients patients.csv{file_options} --out scores.csv",
    )
    usages = [measure_command(directory, *command.split()) for command in commands]
    return [*(usage.cpu_seconds for usage in usages), max(usage.peak_gigabytes for usage in usages)]


def time_browser(directory: Path) -> list[float]:
    """Return the seconds of a run from the dashboard, and those of the slowest of ``PAGES`` afterwards."""
    os.environ["EHRLAB_HOME"], secret = str(directory / "home"), generate_browser_secret()
    import_study(Workspace.from_secret(secret).create_project("Study"), ehrlab.Study.load(directory / "study.toml"))
    with browser.run_server(stdout=subprocess.DEVNULL) as address, browser.open_browser_page(address) as page:
        page.context.add_cookies([{"name": SECRET_COOKIE_NAME, "value": secret, "url": address}])
        page.goto(f"{address}/methods")
        page.get_by_role("button", name="Run the study").click(timeout=browser.RUN_TIMEOUT_MS)
        times = [time.perf_counter()]
        page.locator(".st-key-figure-roc .scatterlayer").first.wait_for(timeout=10 * browser.RUN_TIMEOUT_MS)
        times.append(time.perf_counter())
        for name in PAGES:
            browser.navigate_to(page, name)
            times.append(time.perf_counter())
    run_seconds, *page_seconds = np.diff(times).tolist()
    return [run_seconds, max(page_seconds)]


def iter_rows(root: Path, names: list[str], interfaces: list[str]) -> Iterator[Row]:
    headings = {"python": [f"Python: {step}" for step in STEPS], "command": [*(f"`{step}`" for step in STEPS), "GB"]}
    headings["browser"] = ["Browser: run", "Slowest page"]
    yield "Small / large", "Size", *(heading for key in headings if key in interfaces for heading in headings[key])
    sizes = {name: (SCENARIOS[name].small_size, 10 * SCENARIOS[name].small_size) for name in names}
    directories = {(name, size): root / f"{name}-{size}" for name in names for size in sizes[name]}
    inputs = {directory: call_in_subprocess(write_study, directory, *key) for key, directory in directories.items()}
    python_seconds = call_in_subprocess(time_python_scenarios, inputs) if "python" in interfaces else {}
    for name, (small_size, large_size) in sizes.items():
        figures = [
            python_seconds.get(directory, [])
            + (time_commands(directory, inputs[directory]) if "command" in interfaces else [])
            + (call_in_subprocess(time_browser, directory) if "browser" in interfaces else [])
            for directory in (directories[name, small_size], directories[name, large_size])
        ]
        cells = (f"{small:.1f} / {large:.1f}" for small, large in zip(*figures, strict=True))
        yield SCENARIOS[name].title, f"{small_size:,} / {large_size:,} {SCENARIOS[name].dimension}", *cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(SCENARIOS), default=list(SCENARIOS))
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="for the studies and their results")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        print_table(iter_rows((options.keep or Path(directory)).absolute(), options.only, options.interfaces))


if __name__ == "__main__":
    main()
