import sys

import numpy
import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=1, target="c")
def make_square(n):
    @T.prim_func
    def square(X: T.Tensor(n, "float32"), Y: T.Tensor(n, "float32")):
        with T.Kernel(n, is_cpu=True) as i:
            Y[i] = X[i] * X[i]

    return square


if __name__ == "__main__":
    kernel = make_square(4)
    assert kernel(numpy.arange(4, dtype="float32")).tolist() == [0, 1, 4, 9]
    print(kernel.target, sys.argv[1:])
