"""What the parameters of kernels and macros are annotated with."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from types import CodeType, FrameType, FunctionType
from typing import Any

from tilewright import _core
from tilewright.capture import dtypes
from tilewright.capture.buffers import Buffer, view
from tilewright.capture.errors import error, here
from tilewright.capture.values import lift_all


class Subscriptable:
    """`Kind[a, b]` means `Kind(a, b)`."""

    def __class_getitem__(cls, arguments: Any) -> Any:
        typed = isinstance(arguments, tuple) and dtypes.find_dtype(arguments[-1]) is not None
        return cls(*arguments) if typed else cls(arguments)  # type: ignore[call-arg]


class Tensor(Subscriptable):
    """A contiguous tensor parameter; or, given `data`, an alias of that buffer."""

    def __new__(cls, shape: Any, dtype: Any = None, data: Any = None, **hints: Any) -> Any:
        return super().__new__(cls) if data is None else view(data, shape, dtype or "float32")

    def __init__(
        self, shape: Any, dtype: Any = "float32", data: None = None, strides: Any = (), **hints: Any
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.strides = strides or ()
        self.loc = here()

    def make(self, name: str) -> Buffer:
        shape, strides = lift_all(self.shape), lift_all(self.strides)
        return Buffer(_core.make_tensor(name, dtypes.dtype(self.dtype), shape, strides, self.loc))


class StridedTensor(Tensor):
    """A tensor parameter whose strides, in elements, are static or dynamic."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(cls)

    def __init__(self, shape: Any, strides: Any, dtype: Any = "float32") -> None:
        super().__init__(shape, dtype, strides=strides)


class ptr:  # The name makes it a spelling of int64 too.
    """An address. A call may give a number, or a tensor for the address of its first element."""

    def __new__(cls, *hints: Any) -> Any:
        return cls


class Ref:
    """A macro's parameter that stands for the caller's variable or element."""

    def __class_getitem__(cls, dtype: Any) -> type[Ref]:
        return cls


def is_postponed(code: CodeType) -> bool:
    """Whether the function's annotations were left as strings."""
    postponed_annotations = 0x1000000  # The flag of `from __future__ import annotations`.
    return bool(code.co_flags & postponed_annotations)


def enclosing_variables(fn: FunctionType) -> dict[str, Any]:
    """The variables of the running functions that `fn` is nested in.

    A variable that only a string annotation names is in no closure, so it must be read while `fn`
    is being decorated.
    """
    variables: dict[str, Any] = {}
    code = fn.__code__
    frame: FrameType | None = sys._getframe(1)
    while frame and "<locals>" in fn.__qualname__:
        if any(constant is code for constant in frame.f_code.co_consts):
            if frame.f_locals is frame.f_globals:
                break
            variables = {**frame.f_locals, **variables}
            code = frame.f_code
        frame = frame.f_back
    return variables


def evaluate(annotation: Any, fn: FunctionType, variables: Mapping[str, Any]) -> Any:
    if not isinstance(annotation, str) or isinstance(annotation, dtypes.dtype):
        return annotation
    code = fn.__code__
    try:
        text = "\n" * (code.co_firstlineno - 1) + annotation
        return eval(compile(text, code.co_filename, "eval"), {**fn.__globals__, **variables})
    except NameError as unknown:
        if dtypes.find_dtype(annotation) is None:
            at = _core.Loc(code.co_filename, code.co_firstlineno)
            raise error(f"in the annotation `{annotation}`: {unknown}", at=at) from None
        return dtypes.dtype(annotation)
