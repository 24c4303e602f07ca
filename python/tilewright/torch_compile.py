"""What `torch.compile` follows in place of a kernel object or a `jit` function.

It traces the `call_` functions below, and runs the `constant` ones for real while it does, once
for each graph. They take and give only literals, so our objects go to them by identity.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping
from enum import Enum
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from tilewright import _core, torch_operators
from tilewright.capture import dtypes
from tilewright.capture.errors import argument_error

Function = TypeVar("Function", bound=Callable[..., Any])
Values = tuple[Any, ...]
Size = tuple[int, bool, int]
"""The position of a tensor among the arguments, whether a stride is meant, and the dimension."""

_callables: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_kernels = SimpleNamespace()
"""Those that lazy functions have given to graphs, which read them from here."""


def register(callable: object) -> None:
    _callables[id(callable)] = callable


def is_tracing() -> bool:
    return bool(sys.modules["torch"].compiler.is_dynamo_compiling())


def is_near() -> bool:
    """Whether it is tracing, or is running plain Python and would trace the next function."""
    return sys.modules["torch"].compiler.is_dynamo_compiling() or _frame_hook() is not None


def _find_frame_hook() -> Any:
    """Replaces itself with torch's own function, since every eager call asks."""
    global _frame_hook
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    _frame_hook = getattr(frames, "get_eval_frame_callback", lambda: None)
    return _frame_hook()


_frame_hook: Callable[[], Any] = _find_frame_hook


def constant(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that its import takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


constant(dtypes.find_dtype)


def call_kernel(kernel: Any, arguments: Values) -> Any:
    return torch_operators.call(_kernel_operators(id(kernel), len(arguments)), arguments)


def call_function(function: Any, args: Values, kwargs: Mapping[str, Any]) -> Any:
    import torch
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if not is_tracing():
        return torch.compiler.disable(function.__call__)(*args, **kwargs)

    values, names = (*args, *kwargs.values()), tuple(kwargs)
    run_time = _run_time_positions(id(function), len(args), names)
    outline: list[Values] = []
    strangers: list[str] = []
    for position, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            outline.append(("tensor", value.dim()))
        elif position in run_time and value is not None:
            outline.append(("literal", 0))
        else:
            outline.append(_freeze(value, strangers))
    if strangers:
        torch._dynamo.graph_break(f"a `{strangers[0]}` cannot select a kernel inside a graph")
        return torch.compiler.disable(function.__call__)(*args, **kwargs)

    # Only the sizes that select a kernel are fixed in the graph. The others stay symbolic.
    sizes: Values = ()
    kind, answer = _resolve(id(function), tuple(outline), names, sizes)
    while kind == "size":
        position, is_stride, dimension = answer
        tensor = values[position]
        size = tensor.stride(dimension) if is_stride else tensor.size(dimension)
        sizes += ((answer, guard_scalar(size)),)
        kind, answer = _resolve(id(function), tuple(outline), names, sizes)
    if kind == "kernel":
        return getattr(_kernels, answer)
    operators, sources = answer
    return torch_operators.call(operators, [values[x] if given else x for given, x in sources])


def _freeze(value: Any, strangers: list[str]) -> Values:
    """As literals. The classes of the parts that have no such form are added to `strangers`."""
    import torch
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    kind = type(value)
    if isinstance(value, dtypes.dtype):
        return "dtype", value.name
    if kind in (int, float, bool):
        return "literal", guard_scalar(value)
    if value is None or kind is str or isinstance(value, (Enum, torch.dtype, torch.device)):
        return "literal", value
    if kind in (tuple, list, dict, torch.Size):
        items = value.items() if kind is dict else value
        return "collection", (kind, tuple([_freeze(item, strangers) for item in items]))
    if hasattr(kind, "__dataclass_fields__"):
        fields = {name: getattr(value, name) for name in kind.__dataclass_fields__}
        return "dataclass", (kind, _freeze(fields, strangers))
    strangers.append(kind.__name__)
    return ()


def _thaw(frozen: Values) -> Any:
    form, content = frozen
    if form == "literal":
        return content
    if form == "dtype":
        return dtypes.dtype(content)
    kind, parts = content
    if form == "collection":
        return kind(map(_thaw, parts))
    made = object.__new__(kind)
    for name, value in _thaw(parts).items():
        object.__setattr__(made, name, value)
    return made


@constant
def _kernel_operators(identity: int, count: int) -> str:
    kernel = _callables[identity]
    if count != (wanted := len(kernel.params) - len(kernel.out_idx)):
        message = f"`{kernel._program.name}` takes {wanted} arguments, but was given {count}"
        raise _core.ArgumentError(kernel._program.loc.describe(message))
    return torch_operators.define(kernel)


def _bind(function: Any, values: Values, names: tuple[str, ...]) -> Any:
    count = len(values) - len(names)
    try:
        named = dict(zip(names, values[count:], strict=True))
        return function.signature.bind_partial(*values[:count], **named)
    except TypeError as mismatch:
        raise argument_error(str(mismatch)) from None


@constant
def _run_time_positions(identity: int, count: int, names: tuple[str, ...]) -> tuple[int, ...]:
    function = _callables[identity]
    given = _bind(function, tuple(range(count + len(names))), names).arguments
    return tuple(given[name] for name in function.run_time_parameters if name in given)


class _SizeNeeded(BaseException):
    pass


class _Unknown(NamedTuple):
    size: Size

    def __int__(self) -> int:
        raise _SizeNeeded(self.size)


class _Outline:
    """Stands for a tensor, and asks for each of its sizes that is read."""

    def __init__(self, position: int, rank: int, known: Mapping[Size, int]) -> None:
        self.shape, self._strides = (
            [known.get(size, _Unknown(size)) for size in sizes]
            for sizes in ([(position, kind, i) for i in range(rank)] for kind in (False, True))
        )

    def stride(self, dimension: int) -> Any:
        return self._strides[dimension]

    def __dlpack__(self) -> None:
        """Marks it as a tensor."""


@constant
def _resolve(identity: int, outline: Values, names: tuple[str, ...], sizes: Values) -> Values:
    """A size that is needed first; or a lazy function's kernel; or how to run an eager one."""
    function = _callables[identity]
    values = tuple(
        _Outline(position, entry[1], dict(sizes)) if entry[0] == "tensor" else _thaw(entry)
        for position, entry in enumerate(outline)
    )
    given = _bind(function, values, names)
    try:
        kernel, select = function._compile_ahead(given)
    except _SizeNeeded as needed:
        return "size", needed.args[0]
    if not function.is_eager:
        setattr(_kernels, name := f"kernel_{id(kernel)}", kernel)
        return "kernel", name

    positions = _bind(function, tuple(range(len(values))), names).arguments
    given.apply_defaults()
    sources = []
    for name in function.run_time_parameters:
        if name not in given.arguments:
            raise argument_error(f"the argument `{name}` is missing")
        sources.append((name in positions, positions.get(name, given.arguments[name])))
    return "call", (torch_operators.define(kernel, select), tuple(sources))
