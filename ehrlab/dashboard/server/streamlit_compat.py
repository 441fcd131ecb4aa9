"""Every use of Streamlit's private names. Importing this module checks that each exists."""

import json
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import streamlit as st

from ehrlab.core.private_api import import_private_name

IDENTITY_COOKIE_NAME: str = import_private_name(
    "streamlit.web.server.starlette.starlette_server_config:USER_COOKIE_NAME"
)
_read_signed_cookie = import_private_name(
    "streamlit.web.server.starlette.starlette_websocket:_get_signed_cookie_with_chunks",
    parameters=("cookies", "cookie_name"),
)
_ForwardMsg = import_private_name("streamlit.proto.ForwardMsg_pb2:ForwardMsg")
import_private_name("streamlit.proto.ForwardMsg_pb2:ForwardMsg.AUTH_REDIRECT_FIELD_NUMBER")
_media_storage = import_private_name("streamlit.runtime:memory_media_file_storage")
# Assigning to a name that Streamlit no longer has would succeed, and leave downloads unprotected.
import_private_name(
    "streamlit.runtime.memory_media_file_storage:_calculate_file_id", parameters=("data", "mimetype", "filename")
)


def run_streamlit(arguments: Sequence[str]) -> int:
    """Run the ``streamlit`` command with ``arguments`` in this process, and return its exit status."""
    return import_private_name("streamlit.web.cli:main")(arguments, standalone_mode=False) or 0


def read_claims(cookies: dict[str, str]) -> dict[str, Any]:
    """Return the claims in the identity cookie. They are empty if it is absent or its signature is invalid."""
    payload = _read_signed_cookie(cookies, IDENTITY_COOKIE_NAME)
    return json.loads(payload) if payload else {}


def serialize_redirect(url: str) -> bytes:
    """Return the WebSocket message that makes Streamlit's front end navigate to ``url``."""
    message = _ForwardMsg()
    message.auth_redirect.url = url
    return message.SerializeToString()


def set_media_id_function(compute_id: Callable[[bytes, str, str | None], str]) -> None:
    """Make Streamlit name each download ``compute_id(data, mimetype, filename)``."""
    _media_storage._calculate_file_id = compute_id


@cache
def list_plotly_script_urls() -> list[str]:
    """Return the relative URLs of the front end's Plotly bundles. Pages work without them, so none is required."""
    return [f"./static/js/{path.name}" for path in Path(st.__file__).parent.glob("static/static/js/PlotlyChart.*.js")]
