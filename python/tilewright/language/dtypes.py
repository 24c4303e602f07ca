"""The element types, by name: `dtypes.float16` is `T.float16`."""

from __future__ import annotations

from tilewright.capture.dtypes import dtype as dtype
from tilewright.capture.dtypes import find_dtype


def __getattr__(name: str) -> dtype:
    if (found := find_dtype(name)) is None:
        raise AttributeError(name)
    return found
