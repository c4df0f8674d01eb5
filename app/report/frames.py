"""Results for a notebook: as a DataFrame, and as a small table in HTML or in text."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jinja2

from fedpareto.core.errors import UserError, printable

from .outcome import (
    MODELS,
    delta_m_notes,
    figure_columns,
    headlines,
    privacy_notes,
    results,
    rule_notes,
    sentence,
)

if TYPE_CHECKING:
    import pandas

_TABLE = """
<div>{% for text in sentences %}<p>{{ text }}</p>{% endfor %}
<table><thead><tr>{% for title in header %}<th>{{ title }}</th>{% endfor %}</tr></thead><tbody>
{% for row in rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}
</tbody></table></div>
"""


def data_frame(rows: Iterable[Mapping[str, Any]]) -> "pandas.DataFrame":
    try:
        import pandas
    except ImportError as error:
        raise UserError("to_pandas needs pandas. Install it with: pip install pandas") from error
    return pandas.DataFrame(list(rows))


def rows_of(summary: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Give a row for each model, objective, split and metric. Baselines count as models."""
    models = {name: summary.get(name, {}) for name in MODELS} | summary.get("baselines", {})
    return [
        {"model": model, "objective": own.objective, "split": own.split, "metric": own.metric}
        | dict(own.figures)
        for model, figures in models.items()
        for own in results({"global": figures})
    ]


def table_html(
    sentences: Iterable[str], header: Sequence[str], rows: Iterable[Sequence[str]]
) -> str:
    template = jinja2.Environment(autoescape=True).from_string(_TABLE)
    return template.render(sentences=sentences, header=header, rows=rows)


def summary_html(summary: Mapping[str, Any], *, table: bool) -> str | None:
    if not summary:
        return None
    return table_html(*_overview(summary, table=table))


def summary_text(summary: Mapping[str, Any], *, table: bool) -> str:
    sentences, header, rows = _overview(summary, table=table)
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = list(sentences)
    for row in [header, *rows]:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(printable(line, len(line)) for line in lines)


def _overview(
    summary: Mapping[str, Any], *, table: bool
) -> tuple[list[str], list[str], list[list[str]]]:
    """Return a run's sentences, and the header and the rows of its main figures."""
    top = headlines(results(summary), table=table)
    columns = figure_columns(top)
    rows = [[own.model, own.objective, own.measure, *own.cells(columns)] for own in top]
    notes = [*delta_m_notes(summary), *rule_notes(summary), *privacy_notes(summary)]
    warnings = [f"Warning: {text}" for text in summary["warnings"]]
    header = ["model", "objective", "metric", *columns.values()]
    return [sentence(summary), *notes, *warnings], header, rows
