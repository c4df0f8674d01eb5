"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ExperimentFile = Annotated[Path, typer.Argument(metavar="EXPERIMENT", help="The experiment file.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the results.")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in local.lr=0.05."),
]
Resume = Annotated[bool, typer.Option("--resume", help="Go on with the run that is in --out.")]
