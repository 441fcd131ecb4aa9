"""Measure the dashboard's latency for ten concurrent users while another user runs a large study.

python benchmarks/concurrent_users.py DIRECTORY [--people 10] [--keep HOME]

DIRECTORY contains the large study's study.toml. Each simulated user has their own cohort and results, and requests a
page every two to six seconds. Latency runs from the request to the script_finished message. Simulated users are
websocket clients that render nothing, since real browsers would run on other computers. A real browser starts and
cancels the large study, and runs the PBC demo. --keep retains the users' studies for reuse.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from playwright.sync_api import sync_playwright
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from websockets.sync.client import connect

from ehrlab import Study
from ehrlab.dashboard.server.authentication import SECRET_COOKIE_NAME, generate_browser_secret
from ehrlab.dashboard.workspace import jobs, uploads, worker
from ehrlab.dashboard.workspace.projects import Workspace
from ehrlab.simulate.kidney import kidney_cohort

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.browser import NO_BACKGROUND_NETWORK_FLAGS, RUN_TIMEOUT_MS, find_browser, run_server

# The empty path is the Data page.
PAGES = ("performance", "thresholds", "subgroups", "masking", "explain", "", "study", "methods", "studies")


def create_user(user_index):
    """Ensure that the user with ``user_index`` has a finished study, and return their workspace secret."""
    secret = f"{user_index:064x}"
    if not Workspace.from_secret(secret).current_project:
        with (
            tempfile.TemporaryDirectory() as temporary_directory,
            Workspace.from_secret(secret).create_draft("Kidney") as draft,
        ):
            uploads.import_study(draft, kidney_cohort(500, seed=user_index).write(Path(temporary_directory)))
            assert worker.execute_job(jobs.build_job_request(draft)).state == "done"
            Workspace.from_secret(secret).add_project(draft)
    return secret


def time_page_request(connection, name):
    request, started = BackMsg(), time.perf_counter()
    request.rerun_script.page_name = name
    connection.send(request.SerializeToString())
    while (message := ForwardMsg.FromString(received := connection.recv())).WhichOneof("type") != "script_finished":
        assert b"unexpected error" not in received, name
        assert not message.HasField("page_not_found"), name
    return time.perf_counter() - started


def visit_pages(address, secret, stop_event=None):
    """Return page latencies: of every page once, or of random pages with pauses until ``stop_event`` is set."""
    rng, latencies = random.Random(secret), []
    options = {"additional_headers": {"Cookie": f"{SECRET_COOKIE_NAME}={secret}"}, "max_size": None, "proxy": None}
    with connect(f"{address.replace('http', 'ws')}/_stcore/stream", **options) as connection:
        if stop_event is None:
            return [time_page_request(connection, name) for name in PAGES]
        while not stop_event.wait(rng.uniform(2, 6)):
            latencies.append(time_page_request(connection, rng.choice(PAGES)))
    return latencies


def run_under_load(address, secrets, action):
    """Call ``action`` while each of ``secrets`` browses. Return its result and all page latencies."""
    stop_event = threading.Event()
    with ThreadPoolExecutor(len(secrets)) as pool:
        futures = [pool.submit(visit_pages, address, secret, stop_event) for secret in secrets]
        try:
            seconds = action()
        finally:
            stop_event.set()
    return seconds, [latency for future in futures for latency in future.result()]


def format_latencies(latencies):
    median, percentile_95, maximum = np.percentile(latencies, [50, 95, 100])
    return (
        f"median {median:.2f} s, 95th percentile {percentile_95:.2f} s, worst {maximum:.2f} s ({len(latencies)} pages)"
    )


def wait_until_idle(process):
    """Wait until the server and its idle worker have finished importing their libraries."""
    while sum(member.cpu_percent(0.5) for member in (process, *process.children())) > 10:
        pass


def measure_latencies(address, browser, secrets, study):
    (process,) = (child for child in psutil.Process().children() if "--no-browser" in child.cmdline())

    def open_page(secret, path, button):
        page = browser.new_context(viewport={"width": 1366, "height": 768}).new_page()
        page.context.add_cookies([{"name": SECRET_COOKIE_NAME, "value": secret, "url": address}])
        page.goto(address + path)
        page.get_by_role("button", name=button).wait_for(timeout=RUN_TIMEOUT_MS)
        return page

    def wait_for_results(page, started):
        page.wait_for_function("document.querySelector('.st-key-roc .scatterlayer')", timeout=10 * RUN_TIMEOUT_MS)
        seconds = time.perf_counter() - started
        page.context.close()
        return seconds

    def time_demo(page):
        started = time.perf_counter()
        page.get_by_role("button", name="Run the PBC demo").click()
        return wait_for_results(page, started)

    def open_large_study():
        secret = generate_browser_secret()
        uploads.import_study(Workspace.from_secret(secret).create_project("Large"), study)
        return open_page(secret, "/methods", "Run the study")

    def start_study(page):
        started = time.perf_counter()
        page.get_by_role("button", name="Run the study").click()
        return started

    page = open_page(generate_browser_secret(), "/", "Run the PBC demo")
    wait_until_idle(process)
    print(f"PBC demo, click to results, alone: {time_demo(page):.1f} s")
    for secret in secrets:
        visit_pages(address, secret)
    single_user_latencies = visit_pages(address, secrets[0]) + visit_pages(address, secrets[0])
    print(f"A page, one person alone: {format_latencies(single_user_latencies)}")

    page = open_large_study()
    cpu_before = sum(process.cpu_times()[:2])
    seconds, latencies = run_under_load(address, secrets, lambda: wait_for_results(page, start_study(page)))
    cpu_per_page = (sum(process.cpu_times()[:2]) - cpu_before) / len(latencies)
    print(f"A page, {len(secrets)} people during the large run: {format_latencies(latencies)}")
    print(
        f"  which is {np.median(latencies) / np.median(single_user_latencies):.1f} times the median alone; the run "
        f"took {seconds:.0f} s"
    )
    print(f"  the server used {cpu_per_page:.2f} s of CPU a page, and holds {process.memory_info().rss / 2**30:.1f} GB")

    page, demo_page = open_large_study(), open_page(generate_browser_secret(), "/", "Run the PBC demo")
    wait_until_idle(process)
    start_study(page)
    page.get_by_text("Fitting models").wait_for(timeout=RUN_TIMEOUT_MS)
    (worker_process,) = process.children()
    started = time.perf_counter()
    page.get_by_role("button", name="Cancel").click()
    while worker_process.is_running():
        time.sleep(0.01)
    print(f"Cancel, until the run's process is gone: {time.perf_counter() - started:.2f} s")

    page.context.close()
    start_study(open_large_study())
    print(f"PBC demo, click to results, during the large run: {time_demo(demo_page):.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--people", type=int, default=10)
    parser.add_argument("--keep", type=Path, metavar="HOME")
    options = parser.parse_args()
    study = Study.load(options.directory / "study.toml")
    with tempfile.TemporaryDirectory() as temporary_directory, sync_playwright() as playwright:
        os.environ["EHRLAB_HOME"] = str((options.keep or Path(temporary_directory)).resolve())
        secrets = [create_user(user_index) for user_index in range(options.people)]
        with run_server(stdout=subprocess.DEVNULL) as address:
            measure_latencies(
                address,
                playwright.chromium.launch(executable_path=find_browser(), args=NO_BACKGROUND_NETWORK_FLAGS),
                secrets,
                study,
            )


if __name__ == "__main__":
    main()
