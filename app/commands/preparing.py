"""`init`, `describe` and `check`."""

import math
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedpareto.core.errors import UserError, printable, suggest
from fedpareto.report.terminal import complain, say, show_table

from .options import ExperimentFile, Set

if TYPE_CHECKING:
    from fedpareto.core.settings import Experiment
    from fedpareto.data.tables.reading import Reading

EXPERIMENT = Path("experiment.toml")
TEMPLATES = {
    file.name.removesuffix(".toml"): file
    for file in sorted(resources.files("fedpareto.templates").iterdir(), key=str)
    if file.name.endswith(".toml")
}
SAMPLES = {
    "sample": (
        "The data is Breast Cancer Wisconsin, by Wolberg, Mangasarian and Street (CC BY 4.0)."
    ),
    "clinics": "These patients are made up.",
}
Missing = Annotated[
    list[str] | None, typer.Option(metavar="MARK", help="Stands for a missing value; repeatable.")
]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="As in cp1250, if not UTF-8.")]
SheetName = Annotated[str | None, typer.Option(metavar="NAME", help="A workbook's sheet.")]
Decimal = Annotated[str | None, typer.Option(metavar="MARK", help="The decimal mark, . or ,")]
HiddenRows = Annotated[
    str | None, typer.Option(metavar="take|leave", help="What to do with a workbook's hidden rows.")
]


def init(
    template: Annotated[str, typer.Argument(help=f"One of: {', '.join([*TEMPLATES, *SAMPLES])}.")],
    files: Annotated[
        list[Path] | None, typer.Argument(help="For `table`: each client's file or description.")
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="A column to predict, or COLUMN:KIND; repeatable."),
    ] = None,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="For sample tables, a folder.")
    ] = EXPERIMENT,
    private: Annotated[
        bool | None,
        typer.Option(
            "--private/--no-private",
            help="For `table`: with differential privacy (the default), or trusting the server.",
        ),
    ] = None,
    epsilon: Annotated[
        float | None, typer.Option(min=0.01, max=1e4, help="Less is more private; 3 by default.")
    ] = None,
    missing: Missing = None,
    encoding: Encoding = None,
    sheet: SheetName = None,
    decimal: Decimal = None,
    hidden_rows: HiddenRows = None,
    survival: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TIME:EVENT", help="A time to an event, or START:END:EVENT; repeatable."
        ),
    ] = None,
    positive: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LABEL=CLASS", help="Which of two classes is to be found; repeatable."
        ),
    ] = None,
    analysis: Annotated[
        bool, typer.Option("--analysis", help="For `table`: effects with intervals, and no model.")
    ] = False,
) -> None:
    """Write a commented experiment file or, with `sample` or `clinics`, tables to try."""
    if template not in (choices := [*TEMPLATES, *SAMPLES]):
        raise UserError(f"There is no template {template!r}.{suggest(template, choices)}")
    about_files = (
        label or survival or positive or missing or encoding or sheet or decimal or hidden_rows
    )
    if (files and template != "table") or ((about_files or analysis) and not files):
        raise UserError("To draft from files: fedpareto init table FILE... [--label COLUMN].")
    if template != "table" and (private or epsilon is not None):
        raise UserError("--private and --epsilon go with `init table`.")
    if epsilon is not None and private is False:
        raise UserError("--epsilon cannot go with --no-private.")
    if epsilon is not None and math.isnan(epsilon):
        raise UserError("--epsilon must be a number.")
    if template in SAMPLES:
        from fedpareto.data.clinics import clinic_files
        from fedpareto.data.sample import sample_files, write_files

        texts = sample_files() if template == "sample" else clinic_files()
        say(f"Wrote {', '.join(write_files(texts, Path() if out == EXPERIMENT else out))}.")
        say(SAMPLES[template])
        return
    if out.exists():
        raise UserError(f"{out} already exists, and is never overwritten. Choose another --out.")
    text = TEMPLATES[template].read_text(encoding="utf-8")
    if template == "table":
        from fedpareto.data.drafting.analysis_draft import as_analysis
        from fedpareto.data.drafting.drafting import draft, example, survey_files
        from fedpareto.data.drafting.private_draft import EPSILON, draft_private, private_example

        if files:
            found, paths = survey_files(
                files,
                _reading(missing, encoding, sheet, decimal, hidden_rows),
                labels=label or [],
                times_and_events=list(map(_columns_of_a_time, survival or [])),
                folder=out.parent,
                rare_values=private is False,
                positives=positive or [],
                predicts=not analysis,
            )
        if private is False:
            text = draft(text, found, paths) if files else example(text)
        elif files:
            text = draft_private(found, paths, epsilon=epsilon or EPSILON)
        else:
            text = private_example(epsilon or EPSILON)
        if analysis:
            text = as_analysis(text, found, private=private is not False)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(text, encoding="utf-8")
    if template == "table" and private is False:
        say(
            "The draft has no privacy, and says trusted_server = true: a dishonest server could "
            "work out rows. Without --no-private, it has differential privacy."
        )
    say(f"Wrote {out}. Look it over, and then: fedpareto check {out}")


def describe(
    file: Annotated[Path, typer.Argument(help="This site's table.")],
    out: Annotated[Path, typer.Option(metavar="SITE.json", help="Its name becomes the site's.")],
    min_count: Annotated[int, typer.Option(min=1, help="Withhold what covers fewer rows.")] = 5,
    group: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Count people by this column, not rows.")
    ] = None,
    missing: Missing = None,
    encoding: Encoding = None,
    sheet: SheetName = None,
    decimal: Decimal = None,
    hidden_rows: HiddenRows = None,
) -> None:
    """At a site: describe a table's columns, for `init table` to draft from."""
    from fedpareto.data.drafting.description import (
        about_the_file,
        describe_file,
        in_words,
        write_description,
    )

    reading = _reading(missing, encoding, sheet, decimal, hidden_rows)
    description = describe_file(file, reading, min_count, group=group)
    write_description(description, out)
    for note in description.notes:
        say(printable(f"{file}: {note}"))
    rows = ([column.name, column.kind, in_words(column)] for column in description.columns)
    show_table(["column", "kind", "what the description tells"], rows, text_columns=3)
    say(printable(f"It also tells {about_the_file(description)}. That is all.", 5000))
    for column in description.columns:
        if column.code is not None:
            text = (
                f"Column {column.name} has {column.code:.0f}, far from its other values. If that "
                f'means "not measured", add --missing {column.code:.0f}. The description leaves '
                "this out."
            )
            complain("warning", printable(text))
    say(f"Wrote {out}. Send it to whoever drafts the experiment.")


def _columns_of_a_time(text: str) -> tuple[str, ...]:
    names = tuple(text.split(":"))
    if len(names) not in (2, 3) or not all(names):
        raise UserError(
            "--survival takes two columns, as in days:died, or two dates and the event, as in "
            f"admitted:last_seen:died. It got {text!r}."
        )
    return names


def _reading(
    missing: list[str] | None,
    encoding: str | None,
    sheet: str | None,
    decimal: str | None,
    hidden_rows: str | None,
) -> "Reading":
    from fedpareto.data.tables.reading import Reading

    if decimal not in (None, ".", ","):
        raise UserError(f"--decimal should be . or , and not {decimal!r}.")
    try:
        b"x".decode(encoding or "utf-8", "replace")
    except LookupError:
        raise UserError("--encoding should name an encoding, such as utf-8 or cp1250.") from None
    if hidden_rows not in (None, "take", "leave"):
        raise UserError(f"--hidden-rows should be take or leave, and not {hidden_rows!r}.")
    return Reading(decimal, missing or [], encoding, sheet, hidden_rows=hidden_rows)


def check(
    experiment: ExperimentFile,
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Check only this site's table.")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The site's name, with --data; by default the file's.")
    ] = None,
    set_: Set = None,
    credentials: Annotated[
        Path | None, typer.Option(metavar="DIR", help="See that the file pins this site's key.")
    ] = None,
) -> None:
    """Validate; show who holds which objective, and the upload per round."""
    from fedpareto.core.settings.experiment import load_experiment
    from fedpareto.core.settings.export import warnings_for

    settings = load_experiment(experiment, set_ or [])
    for text in warnings_for(settings) if data is None else ():
        complain("warning", text)
    if data is not None:
        from fedpareto.checking.sites import check_site

        check_site(settings, data, name or data.stem)
    elif _has_files_elsewhere(settings):
        from fedpareto.checking.sites import check_apart

        check_apart(settings, experiment)
    else:
        from fedpareto.checking import experiment as checking

        checking.check(settings)
    if settings.data.is_own:
        from fedpareto.checking.agreement import show_code

        show_code(settings, credentials, name or (data.stem if data else None))


def _has_files_elsewhere(settings: "Experiment") -> bool:
    data = settings.data
    lacking = set(settings.client_names or ()) - set(data.files)
    return data.source == "table" and data.path is None and bool(lacking)
