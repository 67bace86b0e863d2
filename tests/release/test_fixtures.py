"""The recorded files are there, and hold no path of the machine that wrote them."""

import re

from tests.release.recorded import FIXTURES


def test_both_versions_of_python_were_recorded():
    names = {file.name for file in FIXTURES.iterdir()}
    assert {"cloudpickles_3_11.pickle", "cloudpickles_3_12.pickle"} <= names


def test_source_files_are_named_by_relative_paths():
    for file in FIXTURES.iterdir():
        for path in re.findall(rb"[\w/.-]+\.py\x94", file.read_bytes()):
            # The byte before a string holds its length, and may be a letter.
            assert re.fullmatch(rb".?(script|treemod/\w+/\w+)\.py\x94", path), (file.name, path)
