"""The command line. Each command imports what it needs when it runs, so that --help is quick."""

import io
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from fedpareto.backends.stopping import Stopped, stop_on_signals
from fedpareto.core.errors import FedparetoError
from fedpareto.report.terminal import complain, say, speaking

from . import credentials, deploying, judging, preparing, site, studying, training


class _Command(TyperCommand):
    def get_help(self, ctx: Any) -> str:
        """Typer escapes brackets for rich, also in help that rich does not print."""
        return super().get_help(ctx).replace("\\[", "[")


app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (
    training.demo,
    preparing.describe,
    preparing.init,
    preparing.check,
    training.run,
    training.predict,
    judging.evaluate,
    judging.export,
    credentials.provision,
    credentials.enrol,
    deploying.server,
    site.client,
    site.runs,
    studying.compare,
    studying.front,
    studying.pick,
    studying.search,
    studying.report,
):
    app.command(cls=_Command)(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        from fedpareto.core.release import release

        say(f"fedpareto {release()}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the release.")
    ] = False,
) -> None:
    """Federated learning with several objectives at once. Start with `fedpareto demo`."""


def main() -> None:
    stop_on_signals(signal.SIGINT, signal.SIGTERM)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with speaking():
            app(prog_name="fedpareto")
    except FedparetoError as error:
        complain("error", str(error))
        sys.exit(error.exit_status)
    except OSError as error:
        complain("error", str(error))
        sys.exit(1)
    except Stopped as stop:
        sys.exit(stop.exit_status)
