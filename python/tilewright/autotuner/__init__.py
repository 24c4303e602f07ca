"""Chooses the fastest of a kernel's configurations, and remembers it."""

from tilewright.autotuner.tuners import AutoTuner, autotune, set_autotune_inputs

__all__ = ["AutoTuner", "autotune", "set_autotune_inputs"]
