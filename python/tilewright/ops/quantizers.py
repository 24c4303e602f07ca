"""Quantisers. `group`, `scale` and `amax_floor` default to what is usual for the format:

| `format` | `group` | `scale` | `amax_floor` |
|---|---|---|---|
| `"e4m3"` | 128 | `"ue8m0"` | 1e-4 |
| `"e2m1"` | 32 | `"ue8m0"` | 0 |
| `"int8"` | -1, the whole row | `"fp32"` | 1e-4 |
"""

from __future__ import annotations

from typing import Any

from tilewright import _core
from tilewright.ops.dispatch import Tensor, call, describe_to_torch, empty, mark_updated


def quantize(
    x: Tensor,
    format: str = "e4m3",
    *,
    group: int | None = None,
    scale: str | None = None,
    amax_floor: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Codes, and a scale for each `group` neighbours in a row. `x` is about their product."""
    codes, scales = call("quantize", x, format, group, scale, amax_floor)
    return codes, scales


def quantize_in_place(
    x: Tensor,
    format: str = "e4m3",
    *,
    group: int | None = None,
    scale: str | None = None,
    amax_floor: float | None = None,
) -> Tensor:
    """Replaces each value by its code times its scale, and gives `x`."""
    call("quantize_in_place", x, format, group, scale, amax_floor)
    mark_updated(x)
    return x


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor | None = None,
    format: str = "e4m3",
    *,
    group: int | None = None,
    scale: str | None = None,
    amax_floor: float | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """Quantises `rms_norm(x, weight)` without rounding it first."""
    codes, scales = call("rms_norm_quantize", x, weight, eps, format, group, scale, amax_floor)
    return codes, scales


def swiglu_quantize(
    x: Tensor,
    format: str = "e4m3",
    *,
    group: int | None = None,
    scale: str | None = None,
    amax_floor: float | None = None,
    limit: float | None = None,
    row_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantises `silu(gate) * up * row_weights`. The gate is the first half of each row.

    `limit` bounds the gate from above, and the other half both ways.
    """
    codes, scales = call("swiglu_quantize", x, limit, row_weights, format, group, scale, amax_floor)
    return codes, scales


def swiglu(
    gate: Tensor, up: Tensor, *, limit: float | None = None, row_weights: Tensor | None = None
) -> Tensor:
    """`silu(gate) * up * row_weights`, in their type. `limit` is as for `swiglu_quantize`."""
    return call("swiglu", gate, up, limit, row_weights)


def _results(
    x: Any, columns: Any, format: str, group: int | None, scale: str | None, _: Any
) -> Any:
    code, code_columns, scale_type, groups = _core.quantized_layout(
        int(columns), format, group, scale or ""
    )
    return empty(x, code_columns, code), empty(x, groups, scale_type)


describe_to_torch("quantize", lambda x, *rest: _results(x, x.shape[-1], *rest))
describe_to_torch("quantize_in_place", lambda *arguments: None)
describe_to_torch("rms_norm_quantize", lambda x, *rest: _results(x, x.shape[-1], *rest[2:]))
describe_to_torch("swiglu_quantize", lambda x, *rest: _results(x, x.shape[-1] // 2, *rest[2:]))
describe_to_torch("swiglu", lambda gate, *rest: gate.new_empty(gate.shape))
