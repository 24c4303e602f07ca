"""Hints: a correct program gives the same results whether or not they are followed."""

from __future__ import annotations

from typing import Any

from tilewright._core import Intrinsic
from tilewright.capture.buffers import operand
from tilewright.capture.errors import here
from tilewright.capture.trace import builder
from tilewright.capture.values import lift, static_int

__all__ = [
    "annotate_consumer_reg_alloc", "annotate_l2_hit_ratio", "annotate_min_blocks_per_sm",
    "annotate_producer_reg_dealloc", "annotate_restrict_buffers", "assume",
    "disable_warp_group_reg_alloc", "func_attr", "no_set_max_nreg", "prefetch",
    "recompute_addresses", "use_swizzle",
]  # fmt: skip


def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """Asks for blocks to run in bands of this width, which keeps their inputs in the L2 cache."""
    if enable:
        builder().set_panel(static_int(panel_size, "`panel_size`"), here())


def annotate_min_blocks_per_sm(n: int) -> None:
    """Limits the registers so that this many blocks fit on a multiprocessor."""
    builder().set_min_blocks(static_int(n, "the number of blocks"), here())


def prefetch(src: Any) -> None:
    """Brings a region of a tensor into the L2 cache. The threads share the work."""
    builder().prefetch(operand(src), here())


def recompute_addresses() -> None:
    """At the top of a loop: addresses are computed in each trip, and hold no registers between."""
    builder().instruct(Intrinsic.REREAD_THREAD, [], here())


def assume(condition: Any) -> None:
    builder().assume(lift(condition), here())


def _ignored(*args: Any, **kwargs: Any) -> None:
    """The compiler budgets its own producer's registers."""


annotate_consumer_reg_alloc = annotate_producer_reg_dealloc = annotate_l2_hit_ratio = _ignored
disable_warp_group_reg_alloc = no_set_max_nreg = annotate_restrict_buffers = func_attr = _ignored
