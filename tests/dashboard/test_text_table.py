"""Tables that are rendered as HTML."""

from streamlit.testing.v1 import AppTest
from support.html_elements import list_tables

MARKUP = '</td><img src="x" onerror=alert(1)> &amp; <!-- *a*'


def render_table(text):
    import pandas as pd

    from ehrlab.dashboard.components.text_table import render_text_table

    render_text_table(pd.DataFrame({text: [text], "count": [1], "share": [0.5]}))


def test_table_cells_are_literal_text():
    page = AppTest.from_function(render_table, args=(MARKUP,), default_timeout=60).run()
    assert list_tables(page)[0].to_dict("records") == [{MARKUP: MARKUP, "count": "1", "share": "0.5"}]
