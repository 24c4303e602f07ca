import pytest
import tilelang as tl
import tilelang.language.dtypes
import tilelang.testing
from tilelang import DataType, jit, tvm
from tilelang import language as T
from tilelang.autotuner import *  # noqa: F403
from tilelang.carver.arch import CDNA, driver
from tilelang.carver.template import MatmulTemplate
from tilelang.contrib import nvcc
from tilelang.cuda.intrinsics import get_swizzle_layout
from tilelang.engine.callback import register_cuda_postproc_callback
from tilelang.intrinsics import make_mma_swizzle_layout
from tilelang.intrinsics.mma_macro_generator import TensorCoreIntrinEmitter
from tilelang.jit.kernel import JITKernel
from tilelang.language.copy import copy
from tilelang.language.fp8 import determine_fp8_type
from tilelang.profiler.bench import do_bench
from tilelang.tileop.base import GemmWarpPolicy
from tilelang.transform import PassConfigKey, simplify_prim_func
from tilelang.utils.target import determine_target
from tilelang.utils.tensor import TensorSupplyType
from tvm import tir, tirx

import tilewright

assert {"autotune", "AutoTuner", "set_autotune_inputs"} <= globals().keys()
assert (
    jit is tilewright.jit
    and T.copy is tilewright.language.copy
    and do_bench is tl.profiler.do_bench
)
assert tl.jit is jit and JITKernel is tl.JITKernel and copy is T.copy
assert tvm.DataType("half").bits == DataType(tilelang.language.dtypes.float16).bits == 16
assert GemmWarpPolicy is T.GemmWarpPolicy and TensorSupplyType is tl.TensorSupplyType
assert PassConfigKey.TL_DISABLE_TMA_LOWER == "tl.disable_tma_lower"
assert tl.math.next_power_of_2(5) == 8 and simplify_prim_func(len) is len
assert get_swizzle_layout is tl.layout.get_swizzle_layout and callable(make_mma_swizzle_layout)
assert determine_fp8_type("e5m2") == "float8_e5m2"
assert tirx.reinterpret("float32", tir.const(0x3F800000, "uint32")).value == 1
assert isinstance(T.dynamic("n") + 1, tirx.PrimExpr)
assert nvcc.parse_compute_version(nvcc.get_target_compute_version(determine_target())) == (9, 0)
assert driver.get_num_sms() == 8
assert TensorCoreIntrinEmitter(warp_row_tiles=32, warp_col_tiles=16).warp_rows == 2
tl.disable_cache(), tl.cache.clear_cache(), tl.set_log_level("WARNING")

for name in (CDNA, MatmulTemplate, register_cuda_postproc_callback):
    with pytest.raises(tilewright.Error, match=r"imports.py:\d+: .*tilelang.* is not supported"):
        name()
print("done")
