"""A kernel as two operators of torch: one allocates its outputs, and one fills them.

The first dissolves into `torch.empty`, so the graph's compiler plans that memory as its own.
"""

from __future__ import annotations

import functools
import hashlib
import re
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewright import shapes, targets
from tilewright.capture.buffers import Buffer
from tilewright.capture.errors import error

if TYPE_CHECKING:
    from tilewright.compiler import JITKernel


class Selection(NamedTuple):
    """For an autotuned function, whose kernel is chosen only once there are real tensors."""

    description: str
    choose: Callable[[Sequence[Any]], JITKernel]


_defining = threading.Lock()


@functools.cache
def _library() -> Any:
    import torch

    return torch.library.Library("tilewright", "FRAGMENT")


def define(kernel: JITKernel, selection: Selection | None = None) -> str:
    """Gives their name. It follows from their content, since torch keeps graphs on disk by it."""
    import torch

    program = kernel._program
    content: list[Any] = [str(program), kernel.out_idx, kernel.target, kernel._target]
    content.append(selection and selection.description)
    digest = hashlib.sha256(repr(content).encode()).hexdigest()[:16]
    name = re.sub(r"\W|^\d", "_", program.name, flags=re.ASCII) + "_" + digest
    with _defining:
        if not hasattr(torch.ops.tilewright, name):
            _define(name, kernel, selection)
    return name


def call(name: str, inputs: Sequence[Any]) -> Any:
    import torch

    outputs = getattr(torch.ops.tilewright, f"{name}_outputs")(*inputs)
    getattr(torch.ops.tilewright, name)(*inputs, *outputs)
    return None if not outputs else outputs[0] if len(outputs) == 1 else list(outputs)


def _define(name: str, kernel: JITKernel, selection: Selection | None) -> None:
    import torch

    program, written = kernel._program, kernel.written_inputs
    if not written and not kernel.out_idx:
        message = f"`{program.name}` writes to none of its tensors, so torch would drop the call"
        hint = "call it outside `torch.compile`, or under `torch.compiler.disable`"
        raise error(message, hint, program.loc)
    inputs = [param for i, param in enumerate(kernel.params) if i not in kernel.out_idx]
    types = [
        "Tensor?" if isinstance(param, Buffer) else "SymInt" if param.dtype.is_integer else "Scalar"
        for param in inputs
    ]
    changed = [f"Tensor(a{i}!)?" if i in written else kind for i, kind in enumerate(types)]
    changed += [f"Tensor(b{i}!)" for i in kernel.out_idx]

    def allocate(*arguments: Any) -> list[Any]:
        tensor = next((x for x in arguments if isinstance(x, torch.Tensor)), None)
        device = targets.torch_device(kernel.target) if tensor is None else tensor.device
        return shapes.empty_outputs(kernel.params, kernel.out_idx, arguments, device, program.loc)

    def run(*arguments: Any) -> None:
        given, outputs = arguments[: len(inputs)], arguments[len(inputs) :]
        (selection.choose(given) if selection else kernel)._fill(given, outputs)

    def parameters(kinds: list[str]) -> str:
        return ", ".join(f"{kind} x{i}" for i, kind in enumerate(kinds))

    library = _library()
    library.define(f"{name}_outputs({parameters(types)}) -> Tensor[]")
    library.impl(f"{name}_outputs", allocate, "CompositeImplicitAutograd")
    library.define(f"{name}({parameters(changed)}) -> ()")
    library.impl(name, run, "CompositeExplicitAutograd")
    # As outside a graph, a kernel has no gradient unless an autograd function gives it one.
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"tilewright::{name}", lambda *arguments: None, lib=library)
