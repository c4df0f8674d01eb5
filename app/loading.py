"""A finished run, from its run folder or from a client's state folder."""

import os
from collections.abc import Callable, Collection
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray
from torch import Tensor, nn

from fedpareto.client.home import RUNS, SiteFolder
from fedpareto.core.errors import UserError, suggest
from fedpareto.core.imports import LIVE_OBJECT, resolve
from fedpareto.core.layout import ModelState
from fedpareto.core.names import client_folders
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.export import changed
from fedpareto.core.storage import blaming, read_json, read_tensors, unreadable
from fedpareto.core.stored_settings import read_stored
from fedpareto.core.task import Task
from fedpareto.data.public_examples import public_examples
from fedpareto.data.rows import FromDataset
from fedpareto.objectives.doubts import doubts_in_words
from fedpareto.server.folder import CLIENTS, EXPERIMENT, MODEL, SUMMARY, TASK, RunFolder
from fedpareto.training.models import MultiHead, build_model
from fedpareto.training.models.additive import refitted_model
from fedpareto.training.state import RECORD, StateFolder

if TYPE_CHECKING:
    import pandas

    from fedpareto.predicting.tables import Predictor


def load(
    path: str | os.PathLike[str], *, model: nn.Module | Callable[..., nn.Module] | None = None
) -> "Run":
    """Open a run folder, or a client's state folder at the run that finished last.

    This imports the run's `model.factory`, if it has one, so load only folders that you trust.

    Args:
        path: The `out` of a run, or the state folder of a client.
        model: For a run whose model was given as a Python object: that module again, or its
            factory. It is copied, and the copy gets the run's weights.

    Returns:
        The `Run`. Its models are read when they are first asked for.

    Raises:
        UserError: If the folder holds no finished run.
    """
    folder = Path(path)
    if (folder / RUNS).is_dir() and (stored := SiteFolder(folder).runs()):
        folder = list(stored.values())[-1].path
    if not (folder / MODEL).is_file():
        if (folder / RECORD).is_file() or (folder / EXPERIMENT).is_file():
            raise UserError(f"{folder} holds no model yet: it gets one when its run ends.")
        raise UserError(f"{folder} is no run folder or state folder.")
    if record := StateFolder(folder, "").record():
        experiment = Experiment(**record["settings"], base_dir=record["code_folder"])
    else:
        experiment = read_stored(folder)
    return Run(folder, experiment if model is None else changed(experiment, model=model))


class Run:
    """A finished run, as `run` and `load` return it: its results, its models and `predict`.

    Attributes:
        path: The run's folder.
        experiment: The `Experiment` that it ran.

    Example:
        run = fedpareto.load("runs/first")
        run.summary["global"]["sick"]["test"]["auc"]["pooled"]
        run.predict("new.csv")["predicted_sick"]
    """

    def __init__(self, path: Path, experiment: Experiment, keeps_alive: object = None) -> None:
        self.path = path.absolute()
        self.experiment = experiment
        self._job = ClientJob.of(experiment)
        self._scratch = keeps_alive
        record = StateFolder(path, "").record() or read_json(path / TASK)
        self._task = Task.model_validate(record["task"])
        self._owner: str | None = record.get("name")
        self._record = record
        self._clients: dict[str, Collection[str]] = (
            {self._owner: record["held"]}
            if self._owner
            else {name: client["labelled"] for name, client in record["clients"].items()}
        )

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json; empty for a state folder.

        Under "global" and "personal", the scores are nested by objective, by split, by metric, and
        then by "pooled", "mean", "std" and "worst". The last three are over clients.
        """
        return {} if self._owner else read_json(self.path / SUMMARY)

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, a dict for each round; empty for a state folder."""
        return RunFolder(self.path).history()

    def to_pandas(self) -> "pandas.DataFrame":
        """Return the summary's figures as a table. This needs pandas.

        There is a row for each `model`, `objective`, `split` and `metric`, baselines included.
        The figures are `pooled`, `mean`, `std` and `worst`, and with noise `low` and `high`.
        An analysis gives the rows of its `effects.csv`.
        """
        from fedpareto.report.frames import data_frame, rows_of

        if "analysis" in self.summary:
            return data_frame(self.summary["analysis"].get("effects", []))
        return data_frame(rows_of(self.summary))

    def __repr__(self) -> str:
        return f"<Run {self.path}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Show the results where IPython shows no HTML, as in a console or a notebook's diff."""
        from fedpareto.report.frames import summary_text

        printer.text(repr(self))
        if self.summary:
            printer.text("\n" + summary_text(self.summary, table=self._task.features is not None))

    def _repr_html_(self) -> str | None:
        from fedpareto.report.frames import summary_html

        return summary_html(self.summary, table=self._task.features is not None)

    @cached_property
    def model(self) -> nn.Module:
        """The global model, on the CPU and in evaluation mode.

        A built-in one maps encoded inputs (rows, ...) to a dict of raw outputs (rows, outputs) by
        objective. `predict` gives labels and units in their place.
        """
        if not self._job.global_model:
            raise UserError("This run's strategy trains no global model; name a client.")
        model = self._build(self._global_state())
        for objective, doubt in self._doubts.items():
            if doubt == "replaced by a constant" and isinstance(model, MultiHead):
                model.keep_only_bias(objective)
        return model

    def personal_model(self, client: str) -> nn.Module:
        """Return the personal model of the client with this name, in the form of `model`.

        Raises:
            UserError: If the run has no personal models, or this one is kept at its site.
        """
        if client not in self._clients:
            raise UserError(
                f"{self.path} has no client {client!r}.{suggest(client, self._clients)}"
            )
        if not self._job.personal:
            raise UserError("This run trained no personal models; add [personal] to get them.")
        folder = self.path if self._owner else client_folders(self.path / CLIENTS, [client])[client]
        state = StateFolder(folder, client)
        round = (state.record() or {}).get("personal_round")
        if round == 0:
            raise UserError(f"{client} took part in no round, so it has no personal model.")
        if round is None or (personal := state.personal(round)) is None:
            raise UserError(
                f"The personal model of {client} is not in {folder}. It is in that client's own "
                "state folder, once the run has finished."
            )
        _require_finite(personal.parameters, state.personal_path(round))
        if self._job.personal.kind == "refit":
            with blaming(state.personal_path(round)):
                return refitted_model(self._task, personal.parameters, personal.buffers)
        return self._build(ModelState(**vars(personal), frozen=self._global_state().frozen))

    def predict(
        self, rows: Any, client: str | None = None, *, force: bool = False
    ) -> dict[str, NDArray[Any]]:
        """Predict every objective, and return the columns that `fedpareto predict` adds.

        Args:
            rows: For a run on tables, a file or a pandas DataFrame. Otherwise a tensor of shape
                (rows, ...), or for your own model and data also a nest of tensors, or a dataset.
            client: Whose personal model to use. By default a run folder uses the global model,
                and a state folder its personal model if it has one.
            force: Go on even if a column of the table seems to be in another unit.

        Returns:
            An array of shape (rows,) for each column, by name. `predicted_NAME` is an objective's
            class, its number in the label's unit, or its risk of an event. Classes add
            `probability_NAME_CLASS`, and a time to an event adds `survival_NAME_TIME`. Your own
            objective gives the model's raw output, which may have more axes. A table's row
            without any feature gets None and NaN.
        """
        from fedpareto.predicting.inputs import predict_own

        predictor = self._predictor(client or self._default_client(), force=force)
        data, local = self.experiment.data, self.experiment.local
        own = data.source == "python" and self.experiment.model.factory is not None
        if not own or isinstance(rows, str | os.PathLike):
            return predictor.predict(rows)
        collate = partial(resolve, "data.collate", data.collate, Path(self.experiment.base_dir))
        size = local.eval_batch_size or local.batch_size
        return predict_own(predictor, rows, size, collate if data.collate else None)

    def _default_client(self) -> str | None:
        return self._owner if self._job.personal else None

    def _predictor(self, client: str | None, *, force: bool = False) -> "Predictor":
        from fedpareto.predicting.tables import Predictor

        if self.experiment.analysis is not None:
            raise UserError(f"{self.path} holds an analysis, which has tables and no model.")
        model = self.model if client is None else self.personal_model(client)
        shared = [spec.name for spec in self._task.objectives if not spec.unscaled]
        held = shared if client is None else self._clients[client]
        found = (self._record if self._owner else self.summary).get("thresholds", {})
        thresholds = {spec.name: spec.threshold for spec in self._task.objectives} | found.get(
            "global", {}
        )
        if client is not None:
            thresholds |= {name: p for name, p in found.get("personal", {}).items() if name in held}
        fallback = self.model if client is not None and self._job.global_model else None
        cautions = self._cautions(own=() if client is None else held)
        if not (held or shared):
            raise UserError(f"{' '.join(cautions)} Use a site's own model, with --client.")
        return Predictor(
            model=model,
            task=self._task,
            data=self.experiment.data,
            thresholds=thresholds,
            held=held,
            fallback=fallback,
            cautions=cautions,
            force=force,
        )

    @property
    def _doubts(self) -> dict[str, str]:
        return dict((self._record if self._owner else self.summary).get("doubts", {}))

    def _cautions(self, own: Collection[str]) -> list[str]:
        """Say what the global model cannot be trusted with, where it and no `own` model answers."""
        specs = [spec for spec in self._task.objectives if spec.name not in own]
        lacking = [
            f"There is no shared model for {spec.name}, so it is not predicted."
            for spec in specs
            if spec.unscaled
        ]
        doubts = {name: doubt for name, doubt in self._doubts.items() if name not in own}
        return [*lacking, *doubts_in_words(doubts)]

    def _global_state(self) -> ModelState:
        try:
            state = self._task.layout.flatten(read_tensors(self.path / MODEL)[0])
        except ValueError as error:
            raise UserError(f"{self.path / MODEL} is not this run's model: {error}.") from error
        _require_finite(state.parameters, self.path / MODEL)
        return state

    def _build(self, state: ModelState) -> nn.Module:
        reference, folder = self.experiment.model.factory, Path(self.experiment.base_dir)
        if reference == LIVE_OBJECT:
            raise UserError("This run's model was a Python object; use load(path, model=...).")
        model = build_model(
            self.experiment, self._task, resolve("model.factory", reference, folder)
        )
        self._task.layout.require_local(model)
        try:
            self._task.layout.load(model, state)
        except RuntimeError as error:
            raise UserError(f"model.factory no longer builds this run's model: {error}") from error
        return model.cpu().eval()


def _require_finite(parameters: Tensor, file: Path) -> None:
    if not parameters.isfinite().all():
        raise unreadable(file, ValueError("it holds numbers that are not finite"))


def predict_file(
    path: Path, file: Path, out: Path, client: str | None, *, use_global: bool, force: bool = False
) -> str:
    """Write a table's rows with their predictions, and say which model made them."""
    if use_global and client:
        raise UserError("Give either --client or --global, and not both.")
    predictor, name = choose_model(load(path), client, use_global=use_global, force=force)
    predictor.annotate(file, out)
    return name


def examples_of(experiment: Experiment) -> FromDataset | None:
    """Import a run's public examples, unless they were Python objects that only it had."""
    data = experiment.data
    folder = Path(experiment.base_dir)
    if data.public_examples in (None, LIVE_OBJECT) or data.collate == LIVE_OBJECT:
        return None
    function = resolve("data.public_examples", data.public_examples, folder)
    return public_examples(function, resolve("data.collate", data.collate, folder))


def choose_model(
    run: Run, client: str | None, *, use_global: bool = False, force: bool = False
) -> tuple["Predictor", str]:
    """Return the model that a command uses, and its name in words."""
    client = None if use_global else client or run._default_client()
    name = f"the personal model of {client}" if client else "the global model"
    which = f" from run {run.path.name}" * (run._owner is not None and run.path.parent.name == RUNS)
    return run._predictor(client, force=force), name + which
