"""`init` and `check`."""

from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import UserError, suggest
from ..report.terminal import say
from .options import ExperimentFile, Set

TEMPLATES = {
    file.name.removesuffix(".toml"): file
    for file in sorted(resources.files("fedpareto.templates").iterdir(), key=str)
    if file.name.endswith(".toml")
}


def init(
    template: Annotated[str, typer.Argument(help=f"One of: {', '.join(TEMPLATES)}.")],
    files: Annotated[
        list[Path] | None, typer.Argument(help="For `table`: one file per client, to draft from.")
    ] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="A column to predict; repeatable.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="FILE")] = Path("experiment.toml"),
) -> None:
    """Write a commented experiment file."""
    if template not in TEMPLATES:
        raise UserError(f"There is no template {template!r}.{suggest(template, TEMPLATES)}")
    if out.exists():
        raise UserError(f"{out} already exists, and is never overwritten. Choose another --out.")
    if (files and template != "table") or (label and not files):
        raise UserError("To draft from files: fedpareto init table FILE... [--label COLUMN].")
    text = TEMPLATES[template].read_text(encoding="utf-8")
    if template == "table":
        from ..tables.drafting import draft, example

        text = draft(text, files, label or [], out.parent) if files else example(text)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(text, encoding="utf-8")
    say(f"Wrote {out}. Look it over, and then: fedpareto check {out}")


def check(
    experiment: ExperimentFile,
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Check only this site's table.")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The site's name, with --data; by default the file's.")
    ] = None,
    set_: Set = None,
) -> None:
    """Validate; show who holds which objective, and the upload per round."""
    from ..core.settings.experiment import load_experiment

    settings = load_experiment(experiment, set_ or [])
    from ..tables import checking

    if data is None:
        checking.check(settings)
    else:
        checking.check_site(settings, data, name or data.stem)
