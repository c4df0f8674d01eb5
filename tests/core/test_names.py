import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from fedpareto.core.names import client_folders

DEVICES = {"con", "prn", "aux", "nul", "com1", "lpt9"}
AWKWARD = st.sampled_from(["CON", "aux.csv", "Nul", "com1", "LPT9.a.b"]) | st.text(
    "aA.", min_size=1, max_size=3
)


@given(st.lists(st.lists(AWKWARD, max_size=4), max_size=3))
def test_windows_can_hold_every_clients_folder_and_it_is_found_again(batches):
    made = {}
    with tempfile.TemporaryDirectory() as parent:
        for names in batches:
            for name, folder in client_folders(Path(parent), names).items():
                folder.mkdir(exist_ok=True)
                assert made.setdefault(name, folder) == folder
        assert all(client_folders(Path(parent), [name])[name] == made[name] for name in made)
    on_windows = {folder.name.lower().rstrip(".") for folder in made.values()}
    assert len(on_windows) == len(made)
    assert not DEVICES & {folder.partition(".")[0] for folder in on_windows}


def test_ordinary_names_and_existing_folders_stay_as_they_are():
    for name in ("CON", "north", "North"):
        Path(name).mkdir()
    names = ["CON", "north", "North", "South", "St.Mary"]
    assert client_folders(Path(), names) == {name: Path(name) for name in names}
