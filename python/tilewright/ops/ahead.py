"""Compiling ahead of serving."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from tilewright import _core, tensors
from tilewright.capture.errors import argument_error
from tilewright.ops.products import linear
from tilewright.ops.weights import PreparedWeight


def precompile(*uses: PreparedWeight | Callable[[], Any] | Iterable[Any]) -> list[str]:
    """Compiles, on all cores, what these need for any number of rows. Gives the remarks.

    A weight stands for `linear` of bfloat16 rows with it. A function is called, and in it the
    operators give zeros and run nothing.
    """
    return _core.precompile(lambda: _rehearse(uses))


def _rehearse(use: Any) -> None:
    if isinstance(use, PreparedWeight) and len(use.shape) == 3:
        message = "to precompile for experts' weights, give a function that uses them"
        raise argument_error(message)
    if isinstance(use, PreparedWeight):
        device = str(getattr(use.codes, "device", "cpu"))
        linear(tensors.empty(use.codes, [1, use.shape[-1]], "bfloat16", device)[0], use)
    elif callable(use):
        use()
    elif isinstance(use, Iterable) and not isinstance(use, str) and not hasattr(use, "shape"):
        for each in use:
            _rehearse(each)
    else:
        message = f"precompile takes prepared weights and functions, not a `{type(use).__name__}`"
        raise argument_error(message)
