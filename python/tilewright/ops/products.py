"""Matrix products. Each gives `activation(product + bias)`, computed in float32 and rounded once.

A bias is one row, or is shaped like the result. The activations are `"relu"`, `"gelu"`,
`"gelu_tanh"` and `"silu"`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilewright import _core
from tilewright.capture.errors import here
from tilewright.ops.dispatch import Tensor, call, describe_to_torch, empty, type_name

_STATE_VERSION = 1


class PreparedWeight:
    """What `prepare_weight` gives. Its tensors must not be written to."""

    format: str
    codes: Tensor
    scales: Tensor

    def __init__(self, *arguments: Any) -> None:
        raise _core.ArgumentError(here().describe("prepared weights come from `prepare_weight`"))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    @property
    def nbytes(self) -> int:
        return int(self.codes.nbytes + self.scales.nbytes)

    def __repr__(self) -> str:
        return f"PreparedWeight({self.format!r}, {self.shape})"

    def to(self, device: Any) -> PreparedWeight:
        """A copy on a device, of a weight whose tensors are torch's."""
        return prepare_weight((self.codes.to(device), self.scales.to(device)), self.format)

    def state_dict(self) -> dict[str, Any]:
        """Plain values and tensors, for `torch.save` and its like."""
        return {"version": _STATE_VERSION, **vars(self)}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> PreparedWeight:
        if state.get("version") != _STATE_VERSION or not {"format", "codes", "scales"} <= set(
            state
        ):
            found = f"version {state.get('version')!r} with the keys {', '.join(map(str, state))}"
            message = f"a prepared weight's state must be of version {_STATE_VERSION}, not {found}"
            raise _core.ArgumentError(here().describe(message))
        return prepare_weight((state["codes"], state["scales"]), state["format"])

    def __reduce__(self) -> tuple[Any, ...]:
        return PreparedWeight.from_state_dict, (self.state_dict(),)


def matmul(
    a: Tensor,
    b: Tensor,
    transpose_b: bool = False,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: Any = None,
    allow_tf32: bool = False,
) -> Tensor:
    """`a @ b`, or `a @ b.T`, in bfloat16, float16 or float32.

    `allow_tf32` lets float32 operands be cut to 11 bits, for the tensor cores.
    """
    return call("matmul", a, b, transpose_b, bias, activation, type_name(out_dtype), allow_tf32)


def prepare_weight(
    weight: Tensor | tuple[Tensor, Tensor], format: str = "fp8_block"
) -> PreparedWeight:
    """Quantises N x K floats; or copies e4m3 codes and a scale for each 128 x 128 or 1 x 128."""
    given: Any = weight if _is_pair(weight) else (weight, None)
    values, scales = (x.detach() if hasattr(x, "detach") else x for x in given)
    codes, scales = call("prepare_weight", values, format, scales)
    prepared = object.__new__(PreparedWeight)
    prepared.format, prepared.codes, prepared.scales = format, codes, scales
    return prepared


def linear(
    x: Tensor | tuple[Tensor, Tensor],
    weight: PreparedWeight | tuple[Tensor, Tensor],
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: Any = None,
    amax_floor: float = 1e-4,
) -> Tensor:
    """`x @ weight.T` in FP8, by default as bfloat16.

    Either side may be a pair of codes and scales. Floats are first quantised as by `quantize`.
    """
    is_prepared = isinstance(weight, PreparedWeight)
    w = (weight.codes, weight.scales) if isinstance(weight, PreparedWeight) else weight
    if not _is_pair(w):
        message = "linear: `weight` must come from `prepare_weight`, or be codes and scales"
        raise _core.ArgumentError(here().describe(message))
    given = x if _is_pair(x) else (x, None)
    return call(
        "linear", *given, *w, is_prepared, bias, activation, type_name(out_dtype), amax_floor
    )


def _is_pair(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and len(value) == 2


def _matmul_result(a: Any, b: Any, transpose_b: bool, *options: Any) -> Any:
    _, _, out_dtype, _ = options
    return empty(a, b.shape[0 if transpose_b else -1], out_dtype or type_name(a.dtype))


def _linear_result(x: Any, x_scales: Any, weight: Any, *options: Any) -> Any:
    *_, out_dtype, _ = options
    return empty(x, weight.shape[0], out_dtype or "bfloat16")


def _prepared_results(weight: Any, format: str, scales: Any) -> Any:
    blocks = weight.new_empty([(extent + 127) // 128 for extent in weight.shape])
    like = blocks if scales is None else scales
    return empty(weight, weight.shape[-1], "float8_e4m3fn"), empty(like, like.shape[-1], "float32")


describe_to_torch("matmul", _matmul_result)
describe_to_torch("linear", _linear_result)
describe_to_torch("prepare_weight", _prepared_results)
