"""Chromium with no network, driven over its DevTools pipe."""

import itertools
import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.processes import require_namespaces, wait_until

KEY_CODES = {"Home": 36, "End": 35, "ArrowRight": 39}


class Tab:
    def __init__(self, process):
        self.process, self.ids, self.session = process, itertools.count(1), {}

    def call(self, method, **params):
        message = {"id": next(self.ids), "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        self.process.stdin.flush()
        while (reply := self.read()).get("id") != message["id"]:
            pass
        return reply["result"]

    def read(self):
        text = bytearray()
        while (byte := self.process.stdout.read(1)) != b"\0":
            assert byte, "the browser has ended"
            text += byte
        return json.loads(text)

    def open(self, file):
        target = self.call("Target.createTarget", url=Path(file).absolute().as_uri())
        self.session = self.call("Target.attachToTarget", **target, flatten=True)
        loaded = "location.protocol == 'file:' && document.readyState == 'complete'"
        wait_until(lambda: self.value_of(loaded))

    def value_of(self, expression):
        found = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        return found["result"].get("value")

    def press(self, key):
        for kind in ("rawKeyDown", "keyUp"):
            self.call(
                "Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=KEY_CODES[key]
            )

    def click(self, selector):
        box = self.value_of(
            f"document.querySelector({selector!r}).getBoundingClientRect().toJSON()"
        )
        place = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)


@contextmanager
def browser_at(file):
    chromium = shutil.which("chromium") or pytest.skip("chromium is not installed")
    require_namespaces()
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--remote-debugging-pipe"]
    flags += ["--window-size=1280,900", f"--user-data-dir={Path('profile').absolute()}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = [
        "unshare",
        "--net",
        "sh",
        "-c",
        'exec "$@" 3<&0 4>&1 >/dev/null 2>&1',
        "sh",
        chromium,
    ]
    with subprocess.Popen([*command, *flags], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as own:
        try:
            tab = Tab(own)
            tab.open(file)
            yield tab
        finally:
            own.terminate()
