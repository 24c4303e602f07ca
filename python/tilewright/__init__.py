"""Tilewright compiles tile programs for GPUs and CPUs, and checks them on a simulator."""

from tilewright import autotuner, language, layout, ops, profiler, testing
from tilewright._core import ArgumentError, CheckError, CompileError, Error
from tilewright.autotuner import autotune
from tilewright.compat import install_as_tilelang
from tilewright.compiler import JITKernel, compile, forbid_compiling
from tilewright.decorator import jit
from tilewright.math import cdiv, next_power_of_2
from tilewright.options import PassConfigKey
from tilewright.profiler import TensorSupplyType

__version__ = "0.1.0"
__all__ = [
    "ArgumentError",
    "CheckError",
    "CompileError",
    "Error",
    "JITKernel",
    "PassConfigKey",
    "TensorSupplyType",
    "autotune",
    "autotuner",
    "cdiv",
    "compile",
    "forbid_compiling",
    "install_as_tilelang",
    "jit",
    "language",
    "layout",
    "next_power_of_2",
    "ops",
    "profiler",
    "testing",
]
