"""The winners of earlier searches, one small file each in the cache's `tuning` folder.

No fault here is an error: a record that cannot be read or written only costs a search.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import re
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

VERSION = 1
_PATIENCE_SECONDS = 600
_POLL_SECONDS = 0.05


class Winner(NamedTuple):
    position: int
    """In the list of configurations, which is part of the key."""
    config: str
    program: str
    """The digest of the function that the configuration traced to."""
    latency: float
    ref_latency: float | None


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _folder() -> Path | None:
    """By the rules of the cache of kernels."""
    environment = os.environ.get
    if re.fullmatch(r"0+\D*", environment("TILEWRIGHT_CACHE_SIZE", "")):
        return None
    if chosen := environment("TILEWRIGHT_CACHE"):
        return Path(chosen, "tuning")
    caches = environment("XDG_CACHE_HOME") or (
        environment("HOME") and f"{environment('HOME')}/.cache"
    )
    return Path(caches, "tilewright", "tuning") if caches else None


class Record:
    def __init__(self, key: str) -> None:
        self._key = key
        folder = _folder()
        self._path = folder and folder / f"{digest([VERSION, key])}.json"

    def _content(self, winner: Winner) -> dict[str, Any]:
        """The checksum covers the key too, so a misplaced file is a miss."""
        checksum = digest([self._key, winner])
        return {"version": VERSION, "winner": winner._asdict(), "checksum": checksum}

    def load(self) -> Winner | None:
        if self._path is None:
            return None
        try:
            content = json.loads(self._path.read_bytes())
            winner = Winner(**content["winner"])
        except (OSError, ValueError, TypeError, LookupError, RecursionError):
            return None
        return winner if content == self._content(winner) else None

    def store(self, winner: Winner) -> None:
        if self._path is None:
            return
        draft = self._path.with_suffix(f".{uuid.uuid4().hex}.draft")
        try:
            draft.write_text(json.dumps(self._content(winner), indent=2) + "\n")
            draft.replace(self._path)
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Lets one process search while the others wait, so that all of them choose alike."""
        with contextlib.ExitStack() as held:
            if self._path is not None:
                with contextlib.suppress(OSError):
                    self._path.parent.mkdir(parents=True, exist_ok=True)
                    _lock(self._path.with_suffix(".lock"), held)
            yield


def _lock(path: Path, held: contextlib.ExitStack) -> None:
    """A lock ends with its process. One that is held for too long is done without."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.ExitStack() as attempt:
            file = attempt.enter_context(path.open("a"))
            with contextlib.suppress(BlockingIOError, FileNotFoundError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The last holder may have removed the file since it was opened here.
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    attempt.callback(_remove, path)
                    held.push(attempt.pop_all())
                    return
        time.sleep(_POLL_SECONDS)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
