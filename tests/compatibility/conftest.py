import pytest

from tests.compatibility.release import NotInHistory, Release


@pytest.fixture(scope="session")
def release(request, tmp_path_factory):
    """The release that the test names, in an indirect parameter."""
    try:
        return Release(request.param, tmp_path_factory.mktemp(request.param))
    except NotInHistory as reason:
        pytest.skip(str(reason))
