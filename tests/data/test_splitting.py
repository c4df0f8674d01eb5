from fedpareto.backends.inspection import inspect, with_clients
from fedpareto.core.seeds import derive
from fedpareto.data.tables import splitting
from tests.problems import clinic, patients, write_rows


def test_splitting_one_file_takes_the_same_work_for_each_site_however_many_there_are(monkeypatch):
    hashed = []
    monkeypatch.setattr(splitting, "derive", lambda *keys: hashed.append(keys) or derive(*keys))

    def hashes(sites):
        header, *rows = patients(12)
        owned = [[*row, f"site {site}"] for site in range(sites) for row in rows]
        path = write_rows("all.csv", [[*header, "site"], *owned])
        hashed.clear()
        inspect(with_clients(clinic({}, data={"path": path, "split_by": "site", "min_count": 1})))
        return len(hashed)

    assert 0 < hashes(6) == 2 * hashes(3)
