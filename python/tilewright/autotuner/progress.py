"""Tells on standard error how a search is going."""

from __future__ import annotations

import sys
import time

_SECONDS_BETWEEN_LOG_LINES = 5


class Progress:
    """On a terminal the count is one line that changes. In a log it is repeated now and then."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._erase = "\r\033[K" if sys.stderr is not None and sys.stderr.isatty() else ""
        self._last_count = time.monotonic()

    def say(self, text: str, end: str = "\n") -> None:
        line = f"{self._erase}tilewright: tuning `{self._name}`: {text}"
        print(line, end=end, file=sys.stderr, flush=True)

    def count(self, done: str, count: int, total: int) -> None:
        if self._erase or time.monotonic() - self._last_count >= _SECONDS_BETWEEN_LOG_LINES:
            self._last_count = time.monotonic()
            self.say(f"{done} {count} of {total}", end="" if self._erase else "\n")
