"""The list of a site's runs, from its audit log."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from fedpareto.client.home import SiteFolder
from fedpareto.core.errors import listing
from fedpareto.training.state import MODEL

from .outcome import byte_size


def runs_table(folder: SiteFolder) -> tuple[list[str], list[list[object]]]:
    """List every run that the site was offered, or stores."""
    by_run: dict[str, list[dict[str, Any]]] = {}
    for line in folder.audit.lines():
        by_run.setdefault(line["run"] or "-", []).append({**line, "content": None})
    stored, rows = folder.runs(), list[list[object]]()
    for run in {**by_run, **stored}:
        lines = by_run.get(run, [])
        sent, kinds = sent_among(lines), Counter[str]()
        kinds.update(line["kind"] for line in sent)
        if run in stored:
            status = "finished" if (stored[run].path / MODEL).exists() else "not finished"
        else:
            last = lines[-1]
            status = (
                "forgotten"
                if last["kind"] == "forgotten"
                else "refused"
                if "refused" in last
                else "offered"
            )
        began = lines[0]["time"][:16].replace("T", " ") if lines else "-"
        held = listing(f"{count} {kind}" for kind, count in kinds.items())
        rows.append([run, began, status, held or "no record", len(sent), byte_size(bytes_in(sent))])
    return ["run", "offered (UTC)", "status", "what left", "messages", "size"], rows


def bytes_in(lines: Iterable[Mapping[str, Any]]) -> int:
    return sum(line["bytes"] for line in lines)


def sent_among(lines: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return [line for line in lines if line["kind"] not in ("job", "forgotten")]
