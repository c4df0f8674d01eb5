import pytest

from tests.compatibility.release import RELEASES, NotInHistory, Release


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    try:
        return Release(request.param, tmp_path_factory.mktemp(request.param))
    except NotInHistory as reason:
        pytest.skip(str(reason))
