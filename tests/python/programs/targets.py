import sys

import numpy
import tilelang
import tilelang.language as T
from tilelang.language import tcgen05_gemm


@T.prim_func
def grow(X: T.Tensor(1, "float32")):
    with T.Kernel(1, threads=1):
        X[0] = T.__exp(X[0])


assert callable(tcgen05_gemm) and not hasattr(T, "alloc_tmem")
for target in sys.argv[1:]:
    kernel, x = tilelang.compile(grow, target=target), numpy.zeros(1, "float32")
    kernel(x)
    assert x[0] == 1
    print(kernel.target)
