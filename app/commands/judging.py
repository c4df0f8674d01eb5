"""`evaluate` and `export`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from fedpareto.core.errors import UserError, printable
from fedpareto.core.imports import importing_only
from fedpareto.report.terminal import complain, say, show_table

from .options import Allow, Out
from .training import Client, TrainedRun


def evaluate(
    run: TrainedRun,
    file: Annotated[Path, typer.Argument(help="A table with the run's features and labels.")],
    out: Out,
    client: Client = None,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Also score each value or quartile of it; repeatable."),
    ] = None,
    allow: Allow = None,
    force: Annotated[
        bool, typer.Option("--force", help="Go on with training rows, or with other units.")
    ] = False,
) -> None:
    """Score a run's model on a labelled table that it never saw."""
    from fedpareto.core.storage import read_json
    from fedpareto.evaluating.evaluation import evaluate_file
    from fedpareto.loading import load
    from fedpareto.report.evaluation import EVALUATION, sentence, tables

    with importing_only(allow or ()):
        evaluate_file(load(run), file, out, client=client, by=by or (), force=force)
    found = read_json(out / EVALUATION)
    for warning in found["warnings"]:
        complain("warning", printable(warning))
    for grid in tables(found, brief=True):
        show_table(grid.header, grid.rows, grid.text_columns)
    say(printable(sentence(found)))
    say(f"The report is {out / 'report.html'}")


def export(
    run: TrainedRun,
    out: Annotated[Path, typer.Option(metavar="FILE.onnx")],
    client: Client = None,
    allow: Allow = None,
) -> None:
    """Write a run's model and its preprocessing as one ONNX file."""
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError('export needs the extra onnx: pip install "fedpareto[onnx]".')
    from fedpareto.loading import choose_model, examples_of, load
    from fedpareto.predicting.exporting import export_model

    with importing_only(allow or ()):
        loaded = load(run)
        predictor, name = choose_model(loaded, client)
        export_model(predictor, out, examples_of(loaded.experiment))
    say(f"Wrote {out}, with {name}.")
