"""Hints: a correct program gives the same results whether or not they are followed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tilewright.capture.errors import error, here
from tilewright.capture.parameters import Subscriptable
from tilewright.capture.trace import builder
from tilewright.capture.values import lift, static_int

__all__ = [
    "Fragment", "Layout", "annotate_consumer_reg_alloc", "annotate_l2_hit_ratio",
    "annotate_layout", "annotate_min_blocks_per_sm", "annotate_producer_reg_dealloc", "assume",
    "disable_warp_group_reg_alloc", "evaluate", "fence_proxy_async", "func_attr", "import_source",
    "no_set_max_nreg", "pdl_sync", "pdl_trigger", "set_max_nreg", "use_swizzle",
]  # fmt: skip


class Layout:
    """Where a buffer's elements lie. Indexing stays logical, and the compiler chooses its own."""

    def __init__(self, shape: Any, forward_fn: Callable[..., Any]) -> None:
        self.shape = shape
        self.forward_fn = forward_fn


class Fragment(Subscriptable):
    """Which thread holds each element. As the annotation of a macro's parameter it says nothing."""

    def __init__(self, shape: Any, *args: Any, **kwargs: Any) -> None:
        self.shape = shape


def refuse_thread_layout(layout: Any) -> None:
    """A program can observe which thread runs an iteration, so such a layout is no mere hint."""
    if isinstance(layout, Fragment):
        hint = "remove it if the program does not rely on which thread holds which element"
        raise error("`T.Fragment` layouts are not supported", hint)


def annotate_layout(layout_map: Mapping[Any, Any]) -> None:
    for layout in layout_map.values():
        refuse_thread_layout(layout)


def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """Asks for blocks to run in bands of this width, which keeps their inputs in the L2 cache."""
    if enable:
        builder().set_panel(static_int(panel_size, "`panel_size`"), here())


def assume(condition: Any) -> None:
    builder().assume(lift(condition), here())


def _ignored(*args: Any, **kwargs: Any) -> None:
    """The compiler places fences, budgets registers and orders launches by itself."""


annotate_consumer_reg_alloc = annotate_producer_reg_dealloc = annotate_min_blocks_per_sm = _ignored
disable_warp_group_reg_alloc = set_max_nreg = no_set_max_nreg = _ignored
fence_proxy_async = pdl_sync = pdl_trigger = annotate_l2_hit_ratio = func_attr = _ignored
# An operation with an effect is recorded when it is called, and foreign source can be reached only
# through `call_extern`, which is refused.
evaluate = import_source = _ignored
