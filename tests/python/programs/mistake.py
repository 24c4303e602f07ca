import tilelang.language as T


@T.prim_func
def kernel(A: T.Tensor(4, "int32")):
    with T.Kernel(1):
        A[0] = 0
        A[0, 0] = 1
