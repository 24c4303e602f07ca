"""What a program may say about how its configurations are checked and timed."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.capture.errors import error
from tilewright.profiler import TensorSupplyType

_HINTS = {"cache_input_tensors", "early_stop", "early_stop_factor", "use_pipeline", "verbose"}


@dataclasses.dataclass(frozen=True)
class Settings:
    warmup: float = 25
    rep: float = 100
    """With `warmup`, the milliseconds that timing one configuration takes."""
    timeout: float = 100
    """The seconds that one run may take."""
    backend: str = "event"
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    supply_prog: Callable[..., Any] | None = None
    ref_prog: Callable[..., Any] | None = None
    manual_check_prog: Callable[..., Any] | None = None
    skip_check: bool = False
    rtol: float = 1e-2
    atol: float = 1e-2
    max_mismatched_ratio: float = 0.01
    do_not_specialize: Sequence[str] = ()
    """Arguments that do not select a kernel. A tuned one is searched even if the call gives it."""

    def updated(self, changes: Mapping[str, Any]) -> Settings:
        known = {field.name for field in dataclasses.fields(self)}
        for name in sorted(changes.keys() - known - _HINTS):
            warnings.warn(f"the autotuner has no setting `{name}`, and ignores it", stacklevel=3)
        given = {name: changes[name] for name in known if changes.get(name) is not None}
        for name, value in given.items():
            if name.endswith("_prog") and not callable(value):
                raise error(f"`{name}` must be a function, but is {value!r}")
            if name in ("warmup", "rep", "timeout") and not _is_duration(value):
                raise error(f"`{name}` must be a time that is not negative, but is {value!r}")
        return dataclasses.replace(self, **given)

    @property
    def checks_against_reference(self) -> bool:
        return self.ref_prog is not None and not self.skip_check

    def describe_check(self) -> list[Any]:
        """A winner under one check need not pass another."""
        programs = self.ref_prog, self.manual_check_prog
        names = [getattr(each, "__qualname__", type(each).__name__) for each in programs]
        return [self.skip_check, *names, self.rtol, self.atol, self.max_mismatched_ratio]


def _is_duration(value: Any) -> bool:
    return isinstance(value, int | float) and value >= 0
