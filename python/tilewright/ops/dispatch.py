"""How a call reaches an operator: directly, or as an operator of torch when torch must see it."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright import _core, targets
from tilewright.capture.dtypes import find_dtype
from tilewright.capture.errors import argument_error
from tilewright.torch_compile import constant

Tensor = Any
"""Of torch, numpy, or anything with DLPack."""


class _ForTorch(NamedTuple):
    results: Callable[..., Any]
    """Takes the operator's arguments, and makes empty tensors like its results."""
    gradients: Callable[..., tuple[Any, ...]] | None
    """Takes each result's gradient and the arguments, and gives a gradient for each of those."""
    saved_results: tuple[int, ...]
    """The places of the results that `gradients` takes too, after their gradients."""


_for_torch: dict[str, _ForTorch] = {}
_defining = threading.Lock()

_core.set_library_folders(targets.nvrtc_folders())


def describe_to_torch(
    name: str,
    results: Callable[..., Any],
    gradients: Any = None,
    saved_results: tuple[int, ...] = (),
) -> None:
    _for_torch[name] = _ForTorch(results, gradients, saved_results)
    if "torch" in sys.modules:
        _define(name)  # An exported program may name it before anything has called it.


def type_name(dtype: Any) -> Any:
    """What is no dtype stays as it is, for the operator to refuse."""
    found = None if dtype is None else find_dtype(dtype)
    return dtype if found is None else found.name


def call(name: str, *arguments: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch is not None and (torch.compiler.is_compiling() or _is_watched(torch, arguments)):
        return getattr(torch.ops.tilewright, _define(name))(*arguments)
    return _run(name, *arguments)


def mark_updated(x: Any) -> None:
    """So that autograd refuses to use what it had saved of the tensor."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor) and not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(x)


def _is_watched(torch: Any, arguments: tuple[Any, ...]) -> bool:
    """By autograd or a tracer; or a tensor is more than its memory."""
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    forward = torch.autograd.forward_ad
    if forward._current_level >= 0 and any(forward.unpack_dual(x)[1] is not None for x in tensors):
        raise argument_error("the operators have no forward-mode gradients")
    if tensors and (torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()):
        return True
    plain, records = (torch.Tensor, torch.nn.Parameter), torch.is_grad_enabled()
    return any(
        type(x) not in plain or (records and x.requires_grad) or x.is_neg() or x.is_meta
        for x in tensors
    )


def _run(name: str, *arguments: Any) -> Any:
    try:
        return _core.operators[name](*arguments)
    except _core.ArgumentError as refusal:
        message = str(refusal).removeprefix("error: ")
        raise argument_error(message) from None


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
    """Gives its name in torch."""
    import torch

    operator, (results, gradients, saved_results) = _core.operators[name], _for_torch[name]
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
                backward = functools.partial(_backward, gradients)
                save = functools.partial(_save, saved_results)
                defined.register_autograd(backward, setup_context=save)
            elif operator.results:
                defined.register_autograd(_refusing(torch, name), setup_context=_note_shapes)
    return name


def _refusing(torch: Any, name: str) -> Callable[..., tuple[Any, ...]]:
    """A backward pass that fails when it runs. `torch.compile` traces it even if it never does."""

    def refuse(dy: Any, shape: list[int]) -> Any:
        raise RuntimeError(f"`tilewright.ops.{name}` has no gradient")

    missing = torch.library.custom_op(
        f"tilewright::{name}_has_no_gradient",
        refuse,
        mutates_args=[],
        schema="(Tensor dy, SymInt[] shape) -> Tensor",
    )
    missing.register_fake(lambda dy, shape: dy.new_empty(shape, dtype=torch.float32))

    def backward(ctx: Any, dy: Any, *others: Any) -> tuple[Any, ...]:
        pairs = zip(ctx.shapes, ctx.needs_input_grad, strict=True)
        return tuple(missing(dy, shape) if is_needed else None for shape, is_needed in pairs)

    return backward


def _note_shapes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.shapes = [getattr(x, "shape", None) for x in inputs]


def _save(saved_results: tuple[int, ...], ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    kept = (*[output[place] for place in saved_results], *inputs)
    is_tensor = [hasattr(x, "shape") for x in kept]
    ctx.save_for_backward(*[x if yes else None for x, yes in zip(kept, is_tensor, strict=True)])
    ctx.others = [None if yes else x for x, yes in zip(kept, is_tensor, strict=True)]


def _backward(gradients: Callable[..., tuple[Any, ...]], ctx: Any, *dys: Any) -> tuple[Any, ...]:
    pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
    kept = [other if tensor is None else tensor for tensor, other in pairs]
    inputs = kept[-len(ctx.needs_input_grad) :]
    return tuple(
        gradient.to(x.dtype) if is_needed else None
        for x, gradient, is_needed in zip(
            inputs, gradients(*dys, *kept), ctx.needs_input_grad, strict=True
        )
    )


def empty(like: Any, columns: Any, dtype: str) -> Any:
    """With the leading dimensions of `like`."""
    return like.new_empty((*like.shape[:-1], columns), dtype=getattr(sys.modules["torch"], dtype))
