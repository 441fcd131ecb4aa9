"""Read the tables that a Streamlit ``AppTest`` holds as HTML."""

import html
import re

import pandas as pd


def list_tables(block):
    """Return each table in the page or container ``block`` as a data frame of text."""
    tables = []
    bodies = [element.proto.body for element in block.get("html")]
    for body in [body for body in bodies if body.startswith('<div class="text-table"')]:
        header, *rows = (
            list(map(html.unescape, re.findall("<t[hd][^>]*>([^<]*)", row)))
            for row in re.findall("<tr>(.*?)</tr>", body, re.DOTALL)
        )
        tables.append(pd.DataFrame(rows, columns=header))
    return tables
