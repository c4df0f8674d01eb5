"""A peer of another protocol is refused, and both sides learn which must upgrade."""

import pytest

from tests.deployment import Deployment

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("release", ["46b237d"], indirect=True)]


def test_an_earlier_client_is_told_to_upgrade(release, processes):
    deployment = Deployment(processes, names=["old"])
    server = deployment.server()
    flags = (f"--server={deployment.address}", "--insecure", "--name=old", "--state=old")
    with pytest.raises(AssertionError, match="Upgrade fedpareto at old"):
        release.cli("client", *flags)
    server.says("Upgrade fedpareto at old")


def test_a_client_says_that_an_earlier_server_must_upgrade(release, processes):
    deployment = Deployment(processes, names=["new"])
    release.cli("init", "fsmgda", "--out=old.toml")
    flags = ("--out=run", f"--listen={deployment.address}", "--insecure")
    with release.start("server", "old.toml", *flags):
        assert "Upgrade fedpareto at the server" in deployment.client("new").finish(2)
