import pytest

from tests.data.test_sources import leaf_file
from tests.problems import train


@pytest.mark.parametrize(("tested", "warned"), [(["a", "x", "y"], 1), (["a", "b"], 0)])
def test_test_users_that_never_train_are_warned_of_once(tested, warned):
    rows = ([[0.0], [1.0]] * 5, [0, 1] * 5)
    leaf_file("leaf/train/all.json", dict.fromkeys("ab", rows))
    leaf_file("leaf/test/all.json", dict.fromkeys(tested, rows))
    warnings = train(rounds=1, data={"source": "leaf", "path": "leaf"}).summary["warnings"]
    about_users = [text for text in warnings if "users in the test folder" in text]
    assert len(about_users) == warned and all("2 of the 3 users" in text for text in about_users)
