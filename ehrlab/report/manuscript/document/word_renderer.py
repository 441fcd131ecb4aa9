"""Render a ``Manuscript`` as a Word document. All formatting is in named styles, so that authors can restyle it."""

import datetime
import io
from collections import Counter
from collections.abc import Iterable
from itertools import groupby, pairwise

import docx
from docx.enum.section import WD_ORIENT, WD_SECTION
from docx.oxml import OxmlElement, parse_xml
from docx.oxml.ns import qn
from docx.shared import Length, Mm
from docx.text.paragraph import Paragraph

from ehrlab.core.paths import ASSETS_DIRECTORY
from ehrlab.report.disclosure.published_table import PublishedTable
from ehrlab.report.manuscript.document.model import Block, Exhibit, Figure, Heading, Manuscript, Text
from ehrlab.report.manuscript.document.references import REFERENCES
from ehrlab.report.manuscript.document.word_tables import add_table
from ehrlab.report.manuscript.sections import Citation, Gap, Span
from ehrlab.report.phrases import replace_control_characters

_PAGE_WIDTH, _PAGE_HEIGHT, _MARGIN = Mm(210), Mm(297), Mm(20)  # A4
_UNUSED_TEMPLATE_PARTS = ("/thumbnail", "/stylesWithEffects", "/customXml")  # suffixes of relationship types
_COMPATIBILITY_MODE = "15"  # Word 2013 and later


def render_word_document(manuscript: Manuscript) -> bytes:
    """Return the contents of a .docx file."""
    return _WordWriter(manuscript).render_document()


class _WordWriter:
    def __init__(self, manuscript: Manuscript) -> None:
        self._manuscript, self._document = manuscript, _create_document()
        self._citation_numbers: dict[Citation, int] = {}
        for block in (*manuscript.blocks, *manuscript.supplements):
            for span in block.spans if isinstance(block, Text) else ():
                if isinstance(span, Citation):
                    self._citation_numbers.setdefault(span, len(self._citation_numbers) + 1)
        self._labels: dict[int, tuple[str, int]] = {}  # by id(exhibit): the prefix of its label, and its number
        counts = Counter[str]()
        for blocks, series in ((manuscript.blocks, ""), (manuscript.supplements, "S")):
            for block in blocks:
                if isinstance(block, Figure | PublishedTable):
                    prefix = f"{'Figure' if isinstance(block, Figure) else 'Table'}\xa0{series}"
                    counts[prefix] += 1
                    self._labels[id(block)] = prefix, counts[prefix]

    def render_document(self) -> bytes:
        document, manuscript = self._document, self._manuscript
        section = document.sections[0]
        _add_run(section.header.paragraphs[0], manuscript.header)
        _add_field(section.footer.paragraphs[0], "PAGE", "1")
        self._write_text(Text(manuscript.title, "Title"))
        self._write_blocks([*manuscript.blocks, Heading("References", 1)])
        for citation, number in self._citation_numbers.items():
            document.add_paragraph(f"{number}.\t{REFERENCES[citation]}", "Bibliography")
        section = document.add_section(WD_SECTION.NEW_PAGE)
        # The section break has an empty paragraph of its own, which could be alone on a page.
        last_paragraph, break_paragraph = (paragraph._p for paragraph in document.paragraphs[-2:])
        last_paragraph.set_sectPr(break_paragraph.xpath("w:pPr/w:sectPr")[0])
        document.element.body.remove(break_paragraph)
        section.orientation, section.page_width, section.page_height = WD_ORIENT.LANDSCAPE, _PAGE_HEIGHT, _PAGE_WIDTH
        self._write_blocks(manuscript.supplements)
        document.save(output := io.BytesIO())
        return output.getvalue()

    def _write_blocks(self, blocks: Iterable[Block]) -> None:
        for block, next_block in pairwise([*blocks, None]):
            match block:
                case Heading():
                    paragraph = self._document.add_heading(replace_control_characters(block.text), block.level)
                    paragraph.paragraph_format.page_break_before = block.starts_page or None
                case Text():
                    self._write_text(block)
                case Figure():
                    picture = self._document.add_paragraph(style="Figure").add_run().add_picture(io.BytesIO(block.png))
                    picture._inline.docPr.set("descr", replace_control_characters(block.title))
                    _add_run(self._write_caption(block, "Caption"), f" {block.legend}")
                case PublishedTable():
                    self._write_caption(block, "Table Caption")
                    page_width = self._document.sections[-1].page_width or _PAGE_WIDTH
                    add_table(self._document, block, Length(page_width - 2 * _MARGIN))
                    # After a table that fills its page, an empty paragraph would be alone on the next.
                    if block.notes or not (next_block is None or isinstance(next_block, Heading)):
                        _add_run(self._document.add_paragraph(style="Table Note"), " ".join(block.notes))
                    elif next_block is None:  # a document must end with a paragraph
                        self._document.add_paragraph(style="Document End")

    def _write_text(self, text: Text) -> None:
        paragraph = self._document.add_paragraph(style=text.style)
        if text.lead_in:
            _add_run(paragraph, f"{text.lead_in} ", "Strong")
        spans = text.spans
        if text.exhibits:
            _add_run(paragraph, f"{str(spans[0]).removesuffix('.')} (")
            for index, exhibit in enumerate(text.exhibits):
                prefix, number = self._labels[id(exhibit)]
                # Only the number is in the field: LibreOffice can lose part of a field that wraps.
                _add_run(paragraph, ", " * bool(index) + prefix)
                _add_field(paragraph, f"REF {self._get_bookmark(exhibit)[0]} \\h \\* CHARFORMAT", str(number))
            spans = (").", *spans[1:])
        self._write_spans(paragraph, spans)

    def _write_spans(self, paragraph: Paragraph, spans: Iterable[Span]) -> None:
        separator = ""
        for is_citation, group in groupby(spans, lambda span: isinstance(span, Citation)):
            if is_citation:
                numbers = sorted({self._citation_numbers[Citation(str(span))] for span in group})
                _add_run(paragraph, ",".join(map(str, numbers)), "Citation")
                continue
            for span in group:
                if isinstance(span, Gap):
                    _add_run(paragraph, separator)
                    _add_run(paragraph, f"[Authors: {span.prompt}]", "Author Gap")
                else:
                    _add_run(paragraph, separator + span)
                separator = " "

    def _write_caption(self, exhibit: Exhibit, style: str) -> Paragraph:
        """Write the label, whose number is a SEQ field in a bookmark that cross-references target."""
        paragraph, (prefix, number) = self._document.add_paragraph(style=style), self._labels[id(exhibit)]
        name, bookmark_id = self._get_bookmark(exhibit)
        _add_run(paragraph, prefix, "Strong")
        paragraph._p.append(OxmlElement("w:bookmarkStart", {qn("w:id"): bookmark_id, qn("w:name"): name}))
        _add_field(paragraph, f"SEQ {''.join(prefix.split())} \\* ARABIC", str(number), "Strong")
        paragraph._p.append(OxmlElement("w:bookmarkEnd", {qn("w:id"): bookmark_id}))
        _add_run(paragraph, f". {exhibit.title.removesuffix('.')}.", "Strong")
        return paragraph

    def _get_bookmark(self, exhibit: Exhibit) -> tuple[str, str]:
        """Return the name and the id of the bookmark of ``exhibit``."""
        bookmark_id = str(list(self._labels).index(id(exhibit)))
        return f"_Ref{bookmark_id:0>9}", bookmark_id


def _create_document() -> docx.document.Document:
    """Return an empty document with the manuscript's styles, and none of the metadata of python-docx's template."""
    document = docx.Document()
    document.styles.element[:] = parse_xml((ASSETS_DIRECTORY / "manuscript-styles.xml").read_bytes())
    for relationships in (document.part.rels, document.part.package.rels):
        for key in [key for key, item in relationships.items() if item.reltype.endswith(_UNUSED_TEMPLATE_PARTS)]:
            del relationships[key]
    for setting in document.settings.element.xpath(".//w:compatSetting[@w:name='compatibilityMode']"):
        setting.set(qn("w:val"), _COMPATIBILITY_MODE)
    properties, section = document.core_properties, document.sections[0]
    properties.author = properties.comments = ""
    properties.created = properties.modified = datetime.datetime.now(datetime.UTC)
    section.page_width, section.page_height = _PAGE_WIDTH, _PAGE_HEIGHT
    section.left_margin = section.right_margin = section.top_margin = section.bottom_margin = _MARGIN
    section.header_distance = section.footer_distance = Length(_MARGIN // 2)
    return document


def _add_run(paragraph: Paragraph, text: str, style: str | None = None) -> None:
    if text:
        paragraph.add_run(replace_control_characters(text), style)


def _add_field(paragraph: Paragraph, instruction: str, text: str, style: str | None = None) -> None:
    """Append a field that shows ``text`` until Word updates it. ``instruction`` must hold none of the user's text."""
    field = OxmlElement("w:fldSimple", {qn("w:instr"): instruction})
    field.append(paragraph.add_run(text, style)._r)
    paragraph._p.append(field)
