"""The recorded files are there, and hold no path of the machine that wrote them."""

import pickle
import pickletools
import re

from tests.release import recorded
from tests.release.recorded import FIXTURES
from tests.release.second_cases import CASES, FROZEN

FILES = sorted(file for file in FIXTURES.rglob("*") if file.is_file())


def test_both_versions_of_python_were_recorded():
    names = {file.name for file in FIXTURES.iterdir()}
    assert {"cloudpickles_3_11.pickle", "cloudpickles_3_12.pickle"} <= names


def test_each_record_of_the_second_release_has_its_case():
    assert set(recorded.SECOND.glob("*.safetensors")) == set(map(recorded.second_checkpoint, CASES))
    assert pickle.loads(recorded.SECOND_PICKLES.read_bytes()).keys() == {*CASES, *FROZEN}
    runs = {f"{name} {when}" for name in CASES for when in ("stored", "next")}
    assert recorded.groups(recorded.SECOND_VALUES).keys() == {*runs, *FROZEN}


def test_no_pickle_of_the_second_release_holds_an_absolute_path():
    for name, data in pickle.loads(recorded.SECOND_PICKLES.read_bytes()).items():
        texts = [value for _, value, _ in pickletools.genops(data) if isinstance(value, str)]
        assert [text for text in texts if re.search(r"(^|\W)/\w+/", text)] == [], name


def test_source_files_are_named_by_relative_paths():
    for file in FILES:
        for path in re.findall(rb"[\w/.-]+\.py\x94", file.read_bytes()):
            # The byte before a string holds its length, and may be a letter.
            assert re.fullmatch(rb".?(script|treemod/\w+/\w+)\.py\x94", path), (file.name, path)
