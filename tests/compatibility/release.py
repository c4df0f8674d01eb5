"""Earlier releases, unpacked from git's history and run in processes of their own."""

import os
import subprocess
import sys
import tarfile
from io import BytesIO
from pathlib import Path

RELEASES = ("a1e2a81", "46b237d")
"""Each release's commit. A new one needs its cases, and `python -m tests.compatibility.make`."""
FIXTURES = Path(__file__).parent / "fixtures"

ROOT = Path(__file__).parents[2]
PACKAGES = ("client", "core", "data", "server", "strategies")
PATIENCE = 180
_WHERE = f"""
from importlib.util import find_spec
for name in ["fedpareto", *("fedpareto." + own for own in {PACKAGES})]:
    print(find_spec(name).origin)
"""


class NotInHistory(Exception):
    """As in a shallow clone, or in a source archive."""


class Release:
    """A release's source in an empty folder, where it hides the installed package."""

    def __init__(self, name, folder):
        self.name, folder = name, Path(folder).resolve()
        _unpack(name, folder)
        self.environment = {**os.environ, "PYTHONPATH": str(folder), "PYTHONUNBUFFERED": "1"}
        for origin in self.python("-c", _WHERE).splitlines():
            if not Path(origin).is_relative_to(folder):
                raise RuntimeError(f"{origin} is imported in place of the release {name}.")

    def python(self, *arguments):
        """Run Python to its end, and return what it printed."""
        return Process(arguments, self.environment).finish()

    def start(self, *arguments):
        """Start `fedpareto ARGUMENTS`. Leaving the result's `with` block ends it."""
        return Process(("-m", "fedpareto", *arguments), self.environment)

    def cli(self, *arguments):
        return self.start(*arguments).finish()


class Process:
    def __init__(self, arguments, environment):
        self._handle = subprocess.Popen(
            [sys.executable, "-P", *map(str, arguments)],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self):
        with self:
            output, complaints = self._handle.communicate(timeout=PATIENCE)
        assert self._handle.returncode == 0 and "Traceback" not in complaints, output + complaints
        return output

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._handle.returncode is None:
            self._handle.kill()
            print(*self._handle.communicate())


def _unpack(commit, folder):
    git = ["git", "-C", str(ROOT)]
    try:
        subprocess.run([*git, "cat-file", "-e", commit], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise NotInHistory(f"the released commit {commit} is not in git's history here") from error
    for source, target in {"app": "", **{name: name for name in PACKAGES}}.items():
        content = subprocess.check_output([*git, "archive", f"{commit}:{source}"])
        with tarfile.open(fileobj=BytesIO(content)) as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                file = folder / "fedpareto" / target / member.name
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(archive.extractfile(member).read())
