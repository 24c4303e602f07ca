"""What a decoder needs around its layers. Numbers are int32 or int64, and stay on the device."""

from __future__ import annotations

import sys
from typing import Any

from tilewright.ops.dispatch import Tensor, call, describe_to_torch, mark_updated, type_name
from tilewright.ops.weights import PreparedWeight, weight_arguments


def embedding(tokens: Tensor, table: Tensor | PreparedWeight, *, out_dtype: Any = None) -> Tensor:
    """The row of `table` for each token, or NaN if it has none.

    `table` is floats, whose type the result has by default, or a GGUF weight, which gives float32.
    """
    if getattr(tokens, "ndim", None) == 0:
        return embedding(tokens[None], table, out_dtype=out_dtype)[0]
    return call("embedding", tokens, *weight_arguments(table), type_name(out_dtype))


def rope(x: Tensor, positions: Tensor, frequencies: Tensor, *, interleaved: bool = False) -> Tensor:
    """Turns pair `i` of each head by the angle `position * frequencies[i]`.

    `x` is ... x heads x columns. With `n` frequencies, a pair is columns `i` and `i + n`, or if
    `interleaved`, `2 * i` and `2 * i + 1`. Further columns stay as they are.
    """
    return call("rope", x, positions, frequencies, interleaved)


def write_cache(cache: Tensor, slots: Tensor, x: Tensor) -> None:
    """Puts each row of `x` in its slot of `cache`, counted through all the leading dimensions.

    A slot that does not exist, such as -1, is passed over.
    """
    if getattr(x, "requires_grad", False) and sys.modules["torch"].is_grad_enabled():
        raise RuntimeError("`tilewright.ops.write_cache` has no gradient: use `torch.no_grad()`")
    call("write_cache", cache, slots, x)
    mark_updated(cache)


def sample(
    logits: Tensor,
    draws: Tensor | None = None,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
) -> Tensor:
    """An int32 token for each row, given a uniform float32 from 0 to 1 for each.

    It is among the `top_k` best, and among the fewest of those that make up `top_p` of their
    probability. At a temperature of 0 it is the best, and no draws are needed.
    """
    if getattr(logits, "ndim", None) == 1:
        one = None if draws is None else draws.reshape(-1)
        return call("sample", logits[None], one, temperature, top_k, top_p).reshape(())
    return call("sample", logits, draws, temperature, top_k, top_p)


def _rows(tokens: Any, table: Any, scales: Any, extra: Any, *rest: Any) -> Any:
    format, columns, out_dtype = rest
    dtype = out_dtype or ("float32" if format else type_name(table.dtype))
    shape = (*tokens.shape, columns if format else table.shape[-1])
    return tokens.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))


def _turned_back(dy: Any, x: Any, positions: Any, frequencies: Any, interleaved: bool) -> Any:
    if frequencies.requires_grad:
        raise RuntimeError("`tilewright.ops.rope` has no gradient for its frequencies")
    return rope(dy, positions, -frequencies, interleaved=interleaved), None, None, None


describe_to_torch("embedding", _rows)
describe_to_torch("rope", lambda x, *rest: x.new_empty(x.shape), _turned_back)
describe_to_torch("write_cache", lambda *arguments: None)
describe_to_torch(
    "sample", lambda x, *rest: x.new_empty(x.shape[:-1], dtype=sys.modules["torch"].int32)
)
