"""The shapes of a kernel's outputs, found without running it.

The arithmetic is Python's, so the sizes of the arguments may be torch's symbolic integers.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilewright import _core
from tilewright.capture.buffers import Buffer
from tilewright.capture.values import Expr

Sizes = dict[str, Any]


def _operations() -> dict[str, Callable[..., Any]]:
    import torch

    def truncated(a: Any, b: Any) -> Any:
        return a // b if (a >= 0) == (b > 0) else -(-a // b)

    return {
        "+": operator.add,
        "-": operator.sub,
        "*": operator.mul,
        "//": operator.floordiv,
        "%": operator.mod,
        "<<": lambda a, b: a * 2**b,
        ">>": lambda a, b: a // 2**b,
        "&": operator.and_,
        "|": operator.or_,
        "==": operator.eq,
        "!=": operator.ne,
        "<": operator.lt,
        "<=": operator.le,
        "truncdiv": truncated,
        "truncmod": lambda a, b: a - truncated(a, b) * b,
        "min": torch.sym_min,
        "max": torch.sym_max,
        "neg": operator.neg,
        "abs": abs,
        "cast": torch.sym_int,
        "select": lambda condition, a, b: a if condition else b,
    }


def _evaluate(size: _core.Expr, known: Sizes, at: _core.Loc) -> Any:
    if (constant := size.as_int()) is not None:
        return constant
    operation, operands = size.parts()
    if operation == "var" and str(size) in known:
        return known[str(size)]
    if operation == "var":
        raise _core.ArgumentError(at.describe(f"no argument gives the size `{size}`"))
    if (function := _operations().get(operation)) is None:
        raise _core.CompileError(at.describe(f"torch cannot follow the size `{size}`"))
    return function(*(_evaluate(operand, known, at) for operand in operands))


def _unknowns(size: _core.Expr, known: Sizes) -> list[str]:
    operation, operands = size.parts()
    if operation == "var":
        return [] if str(size) in known else [str(size)]
    return [name for operand in operands for name in _unknowns(operand, known)]


def _solve(size: _core.Expr, value: Any, known: Sizes, at: _core.Loc) -> None:
    """Binds the one unknown of `size`, if `size` is linear in it."""
    operation, operands = size.parts()
    if operation == "var":
        known[str(size)] = value
    elif operation == "cast":
        _solve(operands[0], value, known, at)
    elif operation in ("+", "-", "*"):
        on_left = bool(_unknowns(operands[0], known))
        other = _evaluate(operands[on_left], known, at)
        if operation == "+":
            _solve(operands[not on_left], value - other, known, at)
        elif operation == "-":
            _solve(operands[not on_left], value + other if on_left else other - value, known, at)
        elif other != 0:
            _solve(operands[not on_left], value // other, known, at)


def _stored_bits(tensor: Buffer) -> int:
    """Of one element of the torch tensor that holds it."""
    return max(tensor.dtype.bits, 8)


def _equations(param: Buffer | Expr, argument: Any) -> Iterator[tuple[_core.Expr, Any]]:
    if not isinstance(param, Buffer):
        yield param.native, argument
    elif argument is not None and argument.dim() == len(param.shape):
        bits, stored = param.dtype.bits * param.dtype.lanes, _stored_bits(param)
        *rows, columns = argument.shape
        yield from zip(param.native.shape, [*rows, columns * stored // bits], strict=True)
        *outer, last = argument.stride()
        strides = [*(stride * stored // bits for stride in outer), last]
        yield from zip(param.native.strides, strides, strict=False)


def empty_outputs(
    params: Sequence[Buffer | Expr],
    out_idx: Sequence[int],
    arguments: Sequence[Any],
    device: Any,
    at: _core.Loc,
) -> list[Any]:
    """New torch tensors like those that a call with these arguments returns."""
    import torch

    inputs = [param for i, param in enumerate(params) if i not in out_idx]
    equations = [e for pair in zip(inputs, arguments, strict=True) for e in _equations(*pair)]
    known: Sizes = {}
    while True:
        solved = len(known)
        for size, value in equations:
            if len(_unknowns(size, known)) == 1:
                _solve(size, value, known, at)
        if len(known) == solved:
            break

    outputs = []
    for position in out_idx:
        output = params[position]
        assert isinstance(output, Buffer)
        shape = [_evaluate(size, known, at) for size in output.native.shape]
        bits, stored = output.dtype.bits * output.dtype.lanes, _stored_bits(output)
        shape[-1] = (shape[-1] * bits + stored - 1) // stored
        outputs.append(torch.empty(shape, dtype=output.dtype.scalar.as_torch(), device=device))
    return outputs
