"""The Data page offers a control that resolves each parsing question."""

import pytest
from streamlit.testing.v1 import AppTest
from support.file_factories import OMOP_FILES, make_workbook, write_files

from ehrlab.core.paths import APP_DIRECTORY
from ehrlab.dashboard.workspace import uploads
from ehrlab.dashboard.workspace.projects import Workspace
from ehrlab.data.readers.dispatch import read_table


@pytest.fixture(autouse=True)
def disable_page_links(monkeypatch):
    monkeypatch.setattr("streamlit.page_link", lambda *_, **__: None)  # a page that runs standalone has no navigation


def open_data_page(files=None, tab_label="Patient table"):
    if files:
        contents = {name: text.encode() if isinstance(text, str) else text for name, text in files.items()}
        uploads.add_cohort(Workspace.from_secret("secret").create_project("Test"), contents, read_table)
    page = AppTest.from_file(APP_DIRECTORY / "pages/data.py", default_timeout=60)
    page.session_state["secret"], page.session_state["data view"] = "secret", tab_label
    return page.run()


def find_widget(widgets, label):
    return next(widget for widget in widgets if label in widget.label)


def get_totals(page):
    assert not (page.exception)
    assert not (page.error)
    assert not (page.warning)
    return {metric.label: metric.value for metric in page.metric}


def get_parsed_values(page):
    return page.dataframe[0].value.set_index("Column")["Values as read"].to_dict()


def test_each_ambiguous_column_is_resolved_separately():
    page = open_data_page(
        {
            "p.csv": "id;seen;cost\n1;01.02.2020;1,234\n2;03.04.2020;2,500\n",
            "labs.csv": "id,time,code\n1,01/02/2019,a\n1,03/04/2019,a\n",
        }
    )
    for answer in ("month-first", "day-first", "comma"):
        page.radio[0].set_value(answer).run()
    assert get_totals(page)["Records"] == "2"
    assert "2019-01-02 to 2019-03-04" in page.caption[0].value
    assert get_parsed_values(page) == {"id": "", "seen": "2020-02-01 to 2020-04-03", "cost": "1.234 to 2.5"}


def test_numbers_that_could_be_dates_are_resolved_by_one_answer():
    page = open_data_page({"p.csv": "id,relapse\n" + "".join(f"{row},{43_538 + row}\n" for row in range(6))})
    page.radio[0].set_value("date").run()
    assert get_parsed_values(page)["relapse"] == "2019-03-14 to 2019-03-19"


def test_letter_case_question_is_answered_with_its_counts():
    page = open_data_page({"p.csv": "id,age\n1,50\n2,60\n", "dx.csv": "id,time,code\n1,1,XaIyz\n1,2,XaIYZ\n"})
    (project,) = Workspace.from_secret("secret").projects
    project.apply_changes({"cohort.exclude": [{"codes": ["XaIyz"]}]}, "Add a rule")
    find_widget(page.run().button, "they differ").click().run()
    assert get_totals(page)["Codes"] == "2"


def test_midnight_can_be_read_as_a_time_of_day():
    page = open_data_page({"p.csv": "id,seen\n1,2020-01-31 00:00\n2,2020-02-01 08:30\n"})
    find_widget(page.selectbox, "Read one column").set_value("seen · p.csv").run()
    find_widget(page.checkbox, "Midnight is a time").check().run()
    (project,) = Workspace.from_secret("secret").projects
    assert project.get("data", "columns") == [{"name": "seen", "midnight_is_time": True}]


def test_a_workbook_asks_for_its_sheet_and_offers_the_others():
    sheets = {"People": [["id", "sex"], [1, "f"], [2, "F"]], "Labs": [["id", "time", "code"], [1, 3, "a"]]}
    page = open_data_page({"b.xlsx": make_workbook(sheets)})
    assert "data" not in page.warning[0].value.replace("hold the data", "")
    find_widget(page.selectbox, "Which holds the patients").set_value("People").run()
    find_widget(page.selectbox, "Add a sheet").set_value("Labs").run()
    assert get_totals(page)["Records"] == "1"
    assert get_parsed_values(page)["sex"].lower() == "f (2)"


def test_one_click_allows_repeated_ids():
    page = open_data_page({"p.csv": "id,age\n1,50\n1,50\n2,60\n"})
    find_widget(page.button, "several rows").click().run()
    assert get_totals(page) == {"Patients": "2", "Rows": "3", "Columns": "2"}


def test_a_former_id_does_not_become_a_predictor():
    page = open_data_page({"p.csv": "study_id,age\n1,50\n1,70\n"})
    find_widget(page.selectbox, "Patient id").set_value(None).run()
    assert get_totals(page)["Patients"] == "2"
    assert Workspace.from_secret("secret").current_project.get("data", "exclude") == ["study_id"]


def test_sentinels_are_missing_until_each_is_undone():
    labs = "id,time,code,value\n1,-1,K,4\n1,2,K,-1\n1,3,excess,-1\n1,4,excess,-3\n"
    page = open_data_page({"p.csv": "id,age,cost\n1,50,999\n2,999,5000\n", "labs.csv": labs})

    def get_lowest_results():
        return open_data_page(tab_label="Codes").dataframe[0].value.set_index("Code")["Lowest"].to_dict()

    assert get_parsed_values(page) == {"id": "", "age": "50 to 50", "cost": "999 to 5000"}
    assert get_lowest_results() == {"K": 4, "excess": -3}
    find_widget(page.button, "Keep as in the file").click().run()
    assert get_parsed_values(page)["age"] == "50 to 999"
    assert get_lowest_results()["K"] == 4
    find_widget(page.button, "Keep as in the file").click().run()
    assert get_lowest_results()["K"] == -1
    find_widget(page.button, "Reset these results").click().run()
    assert get_lowest_results()["K"] == 4


def test_list_and_padding_questions_are_answered_and_a_split_is_undone():
    rows = (f"{row};{('1', '2', '1,2')[row % 3]};{row * 9:03};120/80\n" for row in range(1, 14))
    page = open_data_page({"p.csv": "id;eyes;v17;bp\n" + "".join(rows)})
    for answer in ("list", "number"):
        page.radio[0].set_value(answer).run()
    assert get_parsed_values(page)["eyes = 1"] == "8 yes"
    assert get_parsed_values(page)["v17"] == "9 to 117"
    find_widget(page.selectbox, "Reading to undo").set_value("bp: pairs split into two numbers").run()
    find_widget(page.button, "Keep as in the file").click().run()
    assert get_parsed_values(page)["bp"] == "120/80 (13)"
    find_widget(page.selectbox, "Read one column differently").set_value("bp · p.csv").run()
    find_widget(page.selectbox, "Several values in a cell").set_value("pair").run()
    assert get_totals(page)["Columns"] == "8"


def test_an_export_opens_from_the_data_directory(tmp_path, monkeypatch):
    write_files(tmp_path / "cdm", OMOP_FILES)
    monkeypatch.setenv("EHRLAB_DATA_FOLDER", str(tmp_path))
    page = open_data_page()
    find_widget(page.selectbox, "data folder").set_value("cdm/").run()
    find_widget(page.button, "Open as the cohort").click().run()
    assert get_totals(page)["Patients"] == "4"
