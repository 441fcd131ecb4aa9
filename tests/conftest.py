import gc
import os

import pytest

# The tests run side by side, where idle BLAS threads would only spin on each other's cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
LONGEST = ("test_contract.py", "test_workflow_browser.py")


def pytest_collection_modifyitems(items):
    """A file stays on one worker, so the longest must start first."""
    items.sort(key=lambda item: item.path.name not in LONGEST)
    gc.freeze()  # or every full collection scans the imported libraries and the test modules


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("EHRLAB_HOME", str(tmp_path_factory.mktemp("home")))
