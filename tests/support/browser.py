"""Helpers for tests that run a dashboard server and drive it with Chromium."""

import itertools
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

BROWSER_EXECUTABLES = (
    "chromium-headless-shell",
    "chromium",
    "chromium-browser",
    "google-chrome",
    "google-chrome-stable",
    "chrome",
)
NO_BACKGROUND_NETWORK_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
# Software GPU emulation and V8's optimizing compilers cost more CPU time than they save in a short test.
TEST_FLAGS = [
    *NO_BACKGROUND_NETWORK_FLAGS,
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--js-flags=--no-turbofan --no-maglev",
]
RUN_TIMEOUT_MS = 180_000  # includes numba compilation on a first run
expect.set_options(timeout=30_000)


def find_browser():
    executable = next(filter(None, map(shutil.which, BROWSER_EXECUTABLES)), None)
    if executable is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Browser tests need Chromium or Chrome on PATH.")
    return executable


def find_free_port():
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return probe_socket.getsockname()[1]


@contextmanager
def run_server(*options, command=(sys.executable, "-m", "ehrlab"), port=None, **popen_options):
    """Start the dashboard on a loopback port, a free one by default, and yield its base URL."""
    port = port or find_free_port()
    process = subprocess.Popen([*command, "--port", str(port), "--no-browser", *options], **popen_options)
    try:
        for _ in range(1200):
            assert process.poll() is None, f"The server exited with status {process.returncode} before it listened."
            with socket.socket() as probe_socket:
                if probe_socket.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        process.wait(30)


@contextmanager
def open_browser_page(base_url):
    """Yield a browser page at ``base_url``. On exit, assert that every request stayed on that origin."""
    executable = find_browser()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=TEST_FLAGS)
        page, requested_urls = browser.new_context(viewport={"width": 1366, "height": 768}).new_page(), []
        page.context.on("request", lambda request: requested_urls.append(request.url))
        page.on("websocket", lambda connection: requested_urls.append(connection.url))
        # A request that the Content Security Policy blocks appears only in the console.
        page.on(
            "console",
            lambda message: (
                "Content Security Policy" in message.text and requested_urls.append(f"blocked://{message.text}")
            ),
        )
        page.goto(base_url)
        try:
            yield page
        except Exception:
            print(page.locator("body").inner_text())
            raise
        wait_for_script_run(page)
        allowed_prefixes = ("data:", "blob:", f"{base_url}/", f"ws://{urlsplit(base_url).netloc}/")
        assert requested_urls
        assert [url for url in requested_urls if not url.startswith(allowed_prefixes)] == []
        browser.close()


def wait_for_script_run(page):
    """Wait until Streamlit's script run ends, and assert that it showed no unexpected error."""
    page.wait_for_timeout(300)
    page.locator("[data-test-script-state=notRunning]").wait_for(timeout=RUN_TIMEOUT_MS)
    expect(page.get_by_text("unexpected error")).to_have_count(0)


def navigate_to(page, name):
    wait_for_script_run(page)
    page.get_by_test_id("stSidebarNav").get_by_text(name).click()
    expect(page.get_by_role("heading", name=name, level=1)).to_be_visible()
    wait_for_script_run(page)


def upload_files(page, label, *paths):
    file_input = page.get_by_test_id("stFileUploader").filter(has_text=label).locator("input[type=file]")
    response_counter = itertools.count(1)
    with page.expect_response(
        lambda response: "/upload_file/" in response.url and next(response_counter) == len(paths)
    ):
        file_input.set_input_files(paths)
    page.wait_for_timeout(500)  # The script reruns only after the browser has reported the files.
    wait_for_script_run(page)


def select_option(page, label, option):
    combobox = page.get_by_role("combobox", name=label).first
    combobox.click()
    combobox.fill(option)
    page.get_by_role("option", name=option).filter(has_not_text="Add:").first.click()
    page.keyboard.press("Escape")
    wait_for_script_run(page)


def fill_input(page, label, text):
    text_input = page.locator(f'input[aria-label="{label}"]')
    text_input.fill(text)
    text_input.press("Enter")
    wait_for_script_run(page)


def save_download(page, label, path, within=None):
    """Click the first button named ``label``, inside ``within`` if given, and save its download to ``path``."""
    with page.expect_download() as download:
        (within or page).get_by_role("button", name=label).first.click()
    download.value.save_as(path)
    return path
