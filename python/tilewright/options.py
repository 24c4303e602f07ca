"""`pass_configs`: the switches that a program may set for its own compilation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilewright import _core


class _AnyMember(type):
    def __getattr__(cls, name: str) -> str:
        if not name.isupper():
            raise AttributeError(name)
        return cls(name.lower().replace("_", ".", 1))  # type: ignore[no-any-return]


class PassConfigKey(str, metaclass=_AnyMember):
    """Every name is a member: `TL_DISABLE_WGMMA` is `"tl.disable_wgmma"`. Most are only hints."""

    @property
    def value(self) -> str:
        return str(self)


def to_options(pass_configs: Mapping[str, Any] | None) -> _core.Options:
    chosen = {str(key) for key, value in (pass_configs or {}).items() if value}
    options = _core.Options()
    options.fast_math = "tl.enable_fast_math" in chosen and "tl.disable_fast_math" not in chosen
    options.implicit_barriers = "tl.disable_thread_storage_sync" not in chosen
    options.warp_specialize = "tl.disable_warp_specialized" not in chosen
    options.tma = "tl.disable_tma_lower" not in chosen
    options.wgmma = "tl.disable_wgmma" not in chosen
    return options
