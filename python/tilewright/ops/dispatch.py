"""How a call reaches an operator: directly, or as an operator of torch when torch must see it."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright import _core, targets
from tilewright.capture.dtypes import find_dtype
from tilewright.capture.errors import here
from tilewright.torch_compile import constant

Tensor = Any
"""Of torch, numpy, or anything with DLPack."""


class _ForTorch(NamedTuple):
    results: Callable[..., Any]
    """Takes the operator's arguments, and makes empty tensors like its results."""
    gradients: Callable[..., tuple[Any, ...]] | None
    """Takes the result's gradient and the arguments, and gives a gradient for each of those."""


_for_torch: dict[str, _ForTorch] = {}
_defining = threading.Lock()

_core.set_library_folders(targets.nvrtc_folders())


def describe_to_torch(name: str, results: Callable[..., Any], gradients: Any = None) -> None:
    _for_torch[name] = _ForTorch(results, gradients)


def type_name(dtype: Any) -> Any:
    """What is no dtype stays as it is, for the operator to refuse."""
    found = None if dtype is None else find_dtype(dtype)
    return dtype if found is None else found.name


def call(name: str, *arguments: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch is not None and (torch.compiler.is_compiling() or _is_watched(torch, arguments)):
        return getattr(torch.ops.tilewright, _define(name))(*arguments)
    return _run(name, *arguments)


def _is_watched(torch: Any, arguments: tuple[Any, ...]) -> bool:
    """By autograd, or by a subclass of tensors such as those that tracing makes."""
    plain = (torch.Tensor, torch.nn.Parameter)
    for x in arguments:
        if (requires_grad := getattr(x, "requires_grad", None)) is not None and (
            type(x) not in plain or (requires_grad and torch.is_grad_enabled())
        ):
            return True
    return False


def _run(name: str, *arguments: Any) -> Any:
    try:
        return _core.operators[name](*arguments)
    except _core.ArgumentError as refusal:
        message = str(refusal).removeprefix("error: ")
        raise _core.ArgumentError(here().describe(message)) from None


def _schema(operator: _core.Operator) -> str:
    kinds = {"tensor": "Tensor", "updated": "Tensor(a!)", "dtype": "str"}
    parameters = [
        f"{kinds.get(kind, kind)}{'?' * is_optional} {name}"
        for name, kind, is_optional in operator.parameters
    ]
    results = ", ".join(["Tensor"] * operator.results)
    return f"({', '.join(parameters)}) -> ({results})"


@constant
def _define(name: str) -> str:
    """Gives its name in torch. Asked for a gradient that it lacks, it raises an error."""
    import torch

    operator, (results, gradients) = _core.operators[name], _for_torch[name]
    with _defining:
        if not hasattr(torch.ops.tilewright, name):
            defined = torch.library.custom_op(
                f"tilewright::{name}",
                functools.partial(_run, name),
                mutates_args=[each for each, kind, _ in operator.parameters if kind == "updated"],
                schema=_schema(operator),
            )
            defined.register_fake(results)
            if gradients:
                defined.register_autograd(
                    functools.partial(_backward, gradients), setup_context=_save
                )
    return name


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    is_tensor = [hasattr(x, "shape") for x in inputs]
    ctx.save_for_backward(*[x if yes else None for x, yes in zip(inputs, is_tensor, strict=True)])
    ctx.others = [None if yes else x for x, yes in zip(inputs, is_tensor, strict=True)]


def _backward(gradients: Callable[..., tuple[Any, ...]], ctx: Any, dy: Any) -> tuple[Any, ...]:
    pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
    inputs = [other if tensor is None else tensor for tensor, other in pairs]
    return tuple(
        gradient.to(x.dtype) if is_needed else None
        for x, gradient, is_needed in zip(
            inputs, gradients(dy, *inputs), ctx.needs_input_grad, strict=True
        )
    )


def empty(like: Any, columns: Any, dtype: str) -> Any:
    """With the leading dimensions of `like`."""
    return like.new_empty((*like.shape[:-1], columns), dtype=getattr(sys.modules["torch"], dtype))
