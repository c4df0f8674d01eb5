"""Files in the JSON layout of the LEAF benchmark (Caldas et al., 2018): one client per user."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, FiniteFloat, ValidationError

from fedpareto.core.errors import DataError, UserError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.schema import Schema
from fedpareto.core.seeds import generator
from fedpareto.core.spelling import rank, tidy
from fedpareto.data.partitions import split
from fedpareto.data.rows import ClientData, Rows, labelled_store, whole
from fedpareto.objectives.kinds import classifier_spec

from .base import Access, FixedSchema

FEMNIST_PIXELS = 784
Samples = tuple[NDArray[Any], list[str]]


class _User(BaseModel):
    x: list[list[FiniteFloat]]
    y: list[FiniteFloat | str | tuple[FiniteFloat]]


class _File(BaseModel):
    user_data: dict[str, _User]


class Leaf(FixedSchema):
    """Reads one file, a folder of files, or a folder with `train` and `test` inside."""

    def __init__(self, job: ClientJob, access: Access) -> None:
        super().__init__(job, access)
        path = access.file_of()
        self._train = _read(path / "train" if (path / "train").is_dir() else path)
        self._test = _read(path / "test") if (path / "test").is_dir() else None
        self._users = sorted(self._train)
        everyone = [*self._train.values(), *(self._test or {}).values()]
        widths = {x.shape[1] for x, _ in everyone}
        classes = sorted({label for _, y in everyone for label in y}, key=rank)
        if len(widths) != 1 or len(classes) < 2:
            raise DataError(f"{path} needs rows of one length, and at least two classes.")
        self._codes = {label: code for code, label in enumerate(classes)}
        self._schema = Schema(
            input_shape=(1, 28, 28) if widths == {FEMNIST_PIXELS} else tuple(widths),
            objectives=[classifier_spec("label", classes)],
        )

    def clients(self) -> int:
        return len(self._users)

    def schema(self, name: str) -> Schema:
        if len(self._places) > len(self._users):
            raise UserError(f"data.clients can be at most {len(self._users)}: one for each user.")
        return self._schema

    def load(self, name: str, schema: Schema) -> ClientData:
        user = self._users[self.place_of(name)]
        rows = self._rows(self._train[user])
        warnings = self._about_unseen_users() if self.place_of(name) == 0 else []
        if self._test and user in self._test:
            return ClientData(rows, self._rows(self._test[user]), warnings)
        fraction = 0 if self._test else self.job.data.test_fraction
        train, test = split(len(rows), fraction, generator(self.job.seed, "split", user))
        return ClientData(rows.subset(train), rows.subset(test), warnings)

    def _about_unseen_users(self) -> list[str]:
        """LEAF can split by user, which leaves the test users with nothing to train on."""
        test = self._test or {}
        unseen = sum(user not in self._train for user in test)
        text = (
            f"{unseen} of the {len(test)} users in the test folder have no training rows, so they "
            "are no clients and are not evaluated. Split the data by sample, not by user."
        )
        return [text] * bool(unseen)

    def _rows(self, samples: Samples) -> Rows:
        x, y = samples
        labels = {"label": np.array([self._codes[label] for label in y])}
        return whole(labelled_store(x.reshape(-1, *self._schema.input_shape), labels), len(y))


def _read(path: Path) -> dict[str, Samples]:
    users: dict[str, Samples] = {}
    for file in sorted(path.glob("*.json")) if path.is_dir() else [path]:
        for user, samples in _parse(file):
            if user in users:
                raise DataError(f"{file}: user {user} is also in another file of that folder.")
            if len(samples.x) != len(samples.y) or len(set(map(len, samples.x))) > 1:
                raise DataError(f"{file}: user {user} needs rows of one length, each with a label.")
            if samples.y:
                labels = [tidy(str(y[0] if isinstance(y, tuple) else y)) for y in samples.y]
                users[user] = np.array(samples.x, np.float32), labels
    if not users:
        raise DataError(f"{path} holds no users in LEAF's JSON layout.")
    return users


def _parse(file: Path) -> Iterable[tuple[str, _User]]:
    try:
        return _File.model_validate_json(file.read_text(encoding="utf-8-sig")).user_data.items()
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"][:5])) or "the top"
        raise DataError(f"{file} is not in LEAF's layout, at {place}: {first['msg']}.") from error
    except (OSError, UnicodeError) as error:
        raise DataError(f"Cannot read {file} as JSON in UTF-8: {error}") from error
