"""The user's own objective. Its code is the experiment's, and its spec says what it reports."""

from collections.abc import Collection

from .base import ObjectiveKind


class Own(ObjectiveKind):
    described_by_sites = False

    def mean_names(self) -> Collection[str]:
        return self.spec.metrics or ()
