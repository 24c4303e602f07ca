"""Finds the user's line, and reports errors there."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any, NoReturn

from tilewright._core import ArgumentError, CompileError, Loc

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

macro_call: ContextVar[Loc | None] = ContextVar("macro_call", default=None)
"""Where the macro that is now being inlined was called."""


class CompileTypeError(CompileError, TypeError):
    """A `TypeError` in the body of a kernel, such as a missing argument."""


class CompileAttributeError(CompileError, AttributeError):
    """A name that does not exist. `hasattr` and `getattr` with a default understand it."""


def here() -> Loc:
    """The innermost line on the stack that is not ours."""
    frame = sys._getframe(1)
    while frame.f_back and (frame.f_code.co_filename.startswith(_PACKAGE) or _only_relays(frame)):
        frame = frame.f_back
    return Loc(frame.f_code.co_filename, frame.f_lineno, macro_call.get())


def _only_relays(frame: FrameType) -> bool:
    """As torch's modules do, the getter of a cached property, and our dataclasses' `__init__`."""
    if frame.f_code is functools.cached_property.__get__.__code__:
        return True
    if frame.f_globals.get("__package__") == "torch.nn.modules":
        return True
    generated = frame.f_code.co_filename == "<string>"
    return generated and frame.f_globals.get("__file__", "").startswith(_PACKAGE)


def origin(failure: BaseException) -> Loc:
    """The innermost line that is not ours among those that `failure` has passed through."""
    found, entry = here(), failure.__traceback__
    while entry:
        if not (file := entry.tb_frame.f_code.co_filename).startswith(_PACKAGE):
            found = Loc(file, entry.tb_lineno, macro_call.get())
        entry = entry.tb_next
    return found


def error(message: str, hint: str = "", at: Loc | None = None) -> CompileError:
    return CompileError((at or here()).describe(message) + (hint and f"\nhint: {hint}"))


def argument_error(message: str) -> ArgumentError:
    return ArgumentError(here().describe(message))


def relocated(unplaced: CompileError, at: Loc | None = None) -> CompileError:
    """Operators on expressions know no line, so their errors get one here."""
    message, _, hint = str(unplaced).removeprefix("error: ").partition("\nhint: ")
    return error(message, hint, at)


def located(failure: TypeError | AttributeError) -> CompileError:
    """One of Python's own complaints about a kernel's body, at the line that caused it."""
    message = str(failure)
    if "unexpected keyword argument" in message:
        message += ", which is not supported"
    kind = CompileTypeError if isinstance(failure, TypeError) else CompileAttributeError
    return kind(origin(failure).describe(message))


def unsupported(name: str, hint: str = "") -> Callable[..., NoReturn]:
    """Stands for a TileLang name that may be imported, but not used."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise error(f"`{name}` is not supported", hint)

    return refuse
