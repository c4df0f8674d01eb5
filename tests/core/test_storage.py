from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedpareto.core.errors import UserError
from fedpareto.core.names import folder_name
from fedpareto.core.storage import read_json, read_tensors


def test_a_later_format_asks_for_an_upgrade():
    Path("f.json").write_text('{"format": 3}')
    with pytest.raises(UserError, match="Upgrade fedpareto"):
        read_json(Path("f.json"))


@pytest.mark.parametrize("read", [read_json, read_tensors])
@pytest.mark.parametrize("content", [b"", b"[1]", b"\xff" * 20])
def test_a_damaged_file_is_named(read, content):
    Path("broken").write_bytes(content)
    with pytest.raises(UserError, match="broken is missing or damaged"):
        read(Path("broken"))


@given(*[st.text("./\\%2Ea", min_size=1)] * 2)
def test_a_name_is_one_path_component_of_its_own(first, second):
    folder = folder_name(first)
    assert Path(folder).name == folder and not folder.startswith(".") and "\\" not in folder
    assert (folder == folder_name(second)) == (first == second)
