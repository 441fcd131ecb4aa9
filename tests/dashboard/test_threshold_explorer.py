"""Browser test of the threshold explorer, from dragging the slider to the decision in the report."""

import re

import pandas as pd
import pytest
from playwright.sync_api import expect
from support.browser import (
    RUN_TIMEOUT_MS,
    fill_input,
    navigate_to,
    open_browser_page,
    run_server,
    save_download,
    select_option,
    wait_for_script_run,
)

REASON = '=SUM(A1) **bold** <i>tag</i> "quoted" ![a](http://127.0.0.1:9/x)'


def test_a_threshold_is_explored_recorded_and_reported(tmp_path):
    with run_server(cwd=tmp_path) as base_url, open_browser_page(base_url) as page:
        page.get_by_role("button", name="Run the PBC demo").click()
        expect(page.get_by_text("ROC curves")).to_be_visible(timeout=RUN_TIMEOUT_MS)
        navigate_to(page, "Thresholds")
        slider, sentence = page.get_by_role("slider").first, page.locator(".sentence")
        risk_input, roc_point = page.get_by_label("Risk, in %"), page.locator("[data-point='ROC curve']")

        bounds, observed_states, initial_text = slider.bounding_box(), set(), risk_input.input_value()
        page.mouse.move(bounds["x"] + 0.1 * bounds["width"], bounds["y"] + bounds["height"] / 2)
        page.mouse.down()
        for fraction in (0.15, 0.3, 0.6):
            page.mouse.move(bounds["x"] + fraction * bounds["width"], bounds["y"] + bounds["height"] / 2)
            observed_states |= {sentence.inner_text(), roc_point.get_attribute("transform")}
        assert len(observed_states) == 6
        assert risk_input.input_value() == initial_text
        page.mouse.up()
        expect(risk_input).to_have_value(slider.get_attribute("aria-valuetext").rstrip("%"))

        fill_input(page, "Risk, in %", "30")
        expect(slider).to_have_attribute("aria-valuetext", "30%")
        slider.press("ArrowRight")
        expect(risk_input).to_have_value("30.1")
        page.get_by_role("button", name="Pin this threshold").click()

        select_option(page, "Set the threshold from", "How many we can see")
        fill_input(page, "We can see", "1")
        fill_input(page, "out of", "5000")
        expect(page.get_by_text("No threshold reaches this target")).to_be_visible()
        select_option(page, "Set the threshold from", "80% recall")
        expect(page.get_by_text("What to expect on new patients")).to_be_visible()
        expect(page.locator("[data-rate=Sensitivity]")).to_have_text(re.compile(r"8[0-2]\.\d%"))
        page.get_by_text("Three levels").click()
        expect(page.locator(".levels")).to_contain_text("Medium")
        expect(page.locator(".text-table").last).to_contain_text("30.1%")
        sentence_text, sensitivity = sentence.inner_text(), page.locator("[data-rate=Sensitivity]").inner_text()

        page.get_by_role("button", name="Record the decision").click()
        expect(page.get_by_text("Say why this threshold was chosen")).to_be_visible()
        page.get_by_label("Why this threshold").fill(REASON)
        page.get_by_label("Who agreed").fill("The liver team")
        page.get_by_role("button", name="Record the decision").click()
        expect(page.get_by_text("In force")).to_be_visible()

        threshold_text = slider.get_attribute("aria-valuetext")
        page.reload()
        expect(sentence).to_have_text(sentence_text)
        expect(page.get_by_text(f"Reason: {REASON}")).to_be_visible()
        wait_for_script_run(page)
        decision_row = pd.read_csv(save_download(page, "All decisions", tmp_path / "decisions.csv")).iloc[0]
        points = pd.read_csv(save_download(page, "every threshold", tmp_path / "points.csv")).set_index("threshold")
        assert decision_row["reason"] == f"'{REASON}"
        assert f"{decision_row['sensitivity']:.1%}" == sensitivity
        assert points["precision"][decision_row["threshold"]] == pytest.approx(decision_row["precision"])
        assert save_download(page, "ROC curve as PNG", tmp_path / "roc.png").read_bytes().startswith(b"\x89PNG")
        assert "Sensitivity" in save_download(page, "ROC curve as SVG", tmp_path / "roc.svg").read_text(
            encoding="utf-8"
        )

        navigate_to(page, "Present")
        slide = page.locator(".slide:visible")
        expect(slide).to_contain_text("Who will have the outcome")
        slide_texts = page.locator(".slide").all_text_contents()
        for _ in range(next(index for index, text in enumerate(slide_texts) if REASON in text)):
            page.keyboard.press("ArrowRight")
        expect(slide).to_contain_text(REASON)
        page.get_by_role("button", name="Full screen").click()
        page.keyboard.press("ArrowRight")
        expect(page.locator(".stage:fullscreen h2:visible")).to_contain_text("At the agreed threshold")
        page.keyboard.press("f")
        assert save_download(page, "PowerPoint slides", tmp_path / "slides.pptx").read_bytes().startswith(b"PK")
        assert "The liver team" in save_download(page, "Report", tmp_path / "report.html").read_text(encoding="utf-8")
        page.get_by_role("tab", name="For the journal").click()
        expect(page.get_by_role("heading", name="Risk of bias")).to_be_visible()
        wait_for_script_run(page)
        assert save_download(page, "Word manuscript", tmp_path / "manuscript.docx").read_bytes().startswith(b"PK")
        report = page.context.browser.new_context(offline=True).new_page()
        report.goto((tmp_path / "report.html").as_uri())
        expect(report.get_by_role("cell", name=REASON, exact=True).first).to_be_visible()
        expect(report.get_by_text("At the agreed threshold of")).to_contain_text(threshold_text)
        initial_text = report.locator(".sentence").inner_text()
        report.get_by_role("slider").press("Home")
        expect(report.locator(".sentence")).not_to_have_text(initial_text)
