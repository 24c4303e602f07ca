"""Functions in the eager style, whose bodies say what their parameters are.

`T.const` names sizes before any annotation says where they come from. So the function is first
run with symbols for them, as far as its last declaration, and then traced with the real sizes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilewright import _core
from tilewright.capture import dtypes
from tilewright.capture.buffers import Buffer
from tilewright.capture.errors import error, here
from tilewright.capture.frame import Frame
from tilewright.capture.functions import FunctionTrace, PrimFunc, Source
from tilewright.capture.parameters import Tensor
from tilewright.capture.trace import recording
from tilewright.capture.values import Expr


class Appearance(NamedTuple):
    """A size or stride of a tensor that is a `T.const` name alone."""

    parameter: int
    rank: int
    dimension: int
    is_stride: bool
    packing: int
    """How many of the kernel's elements one of the argument's stands for there."""


class Signature(NamedTuple):
    inputs: list[int]
    """The positions of the run-time parameters."""
    constants: dict[str, list[Appearance]]


class Undeclared:
    """A run-time parameter before its annotation, which is neither `None` nor usable."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return self[attribute]

    def __getitem__(self, index: Any) -> Any:
        raise error(f"{self!r} is used before the statement that gives its type")

    def __repr__(self) -> str:
        return f"the parameter `{self.name}`"


class _SignatureKnown(BaseException):
    pass


class _SignatureTrace(FunctionTrace):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.symbols: dict[str, tuple[_core.Expr, _core.Loc]] = {}

    def constant(self, name: str) -> Expr:
        return Expr(self.symbols.setdefault(name, (_core.dynamic_size(name, "int32"), here()))[0])

    def declare(self, name: str, annotation: Any) -> Buffer | Expr:
        value = super().declare(name, annotation)
        if name in self.source.declared and self.source.declared <= self.inputs.keys():
            raise _SignatureKnown
        return value

    def begin_launch(self) -> None:
        raise _SignatureKnown

    def appearances(self, symbol: _core.Expr) -> list[Appearance]:
        found = []
        for name, position in self.inputs.items():
            if isinstance(tensor := self.declarations[position], Buffer):
                parameter, rank = self.source.parameters.index(name), len(tensor.shape)
                packing = max(8 // (tensor.dtype.bits * tensor.dtype.lanes), 1)
                for i, entry in enumerate([*tensor.native.shape, *tensor.native.strides]):
                    if entry.identity == symbol.identity:
                        is_stride, last = i >= rank, i % rank == rank - 1
                        scale = packing if is_stride != last else 1
                        found.append(Appearance(parameter, rank, i % rank, is_stride, scale))
        return sorted(found, key=lambda appearance: appearance.is_stride)


class _SizedTrace(FunctionTrace):
    def __init__(self, source: Source, constants: Mapping[str, int | None]) -> None:
        super().__init__(source)
        self.constants = constants

    def constant(self, name: str) -> Any:
        if name not in self.constants:
            raise _nowhere(name, here())
        # A size that only absent tensors have stays a symbol, which no call binds.
        size = self.constants[name]
        return Expr(_core.dynamic_size(name, "int32")) if size is None else size


def _nowhere(name: str, at: _core.Loc) -> _core.CompileError:
    return error(f"`{name}` must appear alone as a size or stride of a tensor parameter", at=at)


class EagerFunction:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.typed = {
            name: annotation
            for name in source.parameters
            if name not in source.declared
            and isinstance(annotation := source.annotation(name), Tensor | dtypes.dtype)
        }
        dynamic = source.declared | self.typed.keys()
        self.static = [i for i, name in enumerate(source.parameters) if name not in dynamic]

    def _run(self, trace: FunctionTrace, arguments: Sequence[Any]) -> Any:
        with recording(trace):
            values = []
            for name, argument in zip(self.source.parameters, arguments, strict=True):
                if name in self.typed:
                    argument = trace.declare(name, self.typed[name])
                values.append(Undeclared(name) if name in self.source.declared else argument)
            return self.source.run(Frame(trace), values)

    def signature(self, arguments: Sequence[Any]) -> Signature:
        for position in self.static:
            if hasattr(arguments[position], "__dlpack__"):
                name = self.source.parameters[position]
                hint = f"state `{name}: T.Tensor(shape, dtype)` before the launch"
                raise error(f"`{name}` is given a tensor, but has no type", hint, self.source.loc)
        trace = _SignatureTrace(self.source)
        with contextlib.suppress(_SignatureKnown):
            self._run(trace, arguments)
        constants = {}
        for name, (symbol, at) in trace.symbols.items():
            constants[name] = trace.appearances(symbol)
            if not constants[name]:
                raise _nowhere(name, at)
        inputs = [i for i, name in enumerate(self.source.parameters) if name in trace.inputs]
        return Signature(inputs, constants)

    def read_constant(self, appearances: list[Appearance], arguments: Sequence[Any]) -> int | None:
        """The value in the first tensor that is given. The launch checks the others."""
        for parameter, rank, dimension, is_stride, packing in appearances:
            if (tensor := arguments[parameter]) is None:
                continue
            shape = getattr(tensor, "shape", None)
            if shape is None or len(shape) != rank:
                given = f"a `{type(tensor).__name__}`" if shape is None else f"of rank {len(shape)}"
                name = self.source.parameters[parameter]
                message = f"`{name}` must be a tensor of rank {rank}, but is {given}"
                raise _core.ArgumentError(self.source.loc.describe(message))
            if not is_stride:
                return int(shape[dimension]) * packing
            if hasattr(tensor, "stride"):
                return int(tensor.stride(dimension)) * packing
            return int(tensor.strides[dimension] // tensor.itemsize) * packing
        return None

    def trace(self, arguments: Sequence[Any], constants: Mapping[str, int | None]) -> PrimFunc:
        trace = _SizedTrace(self.source, constants)
        return trace.finish(self._run(trace, arguments))
