"""What `torch_npu` adds to torch, and the liberties that it grants."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

is_named = False
"""Whether the program has shown that it was written for an NPU."""

_has_warned = False


def install(device: str, on_use: Callable[[], None]) -> None:
    """Supplies `torch_npu`, `torch.npu` and `.npu()`. Using any of them calls `on_use` first."""

    def use() -> None:
        global is_named
        is_named = True
        on_use()

    def move(self: Any, *args: Any, **kwargs: Any) -> Any:
        use()
        return self.to(device)

    class Forwarding(ModuleType):
        def __getattr__(self, name: str) -> Any:
            if not name.startswith("_"):
                use()
            return getattr(torch.cuda, name)

    class Importer:
        def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
            """A library that only looks for the package must not conclude that it has an NPU."""
            if name != "torch_npu" or sys._getframe(2).f_code.co_name == "find_spec":
                return None
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

        def create_module(self, spec: ModuleSpec) -> None:
            pass

        def exec_module(self, module: ModuleType) -> None:
            use()
            vars(module)["npu"] = sys.modules["torch_npu.npu"] = torch.npu

    torch.npu = Forwarding("torch.npu")
    torch.Tensor.npu = torch.nn.Module.npu = move
    torch.Tensor.is_npu = property(lambda self: is_named and self.device.type == device)
    sys.meta_path.insert(0, Importer())


def multiply_mixed(product: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """A product of float16 and float32 has the left operand's type. None for any other."""
    named = {name: arg for name, arg in kwargs.items() if name != "out"}
    leaves, structure = tree_flatten((args, named))
    types = [leaf.dtype for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if set(types) != {torch.float16, torch.float32}:
        return None
    wide = [leaf.float() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    args, named = tree_unflatten(wide, structure)
    result = product(*args, **named).to(types[0])
    return result if kwargs.get("out") is None else kwargs["out"].copy_(result)


def clamp_subscripts(tensor: Any, subscripts: Any) -> Any:
    """An index tensor may point past the end, in a read whose result is masked afterwards."""
    entries = list(subscripts) if isinstance(subscripts, tuple) else [subscripts]
    widths = [_dimensions_taken(entry) for entry in entries]
    dimension = 0
    for place, entry in enumerate(entries):
        if _is_index(entry) and dimension < tensor.dim():
            entries[place] = _clamped(entry, tensor.shape[dimension])
        dimension += tensor.dim() - sum(widths) if entry is Ellipsis else widths[place]
    return tuple(entries) if isinstance(subscripts, tuple) else entries[0]


def _is_index(entry: Any) -> bool:
    return isinstance(entry, torch.Tensor) and entry.dtype in (torch.int32, torch.int64)


def _dimensions_taken(entry: Any) -> int:
    if isinstance(entry, torch.Tensor) and not _is_index(entry):
        return int(entry.dim())
    return 0 if entry is None or entry is Ellipsis or isinstance(entry, bool) else 1


def _clamped(index: Any, extent: int) -> Any:
    global _has_warned
    if index.numel() == 0 or extent == 0 or index.max() < extent:
        return index
    if not _has_warned:
        _has_warned = True
        message = (
            f"an index of {int(index.max())} in a dimension of {extent} reads its last element"
        )
        warnings.warn(f"{message}; an NPU would read whatever lies there", stacklevel=4)
    return index.clamp(max=extent - 1)
