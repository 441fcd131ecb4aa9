"""Load the later pages' libraries in the background while the landing page is displayed."""

import gc
import threading
from functools import cache
from importlib import import_module

import streamlit as st

from ehrlab.dashboard.server.streamlit_compat import list_plotly_script_urls

_MODULES = (
    "ehrlab.dashboard.workspace.uploads",
    "ehrlab.dashboard.components.caching",
    "ehrlab.dashboard.components.leakage_findings",
    "ehrlab.dashboard.views.performance",
    "pyarrow.dataset",
    "pyarrow.parquet",
)


def _import_modules() -> None:
    for name in _MODULES:
        import_module(name)
    gc.freeze()  # a full collection would otherwise scan the libraries' objects, and pause a page for 0.1 s


@cache
def start_preloading() -> threading.Thread:
    thread = threading.Thread(target=_import_modules, daemon=True)
    thread.start()
    return thread


def wait_for_preloading() -> None:
    """Wait for the preloading thread. Concurrent imports of one library can each see a partially initialized module."""
    start_preloading().join()


def preload_plotly_script() -> None:
    """Make the browser load the Plotly bundle now. It takes a second or more, and would otherwise delay the first
    chart.
    """
    for url in list_plotly_script_urls():
        st.html(f'<script>setTimeout(() => import("{url}"), 500)</script>', unsafe_allow_javascript=True)
