"""A model together with the rows that it is tried on: a client's own sides, or one fold's rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fedpareto.core.errors import NotAgreed
from fedpareto.core.protocol.messages import AboutModel, Closing, Split, Which, WithFolds
from fedpareto.core.protocol.scores import Score
from fedpareto.data.rows import Rows
from fedpareto.training.client import Client
from fedpareto.training.round_store import PersonalModel

Model = AboutModel | PersonalModel


@dataclass(frozen=True)
class Trial:
    """Whatever is fitted for this trial may use the `client`'s training rows, and no others."""

    client: Client
    model: AboutModel
    sides: dict[Split, Rows]
    trains_personal_model: bool = True
    untrained: Collection[str] = ()

    def score(self, model: Model, rows: Rows) -> dict[str, Score]:
        scores = self.client.score(model, rows)
        return {name: score for name, score in scores.items() if name not in self.untrained}

    def models(self, closing: Closing | None) -> dict[Which, Model]:
        """Return the global model and the personal one, as far as there are any yet."""
        job = self.client.site.job
        models: dict[Which, Model] = {"global": self.model} if job.global_model else {}
        if job.fits_at_close and closing:
            models["personal"] = self.client.closing_evaluator.personal_model(self.model, closing)
        elif self.client.splits.lambdas and self.trains_personal_model:
            models["personal"] = self.client.personal_model(self.model)
        return models

    def model_in_use(self, closing: Closing | None) -> Model:
        return self.models(closing).get("personal", self.model)


def final_trial(client: Client, request: WithFolds) -> Trial:
    return Trial(client, request, client.splits.sides())


def fold_trials(client: Client, request: WithFolds, split: Split = "test") -> list[Trial]:
    """Try each of the site's folds on a model that has not seen it. Its rows count as `split`."""
    models = fold_models(client, request)
    folds = client.held_out_folds()
    is_own = len(models) == len(folds)  # else one model has seen none of this site's rows
    return [
        Trial(
            client=own,
            model=models[place if is_own else 0],
            sides={split: own.splits.test},
            trains_personal_model=is_own,
            untrained=request.untrained,
        )
        for place, own in enumerate(folds)
    ]


def judging_trials(client: Client, request: WithFolds) -> list[Trial]:
    """Return the trials that the test figures come from."""
    if client.site.job.cross_validated == "test":
        return fold_trials(client, request)
    return [final_trial(client, request)]


def fold_models(client: Client, request: WithFolds) -> Sequence[AboutModel]:
    if client.site.job.only_scores:
        return [request]
    parameters, buffers = request.fold_parameters, request.fold_buffers
    if parameters is None or buffers is None:
        raise NotAgreed("The request lacks the models of the job's folds.")
    pairs = zip(parameters, buffers, strict=True)
    return [request.model_copy(update={"parameters": p, "buffers": b}) for p, b in pairs]
