"""What some clients hold, as far as the plan of a round goes by it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedpareto.data.rows import Index

Flags = NDArray[np.bool_]
Floats = NDArray[np.float64]
Reach = Mapping[str, Sequence[int]]
"""The parameter tensors in each objective's autograd graph."""


@dataclass(frozen=True, kw_only=True)
class Holdings:
    """Each array has a row for each client.

    Attributes:
        objectives: All of the task's, in its order.
        coverage: The share of a client's training rows that have each objective's label. It is 0
            where the client does not hold that objective.
        candidates: Which of the job's values of Ditto's lambda a client chooses among.
        objective_groups: A number that is the same for clients with the same objectives.
        coverage_groups: The same, for clients with the same coverage.
    """

    objectives: Sequence[str]
    reach: Reach
    coverage: Floats
    candidates: Flags
    objective_groups: Index
    coverage_groups: Index

    @classmethod
    def of(
        cls, objectives: Sequence[str], *, reach: Reach, coverage: Floats, candidates: Flags
    ) -> Self:
        return cls(
            objectives=objectives,
            reach=reach,
            coverage=coverage,
            candidates=candidates,
            objective_groups=_group_equal_rows(coverage > 0),
            coverage_groups=_group_equal_rows(coverage),
        )

    def __len__(self) -> int:
        return len(self.coverage)

    def __getitem__(self, clients: Index) -> Self:
        return replace(
            self,
            coverage=self.coverage[clients],
            candidates=self.candidates[clients],
            objective_groups=self.objective_groups[clients],
            coverage_groups=self.coverage_groups[clients],
        )

    @property
    def held(self) -> Flags:
        """Which client holds which objective: the matrix A of the paper."""
        return self.coverage > 0

    def only(self, objective: str) -> Self:
        """Return the holdings of the same clients, as if they held no other objective."""
        coverage = self.coverage * [name == objective for name in self.objectives]
        return self.of(
            self.objectives, reach=self.reach, coverage=coverage, candidates=self.candidates
        )

    def coverage_of(self, client: int) -> dict[str, float]:
        """Return one client's coverage of the objectives that it holds."""
        pairs = zip(self.objectives, self.coverage[client].tolist(), strict=True)
        return {objective: share for objective, share in pairs if share}


def distinct(numbers: Index) -> tuple[Index, Index]:
    """`np.unique` with its inverse, for small natural numbers, at a fraction of the cost."""
    used = np.bincount(numbers).nonzero()[0]
    return used, used.searchsorted(numbers)


def _group_equal_rows(table: Floats | Flags) -> Index:
    groups: dict[bytes, int] = {}
    return np.array([groups.setdefault(row.tobytes(), len(groups)) for row in table])
