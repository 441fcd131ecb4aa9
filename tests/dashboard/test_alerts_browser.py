"""Browser test of a repeated index, from the upload to a recorded alert threshold."""

import pandas as pd
from playwright.sync_api import expect
from support.browser import (
    RUN_TIMEOUT_MS,
    fill_input,
    navigate_to,
    open_browser_page,
    run_server,
    save_download,
    select_option,
    upload_files,
    wait_for_script_run,
)
from support.cohorts import make_synthetic_cohort


def test_an_alert_threshold_is_set_from_a_budget_and_recorded(tmp_path):
    make_synthetic_cohort(150)[0].to_csv(tmp_path / "patients.csv", index=False)
    with run_server(cwd=tmp_path) as base_url, open_browser_page(base_url) as page:
        upload_files(page, "Patient table", tmp_path / "patients.csv")
        navigate_to(page, "Study")
        select_option(page, "When is it predicted?", "Repeatedly")
        fill_input(page, "Every (days)", "30")
        fill_input(page, "Horizon (days)", "30")
        navigate_to(page, "Methods")
        for method_title in ("Patient similarity (PsDF)", "Progressive forest", "Binary-feature forest"):
            page.get_by_text(method_title, exact=True).click()
            wait_for_script_run(page)
        page.get_by_role("button", name="Run the study").click()
        expect(page.get_by_text("ROC curves")).to_be_visible(timeout=RUN_TIMEOUT_MS)

        navigate_to(page, "Thresholds")
        rate, bars = page.locator("[data-rate='Alert rate']"), page.locator("[data-bars]")
        initial_points = bars.get_attribute("points")
        page.get_by_role("slider").first.press("Home")
        expect(page.locator("[data-rate='Ever alerted']")).to_have_text("100.0%")
        assert bars.get_attribute("points") != initial_points
        wait_for_script_run(page)
        initial_rate = rate.inner_text()
        fill_input(page, "Silencing period (days)", "120")
        expect(rate).not_to_have_text(initial_rate)

        select_option(page, "Set the threshold from", "An alert budget")
        fill_input(page, "Alerts per 100 patient-days", "0.3")
        page.get_by_label("Why this threshold").fill("One nurse")
        page.get_by_label("Who agreed").fill("The ward")
        page.get_by_role("button", name="Record the decision").click()
        expect(page.get_by_text("At most 0.3 alerts for each 100 patient-days")).to_be_visible()
        wait_for_script_run(page)
        decision = pd.read_csv(save_download(page, "All decisions", tmp_path / "decisions.csv")).iloc[0]
        assert 0.2 < decision["alerts_per_100_days"] <= 0.3
        assert decision["silencing_period"] == 120
        assert 0.2 < decision["left_out_alerts_per_100_days"] < 0.4
        expect(page.locator("[data-rate='Alerted in time']")).to_have_text(f"{decision['events_alerted']:.1%}")

        navigate_to(page, "Patients")
        expect(page.locator(".st-key-risk-history")).to_contain_text("Agreed threshold")
        page.get_by_role("slider").press("End")
        expect(page.get_by_text("The risk went from")).to_be_visible()
