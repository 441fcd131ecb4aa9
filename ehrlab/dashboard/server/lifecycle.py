"""Server start-up and shutdown, under both ``ehrlab`` and ``streamlit run app.py``."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import streamlit as st
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from ehrlab.core import atomic_io
from ehrlab.core.errors import InputError
from ehrlab.dashboard.server import authentication, launch_token, log_redaction, signed_downloads
from ehrlab.dashboard.server.middleware import AccessControlMiddleware
from ehrlab.dashboard.workspace import projects, recovery
from ehrlab.dashboard.workspace.job_scheduler import job_scheduler


def build_app_options() -> dict[str, Any]:
    """Return the keyword arguments of ``st.App``. Exit if the listen address requires sign-in and there is none."""
    try:
        authentication.check_listen_address(st.get_option("server.address"))
    except InputError as error:
        raise SystemExit(f"ehrlab: {error}") from None
    policy = authentication.get_sign_in_policy()
    return {
        "middleware": [
            Middleware(TrustedHostMiddleware, allowed_hosts=authentication.list_allowed_hosts()),
            Middleware(AccessControlMiddleware),
        ],
        "secrets": {"auth": policy.auth} if policy else None,
        "lifespan": _run_lifespan,
    }


@asynccontextmanager
async def _run_lifespan(_: object) -> AsyncIterator[None]:
    port = st.get_option("server.port")
    job_scheduler.prepare_worker()
    signed_downloads.install_download_signing()
    with suppress(OSError):  # the server must start on a full disk, so that a study can be deleted
        projects.delete_temporary_directories()
        atomic_io.make_private_directory(projects.get_workspaces_directory())
        # A copied or restored directory may have wider permissions.
        projects.get_workspaces_directory().chmod(0o700)
        recovery.record_server_address(authentication.get_server_url(port), requires_token=launch_token.is_required())
        if launch_token.is_required():
            launch_token.write_redirect_file(port)
    if launch_token.is_required() and not st.get_option("logger.hideWelcomeMessage"):  # ``ehrlab`` prints its own
        print(launch_token.format_announcement(port), flush=True)
    log_redaction.install_log_redaction()
    try:
        yield
    finally:
        job_scheduler.stop_all_jobs()
        with suppress(OSError):
            launch_token.get_redirect_path(port).unlink()
