from importlib import metadata

from packaging.specifiers import SpecifierSet

from tests.problems import ROOT


def test_every_pinned_version_installs_on_the_oldest_python_that_we_support():
    oldest = metadata.metadata("fedpareto")["Requires-Python"].removeprefix(">=")
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    needs = {
        package.name: package.metadata["Requires-Python"] or ""
        for package in metadata.distributions()
        if f"{package.name}=={package.version}" in pins
    }
    assert "flwr" in needs
    assert {name: need for name, need in needs.items() if oldest not in SpecifierSet(need)} == {}
