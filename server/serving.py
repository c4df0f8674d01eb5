"""Opening a run, or taking it up again, and handing it to the loop."""

import logging
from collections.abc import Iterator, Sequence

from fedpareto.core.callback import Callback
from fedpareto.core.errors import UserError
from fedpareto.core.protocol.nodes import NamedNodes
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.export import warnings_for
from fedpareto.core.settings.private import opening_conflicts
from fedpareto.federation.exchange import Nodes
from fedpareto.federation.federation import Federation, warnings_of
from fedpareto.federation.rounds import Rounds
from fedpareto.federation.statistics import sum_statistics

from .callbacks import TensorBoard
from .checkpoint import Checkpoint, Checkpoints
from .diagnostics import RunDiagnostics
from .folder import SCORES, RunFolder
from .hosting import Hosting
from .loop import Loop
from .review import ResultReview
from .selection import KeepBest
from .waiting import Waiting

log = logging.getLogger(__name__)


def serve(
    experiment: Experiment,
    grid: Nodes,
    folder: RunFolder,
    callbacks: Sequence[Callback] = (),
    *,
    hosting: Hosting | None = None,
    real_sites: bool = False,
) -> None:
    """Run the experiment, or the rest of it, and leave its outcome in the folder.

    The server waits for `real_sites` as long as it takes.
    """
    hosting = hosting or Hosting()
    simulated = hosting.is_simulated
    checkpoints = Checkpoints(folder)
    saved = checkpoints.load(experiment)
    if saved is None or not simulated:
        for conflict in opening_conflicts(experiment, simulated=simulated, real_sites=real_sites):
            raise UserError(conflict)
    warnings = warnings_of(grid)
    warnings.keep(saved.warnings if saved else ())
    warnings.add(*warnings_for(experiment))
    if experiment.tensorboard:
        callbacks = [*callbacks, TensorBoard(folder.path)]

    played = saved.state.round if saved else 0
    was_finished = played == experiment.rounds and folder.summary().get("status") == "finished"
    if was_finished:
        log.info(
            "All %d rounds are played; raise rounds for more. Clients that come within %g s "
            "are handed the final model.",
            experiment.rounds,
            experiment.timeout,
        )
    journal = hosting.journal(folder)
    journal.require_ahead(played)

    if saved is None and real_sites and experiment.model.is_additive and experiment.rounds:
        journal.fix(0, "opening", ())  # so the folder stays, whatever ends the opening
    setup = saved.setup if saved else None
    federation = Federation(experiment, grid, folder.run, warnings, setup=setup)
    federation.needs_everyone = experiment.needs_everyone and not (simulated or was_finished)
    rounds = hosting.rounds(federation, journal)
    sum_statistics(federation, journal)
    if saved:
        warnings.add(*_jump_in_schedule(rounds, folder.planned_rounds, played))

    first = federation.setup.first_state()
    Loop(
        rounds=rounds,
        start=saved or Checkpoint(federation.setup, first, first),
        folder=folder,
        checkpoints=checkpoints,
        callbacks=_all_callbacks(rounds, folder, callbacks),
        hosting=hosting,
        waiting=Waiting(federation, patient=real_sites and not was_finished),
        code_from_server=real_sites and not isinstance(grid, NamedNodes),
    ).run()
    if isinstance(grid, NamedNodes):
        grid.conclude("the run has finished.")


def _jump_in_schedule(rounds: Rounds, planned: int | None, played: int) -> Iterator[str]:
    now = rounds.experiment.rounds
    setting = rounds.algorithm.paced_by()
    if setting and planned and planned != now:
        yield (
            f"With {setting}, each round depends on how many there are. Going from {planned} to "
            f"{now} makes a jump at round {played + 1}, so this run differs from one that had "
            f"{now} rounds from its start."
        )


def _all_callbacks(rounds: Rounds, folder: RunFolder, given: Sequence[Callback]) -> list[Callback]:
    experiment = rounds.experiment
    setup = rounds.federation.setup
    callbacks = rounds.algorithm.callbacks(setup)
    if experiment.analysis is None:
        review = ResultReview(experiment, setup.task, folder.path / SCORES)
        callbacks = [RunDiagnostics(setup), *callbacks, review]
    if experiment.keep == "best" or experiment.patience:
        callbacks.append(KeepBest(experiment.keep == "best", experiment.patience))
    return [*callbacks, *given]
