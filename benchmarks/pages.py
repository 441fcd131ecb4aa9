"""Time every page and control in a real browser, on a large cohort with results.

python benchmarks/pages.py DIRECTORY [--copies 100] [--only Explain ...]

A synthetic cohort of 4,000 patients is run with four methods. Its files and result are then replicated --copies times,
which by default gives 400,000 patients and 50 million records. They are cached in DIRECTORY.

Latency runs from the click until the script has finished and every chart is rendered. "first" is measured just after
the server starts, and "again" in a second browser context with other control values. The values in parentheses are the
CPU times of the server and of the browser's renderer, which are less sensitive to background load.

"first" is the time after a restart only if the caches on disk are filled, so run the script twice after the workspace
is built or the code changes.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from playwright.sync_api import sync_playwright

import ehrlab
from ehrlab.core import atomic_io
from ehrlab.dashboard.server.authentication import SECRET_COOKIE_NAME
from ehrlab.dashboard.workspace import uploads
from ehrlab.dashboard.workspace.projects import Workspace
from ehrlab.results.manifest import MANIFEST_FILE, Manifest
from ehrlab.results.result import TABLES
from ehrlab.simulate.kidney import kidney_cohort

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.browser import NO_BACKGROUND_NETWORK_FLAGS, find_browser, run_server

SECRET, PATIENT_COUNT = "b" * 64, 4000
# Sets window.timed to a promise of the seconds from the next click or key press to the first fully rendered frame.
TIMER_SCRIPT = """() => { window.timed = new Promise((resolve) => {
  let start, ran = false;
  for (const kind of ["pointerdown", "keydown"]) addEventListener(kind, () => (start = performance.now()), true);
  const isRunning = () => !document.querySelector("[data-test-script-state=notRunning]");
  new MutationObserver(() => (ran ||= isRunning())).observe(document.querySelector("[data-test-script-state]"), {
    attributes: true,
  });
  const isDrawn = (chart) => !chart.checkVisibility() || chart.querySelector(".main-svg");
  const poll = () => {
    const charts = [...document.querySelectorAll("[data-testid=stPlotlyChart]")];
    const isDone = !isRunning() && !document.querySelector("[data-testid=stSkeleton]") && charts.every(isDrawn);
    if (ran && isDone) resolve((performance.now() - start) / 1000);
    else if (!ran && performance.now() - start > 5000) resolve(NaN);
    else requestAnimationFrame(poll);
  };
  poll();
}); }"""


def repeat_patients(table, copies):
    """Repeat each row ``copies`` times, with new patient ids that preserve the sort order."""
    repeated = table.loc[table.index.repeat(copies)].reset_index(drop=True)
    if "patient_id" in table:
        id_codes, ids = pd.factorize(table["patient_id"])
        names = [f"{name}-{copy:03}" for name in ids for copy in range(copies)]
        repeated["patient_id"] = pd.Categorical.from_codes(
            (id_codes[:, None] * copies + np.arange(copies)).ravel(), names
        )
    return repeated


def build_workspace(directory, copies):
    cohort = kidney_cohort(PATIENT_COUNT, noise_codes=19_000, noise_records=87, seed=3)
    project = Workspace.from_secret(SECRET).create_project("Large")
    run_directory = project.directory / "runs/1"
    study = cohort.write(directory / "small")
    ehrlab.run(study, out=run_directory)
    small_result, rng = ehrlab.Result.load(run_directory), np.random.default_rng(0)

    (directory / "large").mkdir()
    for name, table in (("patients", cohort.patients), ("events", cohort.events)):
        compact = table.astype({column: "category" for column in ("domain", "code") if column in table})
        repeat_patients(compact, copies).to_parquet(directory / f"large/{name}.parquet")
    settings = study.model_dump(mode="json", exclude_unset=True)
    settings["data"] |= {"patients": "patients.parquet", "events": ["events.parquet"]}
    uploads.import_study(project, ehrlab.Study.from_settings(settings, directory=directory / "large"))

    tables = {f"tables/{name}": getattr(small_result, name) for name in TABLES}
    for name, table in (tables | {f"details/{name}": table for name, table in small_result.details.items()}).items():
        if name.endswith(("predictions", "follow_up", "groupings")) or "masked-" in name:
            table = repeat_patients(table, copies)
            for column in table.filter(regex="^(score|risk)"):
                table[column] *= rng.uniform(0.99, 1, len(table))
            table = table.assign(group=table.index) if "group" in table else table
            table = table.astype({"patient_id": object}) if "patient_id" in table else table
        elif "patient_id" in table:
            table = table.assign(patient_id=table["patient_id"] + "-000")
        table.to_parquet(run_directory / f"{name}.parquet")
    manifest = Manifest.load(run_directory)
    hashes = {name: atomic_io.compute_sha256(run_directory / name) for name in manifest.hashes}
    (run_directory / MANIFEST_FILE).write_bytes(manifest.model_copy(update={"hashes": hashes}).serialize())
    atomic_io.write_json(
        project.directory / "latest.json", {"name": run_directory.name, "fingerprint": project.fingerprint}
    )


def define_page_steps(page, pass_index):
    """Return each page's steps as (label, prepare) pairs. ``prepare()`` returns the click or key press to be timed."""

    def select_tab(name):
        return name, lambda: page.get_by_role("tab", name=name, exact=True).click

    def click_text(text):
        return text, lambda: page.get_by_text(text).first.click

    def select_option(label, option_indices):
        def prepare_action():
            (box := page.get_by_role("combobox", name=label).first).scroll_into_view_if_needed()
            page.wait_for_timeout(300)  # a scroll closes the list
            box.click()
            return page.get_by_role("option").nth(option_indices[pass_index]).click

        return label, prepare_action

    def enter_text(label, texts):
        def prepare_action():
            (box := page.locator(f'input[aria-label^="{label}"]')).fill(texts[pass_index])
            return lambda: box.press("Enter")

        return label, prepare_action

    move_slider = (
        "Threshold",
        lambda: lambda: page.get_by_role("slider").first.press(("PageUp", "ArrowRight")[pass_index]),
    )
    study_tabs = (
        *("Variables", "Who is in", "Sampling and matching", "Existing scores", "Validation", "Subpopulations"),
        *("Table 1", "Missing values", "Timelines"),
    )
    return {
        "Performance": [
            select_option("Compared with", (0, 1)),
            select_option("Method", (0, 2)),
            *map(click_text, ("Sooner or later", "Methods compared when each")),
        ],
        "Thresholds": [
            move_slider,
            select_option("Set the threshold from", (3, 6)),
            select_option("Method", (1, 0)),
            click_text("Three levels"),
            *map(select_tab, ("Equal workload", "By subgroup", "With data hidden", "Net benefit", "Other thresholds")),
        ],
        "Subgroups": [
            move_slider,
            select_option("Divide by", (1, 2)),
            select_option("Method", (2, 3)),
            select_option("Compared with", (1, 1)),
            click_text("Define the groups"),
        ],
        "Masking": [
            click_text("Intervals"),
            select_tab("Decisions"),
            move_slider,
            select_tab("What each domain is worth"),
        ],
        "Explain": [
            select_option("Method", (3, 2)),
            select_tab("One feature"),
            select_option("Feature", (1, 2)),
            select_tab("One patient"),
            select_option("Patient, highest", (1, 2)),
            select_tab("Top features"),
        ],
        "Data": [],
        "Study": [
            *map(select_tab, (*study_tabs, "Enough events?", "Codes")),
            enter_text("Search the codes", ("drug", "lab")),
        ],
        "Methods": [],
        "Patients": [
            enter_text("From rank", ("26", "51")),
            enter_text("Find a patient", ("K7-000", "K8-000")),
            select_option("Method", (1, 3)),
            *map(click_text, ("Change this patient's values", "Type in one", "New patients", "The study's patients")),
        ],
        "Approaches": [
            *map(select_tab, ("Would more patients help?", "The measurements")),
            click_text("Other patients"),
        ],
        "Present": [select_tab("For the journal")],
        "Simulations": [],
    }


def time_pages(browser, address, pass_index, only):
    (process,) = (child for child in psutil.Process().children() if "--no-browser" in child.cmdline())
    page, latencies = browser.new_context(viewport={"width": 1366, "height": 768}).new_page(), {}
    page.set_default_timeout(60_000)
    page.context.add_cookies([{"name": SECRET_COOKIE_NAME, "value": SECRET, "url": address}])
    page.goto(f"{address}/simulations")
    page.get_by_role("button", name="Run the simulation").wait_for()
    page.wait_for_timeout(4000)  # allow the chart library to load, as it would while a user reads

    descendants = psutil.Process().children(recursive=True)
    renderers = [child for child in descendants if "--type=renderer" in " ".join(child.cmdline())]

    def read_cpu_seconds():
        return np.array([sum(sum(member.cpu_times()[:2]) for member in group) for group in ([process], renderers)])

    def time_action(action):
        page.wait_for_timeout(300)
        page.evaluate(TIMER_SCRIPT)
        before = read_cpu_seconds()
        action()
        seconds = page.evaluate("window.timed")
        cpu = read_cpu_seconds() - before
        assert not page.get_by_text("unexpected error").count()
        return seconds, *cpu

    for name, controls in define_page_steps(page, pass_index).items():
        link = page.get_by_test_id("stSidebarNav").get_by_text(name)
        if (not only or name in only) and link.count():
            latencies[name] = time_action(link.click)
            latencies |= {f"  {name}: {label}": time_action(prepare_action()) for label, prepare_action in controls}
            print(f"Timed {name}: {latencies[name][0]:.2f} s to open", file=sys.stderr)
    page.context.close()
    return pd.DataFrame.from_dict(latencies, orient="index", columns=["latency", "server", "browser"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--copies", type=int, default=100)
    parser.add_argument("--only", nargs="+", metavar="PAGE")
    options = parser.parse_args()
    directory = options.directory.resolve() / str(options.copies * PATIENT_COUNT)
    os.environ["EHRLAB_HOME"] = str(directory / "home")
    if not list(directory.glob("home/*/*/*/latest.json")):
        build_workspace(directory, options.copies)

    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "ehrlab", "--help"], stdout=subprocess.DEVNULL, check=True)
    print(f"ehrlab --help: {time.perf_counter() - started:.2f} s")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_browser(), args=NO_BACKGROUND_NETWORK_FLAGS)
        page, started = browser.new_page(), time.perf_counter()
        with run_server(stdout=subprocess.DEVNULL) as address:
            startup_seconds = time.perf_counter() - started
            page.goto(address, wait_until="commit")
            page.wait_for_function("document.body?.innerText.includes('Run the PBC demo')")
            print(
                f"First page: {time.perf_counter() - started:.2f} s, of which {startup_seconds:.2f} s until it listens"
            )
            page.close()
            first, again = (time_pages(browser, address, pass_index, options.only) for pass_index in range(2))
    print(f"{options.copies * PATIENT_COUNT:,} patients, in seconds")
    passes = {"first": first, "again": again}
    format_times = "{0[latency]:5.2f} ({0[server]:5.2f}, {0[browser]:4.2f})".format
    print(pd.DataFrame({name: times.apply(format_times, axis=1) for name, times in passes.items()}).to_string())
    for name, times in passes.items():
        for column in ("latency", "server"):
            counts = ", ".join(f"{(times[column] <= limit).sum()} within {limit} s" for limit in (0.5, 1, 2))
            print(f"{name}, {column}: median {times[column].median():.2f} s; of {len(times)}, {counts}")


if __name__ == "__main__":
    main()
