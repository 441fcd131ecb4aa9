"""An event file's own row numbers are never joined to the patients' ids."""

import pytest
from support.file_factories import write_files

from ehrlab.core.errors import InputError
from ehrlab.data.cohort import read_cohort
from ehrlab.data.readers.dispatch import read_table
from ehrlab.data.schema_inference import propose_event_settings
from ehrlab.settings import DataSettings

FILES = {"patients.csv": "id,age\n1,40\n2,50\n3,60", "labs.csv": "id,patient_id,time,code\n1,3,0,a\n2,3,1,b\n3,1,2,a"}


def test_row_numbers_named_id_are_not_joined_by_default(tmp_path):
    write_files(tmp_path, FILES)
    with pytest.raises(InputError, match='id = "patient_id"'):
        read_cohort(DataSettings(patients="patients.csv", events=[{"file": "labs.csv"}]), tmp_path)


def test_patient_key_is_proposed_in_place_of_row_numbers(tmp_path):
    write_files(tmp_path, FILES)
    assert propose_event_settings(read_table(tmp_path / "labs.csv"), "id")["id"] == "patient_id"
