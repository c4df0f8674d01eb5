"""A branch may be renamed or may move, so whatever comes from a repository names a commit."""

import ast
import re

from tests.problems import EXAMPLES, ROOT

FILES = [*(ROOT / "data/sources").glob("*.py"), *EXAMPLES.rglob("*.py")]


def nodes(kind):
    trees = [ast.parse(file.read_text("utf-8")) for file in FILES]
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, kind)]


def test_every_address_on_github_names_a_commit():
    texts = [str(node.value) for node in nodes(ast.Constant)]
    addresses = [text for text in texts if re.match(r"https://[\w.]*github", text)]
    assert len(addresses) >= 4
    assert [text for text in addresses if not re.search(r"/[0-9a-f]{40}(/|$)", text)] == []


def test_every_pretrained_model_names_a_revision():
    calls = [
        call for call in nodes(ast.Call) if getattr(call.func, "attr", "") == "from_pretrained"
    ]
    assert calls
    for call in calls:
        assert "revision" in [keyword.arg for keyword in call.keywords], ast.unparse(call)
