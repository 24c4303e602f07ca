"""Matrix products. Each gives `activation(product + bias)`, computed in float32 and rounded once.

A bias is one row, or is shaped like the result. The activations are `"relu"`, `"gelu"`,
`"gelu_tanh"` and `"silu"`.
"""

from __future__ import annotations

from typing import Any

from tilewright.ops.dispatch import Tensor, call, describe_to_torch, empty, type_name
from tilewright.ops.weights import Coded, PreparedWeight, parts_of, weight_arguments


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    transpose_b: bool = False,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: Any = None,
    allow_tf32: bool = False,
    in_dtype: Any = None,
) -> Tensor:
    """`a @ b`, or `a @ b.T`, in bfloat16, float16, float32 or int8. Integers give int32.

    `allow_tf32` lets float32 operands be cut to 11 bits, for the tensor cores. With
    `in_dtype="int4"`, each byte holds two neighbours in a row.
    """
    types = type_name(out_dtype), allow_tf32, type_name(in_dtype)
    return call("matmul", a, b, transpose_b, bias, activation, *types)


def linear(
    x: Tensor | Coded,
    weight: PreparedWeight | Coded | Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: Any = None,
    x_format: str | None = None,
    amax_floor: float | None = None,
) -> Tensor:
    """`x @ weight.T`, by default as bfloat16, or as float16 if `x` is.

    Floats are first quantised to `x_format`, which by default suits the weight. A weight of 4 bits
    takes them as they are. A weight that is not prepared is a pair of FP8 codes and scales, or
    16-bit floats, to which an `x` of float32 is rounded.
    """
    options = type_name(out_dtype), x_format, amax_floor
    return call("linear", *parts_of(x), *weight_arguments(weight), *options, bias, activation)


def grouped_linear(
    x: Tensor | Coded,
    weight: PreparedWeight | Coded | Tensor,
    counts: Tensor | None = None,
    *,
    row_experts: Tensor | None = None,
    expected_rows: int | None = None,
    out_dtype: Any = None,
    x_format: str | None = None,
    amax_floor: float | None = None,
) -> Tensor:
    """`linear` of each row with its expert's matrix in an E x N x K weight, which may be floats.

    `counts` gives each expert's rows: back to back if `x` is M x K, or the first of its own if
    E x M x K. Or `row_experts` names each row's expert, with -1 for none. A row that has no expert
    is not written. `expected_rows` is a hint: how many an expert usually has.
    """
    options = type_name(out_dtype), x_format, amax_floor, counts, row_experts, expected_rows
    return call("grouped_linear", *parts_of(x), *weight_arguments(weight), *options)


def _matmul_result(a: Any, b: Any, transpose_b: bool, *options: Any) -> Any:
    _, _, out_dtype, _, in_dtype = options
    columns = b.shape[0] if transpose_b else b.shape[-1] * (2 if in_dtype == "int4" else 1)
    return empty(
        a, columns, out_dtype or (type_name(a.dtype) if a.is_floating_point() else "int32")
    )


def _linear_result(x: Any, x_scales: Any, x_extra: Any, weight: Any, *options: Any) -> Any:
    usual = "float16" if type_name(x.dtype) == "float16" else "bfloat16"
    return empty(x, weight.shape[-2], options[4] or usual)


describe_to_torch("matmul", _matmul_result)
describe_to_torch("linear", _linear_result)
describe_to_torch("grouped_linear", _linear_result)
