"""Trying the user's model and losses before they train row by row.

A trial can only refuse. The guarantee rests on `PerRow`, which keeps the real rows apart whatever
a trial has shown.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.errors import DataError, UserError, blamed_on
from fedpareto.core.layout import ModelState
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.seeds import generator, torch_seeded
from fedpareto.core.torch_private import is_batch_norm, tree_leaves, tree_map_only
from fedpareto.data.reader import Reader
from fedpareto.data.rows import FromDataset, Rows, Store, whole
from fedpareto.objectives.losses import ROW_LOSSES, prediction_of
from fedpareto.training.engine.row_means import HALF_ROUNDING, ROUNDING, TensorMeter
from fedpareto.training.engine.runtime import ModelRuntime
from fedpareto.training.failures import failing_here

from .class_weights import ClassWeights
from .made_up import ROWS, drawn_batches, plain_batch, row_of, varied_batches
from .no_chance import NoChance
from .paths import GradientPath, choose_path
from .per_row import Batch, PerRow, watch_state

MOST_BATCHES = 16
"""So many batches are tried of the public examples, and of the real rows."""
CPU_ROUNDING = 1e-4
GIVE_EXAMPLES = "give a few items that anybody may see, as data.public_examples"
MAY_BE_A_MASK = (
    " If the loss is a mean under a mask of 0 and 1, make that mask a bool tensor, or "
    f"{GIVE_EXAMPLES}."
)


def may_be_ragged(job: ClientJob) -> bool:
    """Whether a user's items may differ in shape, so that any one's shape would tell of it."""
    own = job.data.collate is not None or job.local.batch_size == 1
    return job.data.source == "python" and own


@dataclass(frozen=True)
class Findings:
    """The parameters that each objective reaches, and the way to each row's gradient."""

    reach: dict[str, list[int]]
    path: GradientPath
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Sample:
    """A batch, and each of its rows as a batch of its own."""

    batch: Any
    rows: list[Any]


class PrivateTrial:
    """Tries a model on public rows: the user's examples, and rows that are made up.

    None can be made up for ragged items. Every parameter then counts as reached. What the real rows
    show stays in a site's log, for the server chooses the weights on which they are tried.
    """

    def __init__(
        self, runtime: ModelRuntime, initial: ModelState, objectives: Sequence[str]
    ) -> None:
        self._runtime = runtime
        self._initial = initial
        self._objectives = objectives
        # From weights of 0 all rows have one loss, and a teacher that equals its student stays so.
        with torch_seeded("nudge"):
            self._nudged = initial.parameters + 0.02 * torch.randn_like(initial.parameters)

    def run(self, rows: Rows, examples: FromDataset | None, reader: Reader) -> Findings:
        """Return what the public rows show, or raise UserError."""
        runtime = self._runtime
        runtime.forget_replicas()  # the real rows may have left their marks
        self._require_supported()
        ragged = may_be_ragged(runtime.job)
        every = list(range(len(runtime.layout.parameters.slots)))
        findings = Findings(dict.fromkeys(self._objectives, every), GradientPath())
        if not self._objectives:
            return findings
        with torch_seeded("private trial"), torch.enable_grad():
            if examples is not None:
                with blamed_on("A trial on data.public_examples", DataError):
                    self._try_rows(whole(examples, len(examples.dataset)))
            if not ragged:
                with blamed_on("A trial on made-up rows", DataError):
                    findings = self._try_made_up(rows.store, examples)
            elif examples is None and reader == "site":
                findings.warnings.append(
                    "no rows can be made up for its items, so only its own log can say if a loss "
                    f"is not a mean over rows. To have such a loss refused, {GIVE_EXAMPLES}."
                )
            elif examples is None:
                with blamed_on("A trial on the first item", DataError):
                    self._try_like_first_item(rows.store)
            if runtime.has_users_code:
                trial = "A trial on this site's rows"
                with failing_here(trial, noisy=reader != "check"), blamed_on(trial, DataError):
                    self._try_rows(rows)
        runtime.forget_replicas()
        return findings

    def _try_like_first_item(self, store: Store) -> None:
        """On one machine the rows' owner is the server, so one item may lend its shape."""
        item = store.take(torch.zeros(1, dtype=torch.int64))
        self._try_rows(whole(store, 1))
        is_one_row = (
            isinstance(leaf, Tensor) and leaf.shape[:1] == (1,) for leaf in tree_leaves(item)
        )
        if all(is_one_row) and not self._runtime.takes_single_items(store):
            runs = partial(self._runs, self._runtime.on_cpu())
            self._try_variations(
                plain_batch(store.take(torch.zeros(ROWS, dtype=torch.int64)), runs)
            )

    def _try_variations(self, plain: Any, examples: FromDataset | None = None) -> None:
        on_cpu = self._runtime.on_cpu()  # on a card, a class out of range would end the process
        runs = partial(self._runs, on_cpu)
        batches = varied_batches(plain, runs) if examples is None else drawn_batches(examples, runs)
        for batch in batches:
            sample = _sample_of(batch)
            try:
                self._require_means(on_cpu, sample, is_made_up=examples is None)
            except UserError:
                raise
            except Exception:  # the user's code need not take every value that is made up
                continue

    def _try_rows(self, rows: Rows) -> None:
        for sample in self._samples(rows):
            self._require_still(sample.rows[0])
            self._require_means(self._runtime, sample)

    def _samples(self, rows: Rows) -> Iterator[Sample]:
        size = 1 if self._runtime.takes_single_items(rows.store) else ROWS
        order = generator("private trial").permutation(rows.index)[: size * MOST_BATCHES]

        def take(index: Tensor) -> Any:
            return self._runtime.to_device(rows.store.take(index))

        for index in torch.from_numpy(order).split(size) if len(order) else ():
            yield Sample(take(index), [take(row) for row in index.split(1)])

    def _try_made_up(self, store: Store, examples: FromDataset | None) -> Findings:
        runtime = self._runtime
        if examples is None:
            runs = partial(self._runs, runtime.on_cpu())
            plain = plain_batch(store.take(torch.zeros(ROWS, dtype=torch.int64)), runs)
        else:
            plain = examples.take(torch.arange(ROWS) % len(examples.dataset))
        labels = {name: torch.arange(ROWS) % 2.0 for name in self._objectives}
        batch = runtime.to_device(Batch(plain, labels))
        try:
            self._require_still(batch.items)
            per_row = PerRow(runtime, store, self._initial)
            reach = {name: per_row.reach(batch, name) for name in self._objectives}
            weights = dict.fromkeys(self._objectives, 1.0)
            path = choose_path(runtime, store, self._initial, made_up=batch, weights=weights)
        except Exception as error:
            if examples is None and isinstance(store, FromDataset):
                error.add_note(f"If your code needs rows like the real ones, {GIVE_EXAMPLES}.")
            raise
        if runtime.has_users_code:
            self._require_means(runtime, _sample_of(batch.items), is_made_up=examples is None)
            self._try_variations(plain, examples)
        return Findings(reach, path)

    def _require_supported(self) -> None:
        runtime = self._runtime
        module = runtime.load(None, self._initial.buffers, training=True).module
        for name, part in module.named_modules():
            if is_batch_norm(part) and part.training:
                raise UserError(
                    f"The model's {name} is a BatchNorm, which mixes rows, so privacy.epsilon "
                    "cannot bound what one row does. Use GroupNorm or LayerNorm."
                )
        if not runtime.layout.parameters.uniform:
            raise UserError("privacy.epsilon needs parameters that are all float32 or all float64.")
        for name in self._objectives:
            if name in runtime.custom and runtime.custom[name].penalty:
                raise UserError(
                    f"privacy.epsilon does not take the penalty of {name}. Use local.weight_decay."
                )

    def _require_still(self, batch: Any) -> None:
        """Refuse a model that learns in its forward pass, where no clipping or noise reaches."""
        runtime = self._runtime
        if runtime.job.model.factory is None:
            return
        replica = runtime.load(self._nudged, self._initial.buffers, training=True)
        watch = watch_state(replica)
        self._losses(runtime, batch)
        name = watch.first_changed()
        if name:
            raise UserError(
                f"The model's forward pass changes {name}, and with privacy.epsilon only "
                "clipped gradients may change a model. Put that layer in eval(), or use "
                "one that keeps no state."
            )

    def _require_means(
        self, runtime: ModelRuntime, sample: Sample, *, is_made_up: bool = False
    ) -> None:
        """Hold each loss on a batch against its rows' own, in both of the model's modes."""
        hint = MAY_BE_A_MASK if is_made_up and runtime.job.data.source == "python" else ""
        for training in (False, True):
            replica = runtime.load(self._nudged, self._initial.buffers, training=training)
            with runtime.keeping_frozen(replica.module), NoChance():
                with ClassWeights() as weights, TensorMeter() as meter:
                    together = self._losses(runtime, sample.batch)
                again = self._losses(runtime, sample.batch)
                by_row = np.array([self._losses(runtime, row) for row in sample.rows])
            if weights.seen:
                raise _not_a_mean("A loss has class weights, which cancel out on a single row")
            if not np.allclose(together, again, rtol=1e-5, atol=0, equal_nan=True):
                continue  # it draws random numbers in some other way
            rounding = CPU_ROUNDING if runtime.device.type == "cpu" else ROUNDING
            rounding = HALF_ROUNDING if meter.saw_half else rounding
            for name, loss, own in zip(self._objectives, together, by_row.T, strict=True):
                if not _is_mean(loss, own, rounding):
                    raise _not_a_mean(
                        f"The loss of {name} on a batch is not the mean of its rows' losses, so "
                        "the model or the loss couples rows",
                        hint,
                    )

    def _runs(self, runtime: ModelRuntime, batch: Any) -> bool:
        runtime.load(self._nudged, self._initial.buffers, training=False)
        try:
            self._losses(runtime, batch)
        except Exception:  # each model refuses a value in its own way
            return False
        return True

    def _losses(self, runtime: ModelRuntime, batch: Any) -> list[float]:
        """Return each objective's loss. A built-in one is tried on labels of 0."""
        batch = _copied(batch)
        args, kwargs = runtime.call(batch, self._objectives)
        output = runtime.replica.module(*args, **kwargs)
        losses = []
        for name in self._objectives:
            if name in runtime.custom:
                loss = runtime.custom[name].loss(output, batch)
            else:
                prediction = prediction_of(output, name)
                row_loss = ROW_LOSSES[runtime.task.specs[name].kind]
                loss = row_loss(prediction, prediction.new_zeros(len(prediction))).mean()
            losses.append(torch.as_tensor(loss).item())
        return losses


def _is_mean(together: float, by_row: Any, rounding: float) -> bool:
    """A row without a label has a loss of NaN or 0, and the mean may leave it out or not."""
    losses = np.nan_to_num(by_row, nan=0, posinf=math.inf, neginf=math.inf)
    if not (math.isfinite(together) and np.isfinite(losses).all()):
        return True
    counts = range(max(int(np.count_nonzero(losses)), 1), len(losses) + 1)
    slack = rounding * abs(losses).sum() + 1e-6
    return any(abs(together * count - losses.sum()) <= slack for count in counts)


def _not_a_mean(cause: str, hint: str = "") -> UserError:
    return UserError(
        f"{cause}. With privacy.epsilon each row is taken by itself. For class weights, or a mean "
        'over tokens, use reduction="none", work out each row\'s own loss, and take their mean.'
        + hint
    )


def _sample_of(batch: Any) -> Sample:
    return Sample(batch, [row_of(batch, at) for at in range(ROWS)])


def _copied(batch: Any) -> Any:
    """The user's code may write to its inputs."""
    return tree_map_only(Tensor, torch.clone, batch)
