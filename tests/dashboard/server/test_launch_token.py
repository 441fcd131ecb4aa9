"""With a data directory and no sign-in, every route requires the secret from the launch address."""

import asyncio
import re
import socket
import stat
import sys
import webbrowser
from urllib.parse import urlsplit

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from starlette.responses import Response
from support.browser import TEST_FLAGS, find_browser, run_server, upload_files
from support.mock_oidc_provider import write_sign_in_file

from ehrlab.dashboard.server import launch_token, launcher
from ehrlab.dashboard.server.middleware import AccessControlMiddleware


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    (tmp_path / "ward.csv").write_text("patient_id,age,died\n1,50,0\n2,60,1\n")
    monkeypatch.setenv("EHRLAB_SIGN_IN", "")
    monkeypatch.setenv("EHRLAB_DATA_FOLDER", str(tmp_path))
    return tmp_path


def read_token(path):
    return re.search("token=([0-9a-f]{64})", path.read_text())[1]


def send_request(path="/", query="", cookie="", protocol="http"):
    """Return the middleware's first ASGI message, without a network."""
    messages, headers = [], [(b"host", b"127.0.0.1:8501"), (b"cookie", cookie.encode())]

    async def send_message(message):
        messages.append(message)

    scope = {"type": protocol, "path": path, "query_string": query.encode(), "headers": headers}
    with asyncio.Runner() as runner:
        runner.run(
            AccessControlMiddleware(Response())(
                scope | {"method": "GET", "client": ("127.0.0.1", 1)}, None, send_message
            )
        )
    return messages[0]


def test_every_route_requires_the_cookie_that_the_token_is_exchanged_for():
    token = read_token(launch_token.write_redirect_file(8501))
    for path in ("/", "/data", "/_stcore/health", "/_stcore/upload_file/a/b", "/media/a.csv", "/static/js/a.js"):
        for query in ("", "token=", f"token={token[:-1]}", "token=%C3%A9"):
            assert send_request(path, query, "ehrlab-access-8501=é")["status"] == 403
    assert send_request("/_stcore/stream", protocol="websocket")["type"] == "websocket.close"

    response = send_request("/studies", f"recover=a&token={token}")
    headers = {name.decode(): value.decode() for name, value in response["headers"]}
    assert response["status"] == 303
    assert headers["location"] == "http://127.0.0.1:8501/studies?recover=a"
    assert "HttpOnly" in headers["set-cookie"]
    assert token not in headers["set-cookie"]
    for protocol in ("http", "websocket"):
        assert send_request(cookie=headers["set-cookie"].partition(";")[0], protocol=protocol)["status"] == 200


def test_no_token_is_required_with_sign_in_or_without_a_data_directory(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("EHRLAB_SIGN_IN", str(write_sign_in_file(tmp_path / "in.toml")))
        assert send_request()["status"] == 200
    monkeypatch.delenv("EHRLAB_DATA_FOLDER")
    assert send_request()["status"] == 200


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_token_reaches_a_terminal_but_no_log_or_browser_argument(is_terminal, monkeypatch, capsys):
    opened_urls = []
    monkeypatch.setattr(webbrowser, "open", opened_urls.append)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        launcher._announce_server("127.0.0.1", port := listener.getsockname()[1], True)
    path = launch_token.get_redirect_path(port)
    assert opened_urls == [path.as_uri()]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert (read_token(path) in capsys.readouterr().out) == is_terminal


def test_a_browser_is_admitted_through_the_redirect_file(data_directory, tmp_path_factory):
    log_path = tmp_path_factory.mktemp("log") / "server.log"
    with log_path.open("w") as log, run_server(stdout=log, stderr=log) as address, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=find_browser(), args=TEST_FLAGS).new_page()
        assert page.goto(address).status == 403
        expect(page.get_by_role("heading", name="Open ehrlab from its launch address")).to_be_visible()
        path = launch_token.get_redirect_path(urlsplit(address).port)
        token = read_token(path)
        page.goto(path.as_uri(), wait_until="commit")
        expect(page.get_by_text("Or open from the data folder")).to_be_visible()
        assert token not in page.url
        upload_files(page, "Patient table", data_directory / "ward.csv")
        expect(page.get_by_role("combobox", name="Your studies")).to_have_value("ward")
        children = psutil.Process().children(recursive=True)
        assert not any(token in str(child.as_dict(["cmdline"])) for child in children)
    assert str(path) in log_path.read_text()
    assert token not in log_path.read_text()
    assert not path.exists()
