"""The warnings of one run."""

import logging
import threading
from collections.abc import Iterable

log = logging.getLogger(__name__)

MOST_WARNINGS = 50


class WarningLog:
    """Keeps a run's distinct warnings for its summary, and shows each one as it comes."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self._lock = threading.Lock()

    def add(self, *texts: str) -> None:
        for text in texts:
            log.warning("%s", text)
        self.keep(texts)

    def keep(self, texts: Iterable[str]) -> None:
        """Record warnings that were shown already."""
        with self._lock:
            for text in texts:
                self.texts += [text] * (text not in self.texts)
                if len(self.texts) > MOST_WARNINGS:
                    del self.texts[MOST_WARNINGS // 2]  # the first and the latest tell the most
