"""The Explain page renders every tab that the registered methods declare."""

from importlib import import_module

import pytest
from streamlit.testing.v1 import AppTest
from support.cohorts import SURVIVAL, make_synthetic_cohort, write_study
from support.html_elements import list_tables

from ehrlab.core.paths import APP_DIRECTORY
from ehrlab.dashboard.workspace import uploads, worker
from ehrlab.dashboard.workspace.projects import Workspace
from ehrlab.methods.registry import METHODS

# The default model of cox has no marker trajectories.
SETTINGS = {"cox": {"model": "fda"}}


@pytest.mark.parametrize("name", [name for name, config_class in METHODS.items() if config_class.views_module])
def test_every_declared_tab_renders(tmp_path, monkeypatch, name):
    monkeypatch.setattr("streamlit.page_link", lambda *_, **__: None)  # a page on its own has no navigation
    sections = {"validation": {"folds": 2}, "masking": {"rates": []}}
    study = write_study(
        tmp_path, *make_synthetic_cohort(), SURVIVAL, sections, methods=[{"name": name} | SETTINGS.get(name, {})]
    )
    project = Workspace.from_secret("secret").create_project("Views")
    uploads.import_study(project, study)
    request = {"folder": project.directory, "settings": project.settings, "fingerprint": project.fingerprint}
    assert worker.execute_job(request).state == "done"
    for title in ["One patient", *(tab.title for tab in import_module(METHODS[name].views_module).VIEWS.tabs)]:
        page = AppTest.from_file(APP_DIRECTORY / "pages/explain.py", default_timeout=120)
        page.session_state["secret"], page.session_state["explain view"] = "secret", title
        assert not page.run().exception, title
        tab = next(tab for tab in page.tabs if tab.label == title)
        assert tab.get("plotly_chart") or tab.dataframe or list_tables(tab), title
