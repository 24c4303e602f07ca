"""Weights that are prepared once, for many products."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from tilewright import _core
from tilewright.capture.errors import argument_error
from tilewright.ops.dispatch import Tensor, call, describe_to_torch, type_name

Coded = tuple[Tensor, ...]
"""Codes and scales, and then the zeros of int4 or the outer scale of NVFP4."""

_CODES_IN_BYTE = {"ternary": 4, "int4": 2, "mxfp4": 2, "nvfp4": 2}
_STATE_VERSION = 1
_STATE_KEYS = ("format", "columns", "codes", "scales", "extra")


class PreparedWeight:
    """What `prepare_weight` gives. Its tensors must not be written to."""

    __module__ = "tilewright.ops"  # Pickles hold this name.

    format: str
    columns: int
    codes: Tensor
    scales: Tensor
    extra: Tensor

    def __init__(self, *arguments: Any) -> None:
        raise argument_error("prepared weights come from `prepare_weight`")

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.columns)

    @property
    def nbytes(self) -> int:
        return int(self.codes.nbytes + self.scales.nbytes + self.extra.nbytes)

    def __repr__(self) -> str:
        return f"PreparedWeight({self.format!r}, {self.shape})"

    def to(self, device: Any) -> PreparedWeight:
        """A copy on a device, of a weight whose tensors are torch's."""
        moved = {name: getattr(self, name).to(device) for name in _STATE_KEYS[2:]}
        return self.from_state_dict(self.state_dict() | moved)

    def state_dict(self) -> dict[str, Any]:
        """Plain values and tensors, for `torch.save` and its like."""
        return {"version": _STATE_VERSION, **{key: getattr(self, key) for key in _STATE_KEYS}}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> PreparedWeight:
        version, missing = state.get("version"), [key for key in _STATE_KEYS if key not in state]
        if version != _STATE_VERSION:
            _refuse(f"must be of version {_STATE_VERSION}, not version {version!r}")
        if missing:
            _refuse(f"lacks {', '.join(missing)}")
        return prepare_weight(_assemble(*[state[key] for key in _STATE_KEYS]), state["format"])

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(vars(self.from_state_dict(state)))


def prepare_weight(
    weight: Tensor | Coded | PreparedWeight, format: str = "fp8_block", *, group: int | None = None
) -> PreparedWeight:
    """Quantises floats, or copies a checkpoint's codes: N x K, or E x N x K for experts.

    The formats are `"fp8_block"`, `"fp8_tensor"`, `"fp8_row"`, `"int8"`, `"ternary"`, `"int4"`,
    `"mxfp4"` and `"nvfp4"`. `group` is for int4: 32, 64 or 128. A GGUF format, such as
    `"gguf_q4_k"`, takes N rows of bytes.
    """
    given = [x.detach() if hasattr(x, "detach") else x for x in weight_arguments(weight)]
    parts = call("prepare_weight", *given, format, group)
    values, scales, _, _, columns = given
    if columns is None and format.startswith("gguf"):
        columns = _core.columns_in_blocks(format, values.shape[-1])
    elif columns is None:
        columns = values.shape[-1] * (1 if scales is None else _CODES_IN_BYTE.get(format, 1))
    return _assemble(format, columns, *parts)


def parts_of(x: Tensor | Coded) -> tuple[Any, ...]:
    """Always three."""
    is_coded = isinstance(x, (tuple, list)) and len(x) in (2, 3)
    return (*x, None)[:3] if is_coded else (x, None, None)


def weight_arguments(weight: Tensor | Coded | PreparedWeight) -> tuple[Any, ...]:
    if isinstance(weight, PreparedWeight):
        return weight.codes, weight.scales, weight.extra, weight.format, weight.columns
    return *parts_of(weight), None, None


def _refuse(problem: str) -> None:
    raise argument_error(f"a prepared weight's state {problem}")


def _assemble(*values: Any) -> PreparedWeight:
    prepared = object.__new__(PreparedWeight)
    prepared.format, prepared.columns, prepared.codes, prepared.scales, prepared.extra = values
    return prepared


def _prepared_results(*arguments: Any) -> Any:
    def outline(x: Any) -> tuple[str, list[int]]:
        dtype = type_name(x.dtype)
        return "uint8" if dtype.startswith("float4") else dtype, [int(n) for n in x.shape] or [1]

    outlines = [outline(x) if hasattr(x, "shape") else x for x in arguments]
    return tuple(
        arguments[0].new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))
        for dtype, shape in _core.operators["prepare_weight"].layouts(*outlines)
    )


describe_to_torch("prepare_weight", _prepared_results)
