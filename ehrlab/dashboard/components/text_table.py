"""A table as one HTML element, which a browser renders faster than Streamlit's table."""

import html

import pandas as pd
import streamlit as st


def render_text_table(rows: pd.DataFrame) -> None:
    """Render the cells of ``rows`` as literal text. ``st.table`` would parse each of them as Markdown."""
    header = "".join(f'<th scope="col">{html.escape(str(name))}</th>' for name in rows.columns)
    body = "".join(
        f"<tr>{''.join(f'<td>{html.escape(str(cell))}</td>' for cell in row)}</tr>" for row in rows.to_numpy(object)
    )
    st.html(f'<div class="text-table"><table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table></div>')
