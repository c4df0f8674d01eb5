"""What the terminal shows when a run has ended."""

from pathlib import Path

from fedpareto.core.errors import printable
from fedpareto.core.storage import read_json
from fedpareto.server.folder import SUMMARY
from fedpareto.server.summary import absences_in_words

from .outcome import delta_m_notes, headlines, privacy_notes, results, rule_notes, sentence
from .tabulation import on_tables
from .terminal import say, show_summary, show_table
from .worth import Worth, read_worth

MOST_LINES = 20
"""A longer table of sites is left to the report."""


def show_conclusion(folder: Path) -> None:
    summary = read_json(folder / SUMMARY)
    if "analysis" in summary:
        from .analysis import show_analysis

        show_analysis(folder, summary)
        return
    if absences := absences_in_words(summary):
        say(f"\nNot every site took part throughout: {absences}")
    if worth := read_worth(folder, summary):
        _show_worth(worth)
        say(sentence(summary))
    else:
        show_summary(summary, headlines(results(summary), table=on_tables(folder)))
    for note in (*delta_m_notes(summary), *rule_notes(summary), *privacy_notes(summary)):
        say(printable(note))


def _show_worth(worth: Worth) -> None:
    answer = worth.answer
    say(f"\nWas it worth it? {answer.word}: {printable(answer.reason)}\n{answer.advice}")
    show_table(*worth.label_table(), text_columns=2)
    header, rows = worth.site_table()
    if 0 < len(rows) <= MOST_LINES:
        show_table(header, rows, text_columns=2)
    if useless := [label.label for label in worth.labels if label.useless]:
        say(printable(f"No better than a constant: {', '.join(useless)}."))
    for text in worth.discrepancies():
        say(printable(text))
    for _, title, entries in worth.groups():
        say(title + (":" if entries else "."))
        for entry in entries:
            say(f"  {printable(entry)}")
