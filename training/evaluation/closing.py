"""What a site works out at the end of a run: its offsets or refit, baselines and gain."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import nn

from fedpareto.core.protocol.messages import (
    AboutModel,
    Closing,
    Residuals,
    Split,
    Which,
)
from fedpareto.core.protocol.scores import Score
from fedpareto.core.schema import ObjectiveSpec
from fedpareto.data.rows import Rows
from fedpareto.objectives.arrays import Floats
from fedpareto.objectives.gains import Paired
from fedpareto.objectives.kinds import has_labels
from fedpareto.objectives.offsets import offsets, residual_sums
from fedpareto.objectives.scores import score_of
from fedpareto.training.additive.refit import refitted
from fedpareto.training.additive.rows import through
from fedpareto.training.engine.runtime import ModelRuntime
from fedpareto.training.models import MultiHead
from fedpareto.training.models.additive import refitted_model
from fedpareto.training.round_store import PersonalModel
from fedpareto.training.splits import ClientSplits

from .alone import Alone
from .scoring import outputs_of


@dataclass(frozen=True)
class ClosingEvaluator:
    """One client's closing sums and fits. They cover the built-in objectives that it holds."""

    runtime: ModelRuntime
    splits: ClientSplits
    _refits: dict[bytes, PersonalModel] = field(default_factory=dict)

    def residuals(self, model: AboutModel) -> Residuals:
        sums = {
            spec.name: residual_sums(spec, *self._on_training(model, spec))
            for spec in self._specs()
        }
        return Residuals(sums=sums)

    def personal_model(self, model: AboutModel, closing: Closing) -> PersonalModel:
        """Work the job's personal model out from the final global one."""
        if not self._refitting:
            return self._with_offsets(model, closing)
        key = model.parameters.numpy().tobytes()
        if key not in self._refits:  # it is scored and stored, and is slow to fit
            self._refits.clear()
            self._refits[key] = refitted(self.runtime.task, self.splits, model.parameters)
        return self._refits[key]

    def is_refit(self, model: AboutModel | PersonalModel) -> bool:
        """A refit has more parameters than the run's model, so the runtime cannot hold it."""
        return self._refitting and isinstance(model, PersonalModel)

    def scores(self, model: AboutModel | PersonalModel, rows: Rows) -> dict[str, Score]:
        """Score a model on each objective that some of the rows have a label for."""
        found = {}
        for spec in self._specs():
            labelled = rows.labelled([spec.name])
            if len(labelled):
                outputs = self._outputs(model, labelled, spec.name)
                found[spec.name] = score_of(spec, outputs, _labels(labelled, spec))
        return {name: score for name, score in found.items() if score}

    @property
    def _refitting(self) -> bool:
        personal = self.runtime.job.personal
        return personal is not None and personal.kind == "refit"

    def _outputs(self, model: AboutModel | PersonalModel, rows: Rows, objective: str) -> Floats:
        if not self.is_refit(model):
            return outputs_of(self.runtime, model.parameters, model.buffers, rows, objective)
        module = refitted_model(self.runtime.task, model.parameters, model.buffers)
        head = module.heads[module.objectives.index(objective)]
        return through(nn.Sequential(module.trunk, head), rows).double().numpy()

    def _with_offsets(self, model: AboutModel, closing: Closing) -> PersonalModel:
        """Return the global model with this site's offsets added to its heads' biases."""
        segment, module = self.runtime.layout.parameters, self.runtime.replica.module
        assert isinstance(module, MultiHead)
        tensors = segment.unpack(parameters := model.parameters.clone())
        for spec in self._specs():
            prior = closing.priors.get(spec.name)
            if prior and len(self.splits.by_objective[spec.name]):
                shifts = offsets(spec, *self._on_training(model, spec), prior)
                tensors[module.bias_of(spec.name)] += torch.from_numpy(shifts)
        return PersonalModel(parameters, model.buffers)

    def baselines(
        self, sides: Mapping[Split, Rows], closing: Closing, wanted: Sequence[str]
    ) -> Iterator[tuple[tuple[Which, str, Split], Score]]:
        for spec in self._specs():
            for which, predict in self._baselines(spec, closing, wanted).items():
                for split, rows in sides.items():
                    labelled = rows.labelled([spec.name])
                    if len(labelled):
                        score = score_of(spec, predict(labelled), _labels(labelled, spec))
                        assert score is not None
                        yield (which, spec.name, split), score

    def paired(
        self, shared: AboutModel | PersonalModel, rows: Rows
    ) -> Iterator[tuple[str, Paired]]:
        """Yield each objective's outputs for some rows, by the run's model and by `alone`."""
        for spec in self._specs():
            labelled = rows.labelled([spec.name])
            alone = self._alone[spec.name]
            if alone and len(labelled):
                outputs = self._outputs(shared, labelled, spec.name)
                labels = _labels(labelled, spec)
                yield spec.name, Paired(outputs, alone(labelled), labels, labelled.people)

    def _baselines(
        self, spec: ObjectiveSpec, closing: Closing, wanted: Sequence[str]
    ) -> dict[Which, Callable[[Rows], Floats]]:
        """Return each wanted baseline, as a function from rows to a head's outputs."""
        baselines: dict[Which, Callable[[Rows], Floats]] = {}
        constant = closing.constants.get(spec.name)
        if "constant" in wanted and constant:
            baselines["constant"] = lambda rows: np.tile(constant, (len(rows), 1))
        alone = self._alone[spec.name] if "alone" in wanted else None
        if alone:
            baselines["alone"] = alone
        return baselines

    @cached_property
    def _alone(self) -> dict[str, Callable[[Rows], Floats] | None]:
        alone = Alone(self.runtime.task.features, self.splits.train)
        return {spec.name: alone.fit(spec) for spec in self._specs()}

    def _specs(self) -> Iterator[ObjectiveSpec]:
        specs = (self.runtime.task.specs[name] for name in self.splits.objectives)
        return (spec for spec in specs if has_labels(spec))

    def _on_training(self, model: AboutModel, spec: ObjectiveSpec) -> tuple[Floats, Floats]:
        rows = self.splits.by_objective[spec.name]
        return self._outputs(model, rows, spec.name), _labels(rows, spec)


def _labels(rows: Rows, spec: ObjectiveSpec) -> Floats:
    return rows.labels(spec.name)[rows.index].astype(np.float64)
