"""Authentication, the access-control middleware, signed downloads and log redaction."""

import asyncio
import logging
import os
import sys
import threading
import time
import warnings

import psutil
import pytest
import streamlit
from playwright.sync_api import expect, sync_playwright
from starlette.responses import Response
from support.browser import (
    TEST_FLAGS,
    find_browser,
    find_free_port,
    run_server,
    upload_files,
    wait_for_script_run,
)
from support.mock_oidc_provider import serve_oidc_provider, write_sign_in_file

from ehrlab.cli import main
from ehrlab.core.errors import InputError
from ehrlab.dashboard.server import authentication, log_redaction, signed_downloads
from ehrlab.dashboard.server import lifecycle as serving
from ehrlab.dashboard.server.middleware import AccessControlMiddleware

ANN = {"sub": "1", "email": "ann@hospital.example", "email_verified": True}


@pytest.fixture(autouse=True)
def no_sign_in(monkeypatch):
    monkeypatch.setenv("EHRLAB_SIGN_IN", "")


def test_studies_follow_whoever_signs_in_and_no_worker_outlives_a_killed_server(tmp_path):
    claims, port, before = {}, find_free_port(), set(psutil.Process().children())
    (tmp_path / "ward.csv").write_text("patient_id,age,died\n1,50,0\n2,60,1\n")
    with serve_oidc_provider(claims) as issuer, sync_playwright() as playwright:
        sign_in_path = write_sign_in_file(
            tmp_path / "in.toml", issuer, redirect_uri=f"http://127.0.0.1:{port}/oauth2callback"
        )
        browser = playwright.chromium.launch(executable_path=find_browser(), args=TEST_FLAGS)

        def submit_sign_in(page, user_claims):
            claims.update(user_claims)
            expect(page.get_by_test_id("stSidebarNav")).to_have_count(0)
            page.get_by_role("button", name="Sign in").click()
            expect(page.get_by_role("button", name="Sign out")).to_be_visible()

        with run_server("--sign-in", sign_in_path, port=port) as address:
            first, second = browser.new_page(), browser.new_page()
            first.goto(f"{address}/studies")
            submit_sign_in(first, ANN)
            upload_files(first, "Patient table", tmp_path / "ward.csv")
            first.get_by_role("button", name="Sign out").click()
            submit_sign_in(first, {"sub": "2", "email": "bob@hospital.example"})
            wait_for_script_run(first)
            expect(first.get_by_role("button", name="Run the PBC demo")).to_be_visible()
            expect(first.get_by_text("Your studies")).to_have_count(0)

            second.goto(address)
            submit_sign_in(second, ANN | {"email": "ann.renamed@hospital.example"})
            expect(second.get_by_role("combobox", name="Your studies")).to_have_value("ward")

            (server_process,) = (
                child for child in set(psutil.Process().children()) - before if str(port) in child.cmdline()
            )
            workers = server_process.children()
            server_process.kill()
            assert workers
            assert wait_for_exit(workers, timeout_seconds=5)


def test_sign_in_expires_in_an_open_tab_and_for_downloads(tmp_path):
    claims, port = {"sub": "1", "email": ANN["email"]}, find_free_port()
    with serve_oidc_provider(claims) as issuer, sync_playwright() as playwright:
        callback, options = (
            f"http://127.0.0.1:{port}/oauth2callback",
            ["session_hours = 1", "trust_provider_email = true"],
        )
        path = write_sign_in_file(tmp_path / "in.toml", issuer, options=options, redirect_uri=callback)
        page = playwright.chromium.launch(executable_path=find_browser(), args=TEST_FLAGS).new_page()
        with run_server("--sign-in", path, port=port) as address:
            page.goto(address)
            sign_in_button = page.get_by_role("button", name="Sign in")
            expect(sign_in_button).to_be_visible()
            claims["iat"] = int(time.time()) - 3600 + 12
            sign_in_button.click()
            expect(page.get_by_role("button", name="Sign out")).to_be_visible()
            assert "another browser" in page.request.get(f"{address}/media/a.csv").text()

            expect(page.get_by_text("A sign-in lasts 1 hour.")).to_be_visible()  # without any interaction
            assert any(cookie["name"] == "_streamlit_user" for cookie in page.context.cookies())
            for route in ("media/a.csv", "_stcore/upload_file/a/b"):
                assert page.request.get(f"{address}/{route}").text() == "Sign in first."

            del claims["iat"]
            sign_in_button.click()
            expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def test_trusting_the_provider_does_not_override_an_explicit_denial():
    claims = {"is_logged_in": True, "iss": "a", "sub": "1", "iat": time.time(), "email": ANN["email"]}
    policy = authentication.SignInPolicy(("*@hospital.example",), {}, trust_provider_email=True)
    assert policy.is_authorized(claims)
    assert not policy.is_authorized(claims | {"email_verified": False})
    # The e-mail address is irrelevant where every account is allowed.
    assert authentication.SignInPolicy(("*",), {}).is_authorized(claims)


def wait_for_exit(processes, timeout_seconds):
    """Return whether all ``processes`` exit in time. An orphan may remain a zombie if no process reaps it."""
    return all(
        survivor.status() == psutil.STATUS_ZOMBIE for survivor in psutil.wait_procs(processes, timeout_seconds)[1]
    )


@pytest.mark.parametrize(
    "claims",
    [
        ANN | {"is_logged_in": False},
        ANN | {"email": "ann@hospital.example.org"},
        ANN | {"email": "ann@nothospital.example"},
        ANN | {"email_verified": False},
        ANN | {"email_verified": "false"},
        ANN | {"email_verified": None},
        {"sub": "1", "email": ANN["email"]},
        ANN | {"iat": time.time() - 12 * 3600},
        ANN | {"iat": None},
        {"sub": "1"},
        {"email": ANN["email"]},
    ],
)
def test_only_allowed_users_are_authenticated(claims):
    policy, base_claims = (
        authentication.SignInPolicy(("*@Hospital.example",), {}),
        {"is_logged_in": True, "iss": "https://a.example"},
    )
    base_claims["iat"] = time.time() - 11.9 * 3600
    assert policy.authenticate_user(base_claims | ANN) != policy.authenticate_user(
        base_claims | ANN | {"iss": "https://b.example"}
    )
    with pytest.raises(InputError):
        policy.authenticate_user(base_claims | claims)


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"allow": []}, "who may enter"),
        ({"options": ["session_hours = 0"]}, "session_hours must be"),
        ({"options": ["session_hours = nan"]}, "session_hours must be"),
        ({"options": ['trust_provider_email = "false"']}, "true or false"),
        ({"session_hours": 1}, "above the [auth] line"),
        ({"client_id": None}, '"client_id"'),
        ({"cookie_secret": "short"}, "32 random characters"),
        ({"redirect_uri": "http://ehrlab.example/oauth2callback"}, "https://"),
        ({"redirect_uri": "https://ehrlab.example/"}, "/oauth2callback"),
    ],
)
def test_an_unsafe_sign_in_file_is_refused(tmp_path, capsys, changes, expected_message):
    assert main(["--no-browser", "--sign-in", str(write_sign_in_file(tmp_path / "in.toml", **changes))]) == 2
    assert expected_message in capsys.readouterr().err


def test_neither_command_listens_beyond_loopback_without_sign_in(capsys, monkeypatch):
    assert main(["--no-browser", "--host", "0.0.0.0"]) == 2
    assert "needs sign-in" in capsys.readouterr().err
    monkeypatch.setattr(streamlit, "get_option", {"server.address": "0.0.0.0"}.get)
    with pytest.raises(SystemExit, match="needs sign-in"):
        serving.build_app_options()


def send_request(path="/", client="127.0.0.1", **headers):
    """Return the middleware's response status and headers, without a network."""
    messages, raw_headers = [], [(name.encode(), value.encode()) for name, value in headers.items()]

    async def send_message(message):
        messages.append(message)

    scope = {"type": "http", "method": "GET", "path": path, "client": (client, 1), "headers": raw_headers}
    thread = threading.Thread(
        target=asyncio.run, args=(AccessControlMiddleware(Response())(scope, None, send_message),)
    )
    thread.start()
    thread.join()
    return messages[0]["status"], {name.decode(): value.decode() for name, value in messages[0]["headers"]}


def test_other_computers_are_served_only_with_sign_in_and_upload_only_after_it(tmp_path, monkeypatch):
    assert (send_request()[0], send_request(client="192.0.2.1")[0]) == (200, 403)
    monkeypatch.setenv("EHRLAB_SIGN_IN", str(write_sign_in_file(tmp_path / "in.toml")))
    status, headers = send_request(client="192.0.2.1", accept="text/html")
    assert status == 200
    assert headers["set-cookie"].endswith("HttpOnly; SameSite=Lax; Secure")
    assert send_request("/_stcore/upload_file/a/b", cookie=headers["set-cookie"].partition(";")[0])[0] == 403


def test_a_guessable_secret_is_replaced():
    secret = authentication.generate_browser_secret()
    assert send_request(accept="text/html", cookie=f"ehrlab={secret}")[1]["set-cookie"].startswith(f"ehrlab={secret};")
    assert (
        len(send_request(accept="text/html", cookie="ehrlab=a")[1]["set-cookie"].partition(";")[0])
        == len("ehrlab=") + 64
    )


def test_large_downloads_that_differ_in_one_byte_have_their_own_addresses():
    report = bytes(2**21)
    assert signed_downloads._compute_media_id(report, "text/html") != signed_downloads._compute_media_id(
        report[:99_999] + b"1" + report[100_000:], "text/html"
    )


def test_the_log_keeps_tracebacks_and_omits_values(monkeypatch, caplog):
    value, log, factory = f"MRN{os.getpid()}", logging.getLogger("a library"), logging.getLogRecordFactory()
    for owner, hook in ((warnings, "showwarning"), (threading, "excepthook"), (sys, "unraisablehook")):
        monkeypatch.setattr(owner, hook, getattr(owner, hook))

    def parse_value():
        try:
            float(value)
        except ValueError as error:
            raise KeyError(value) from error

    log_redaction.install_log_redaction()
    try:
        thread = threading.Thread(target=parse_value)
        thread.start()
        thread.join()
        log.warning("Cannot convert %s", value)
        log.error(ValueError(value))
        warnings.showwarning(RuntimeWarning(value), RuntimeWarning, "cells.py", 7)
    finally:
        logging.setLogRecordFactory(factory)
    assert value not in caplog.text
    for expected_text in ("in parse_value", "ValueError", "KeyError", "Cannot convert", "RuntimeWarning at cells.py:7"):
        assert expected_text in caplog.text
