"""Element-wise programs: sums, fused expressions, and a tour of the vector operations."""

import math

import tilelang
import tilelang.language as T
import torch
import torch.nn.functional as F

from checking import compare, normal, run


@tilelang.jit(target="npuir")
def add_prefix(N, block=1024):
    """Adds the first `length` elements, and leaves the rest of `C` alone."""
    Vector = T.Tensor((N,), "float32")

    @T.prim_func
    def add_prefix(A: Vector, B: Vector, C: Vector, length: T.int32):
        with T.Kernel(T.ceildiv(N, block), is_npu=True) as (cid, _):
            a, b = T.alloc_ub((block,), "float32"), T.alloc_ub((block,), "float32")
            start = cid * block
            live = T.min(block, length - start)
            with T.rs("PIPE_MTE2"):
                T.copy(A[start], a, size=[live])
                T.copy(B[start], b, size=[live])
                T.set_flag("PIPE_V", 0)
            with T.rs("PIPE_V"):
                T.wait_flag("PIPE_MTE2", 0)
                T.vadd(a, b, a)
            T.pipe_barrier("PIPE_ALL")
            T.copy(a, C[start], size=[live])

    return add_prefix


@tilelang.jit(target="npuir", out_idx=-1)
def add(M, N, dtype, rows=32, cols=256):
    """`M` and `N` may be dynamic."""
    Matrix = T.Tensor((M, N), dtype)

    @T.prim_func
    def add(A: Matrix, B: Matrix, C: Matrix):
        with T.Kernel(T.ceildiv(M, rows) * T.ceildiv(N, cols), is_npu=True) as (cid, _):
            a, b = T.alloc_shared((rows, cols), dtype), T.alloc_shared((rows, cols), dtype)
            across = T.ceildiv(N, cols)
            top, left = cid // across * rows, cid % across * cols
            live = [T.min(rows, M - top), T.min(cols, N - left)]
            T.copy(A[top, left], a, size=live)
            T.copy(B[top, left], b, size=live)
            T.vadd(a, b, a)
            T.copy(a, C[top, left], size=live)

    return add


@tilelang.jit(target="npuir", out_idx=-1)
def persistent_add(M, N, blocks=20, rows=32, cols=128):
    """A fixed number of blocks take the tiles in turn, half a tile to each vector unit."""
    Matrix, across, half = T.Tensor((M, N), "float16"), T.ceildiv(N, cols), rows // 2

    @T.prim_func
    def persistent_add(A: Matrix, B: Matrix, C: Matrix):
        with T.Kernel(blocks, is_npu=True) as (cid, vid), T.Scope("Vector"):
            a, b = T.alloc_ub((half, cols), "float16"), T.alloc_ub((half, cols), "float16")
            for tile in range(cid, T.ceildiv(M, rows) * across, blocks):
                top, left = tile // across * rows + vid * half, tile % across * cols
                T.copy(A[top, left], a)
                T.copy(B[top, left], b)
                T.vadd(a, b, a)
                T.copy(a, C[top, left])

    return persistent_add


@tilelang.jit(target="npuir", out_idx=-1)
def add_first_row(M, N, rows=32):
    Matrix = T.Tensor((M, N), "float32")

    @T.prim_func
    def add_first_row(A: Matrix, B: Matrix, C: Matrix):
        with T.Kernel(T.ceildiv(M, rows), is_npu=True) as (cid, _):
            a, row = T.alloc_ub((rows, N), "float32"), T.alloc_ub((1, N), "float32")
            T.copy(A[cid * rows, 0], a)
            T.copy(B[0, 0], row)
            T.vadd(a, row, a)
            T.copy(a, C[cid * rows, 0])

    return add_first_row


@tilelang.jit(target="npuir", out_idx=-1)
def expressions(N, block=1024):
    """`T.Parallel` leaves the choice of vector operations to the compiler."""
    Vector = T.Tensor((N,), "float32")

    @T.prim_func
    def expressions(A: Vector, B: Vector, Out: T.Tensor((5, N), "float32")):
        with T.Kernel(T.ceildiv(N, block), is_npu=True) as (cid, _):
            a, b = T.alloc_shared((block,), "float32"), T.alloc_shared((block,), "float32")
            out = T.alloc_shared((5, block), "float32")
            T.copy(A[cid * block], a)
            T.copy(B[cid * block], b)
            for i in T.Parallel(block):
                out[0, i] = a[i] + b[i]
                out[1, i] = 2.78 - a[i] + 3.14 * b[i]
                out[2, i] = a[i] * B[2] + b[i]
                out[3, i] = T.exp(a[i] * b[i] + a[i] * B[0])
                out[4, i] = T.if_then_else(a[i] + b[i] > 1, -2.78, b[i] + 3.14 * a[i])
            T.copy(out, Out[0, cid * block])

    return expressions


@tilelang.jit(target="npuir", out_idx=-1)
def apply(function, M, N, dtype, rows=8):
    """`function(x, y, spare)` turns a tile `x` into `y`, and may overwrite `x` and `spare`."""

    @T.prim_func
    def apply(X: T.Tensor((M, N), dtype), Y: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(M, rows), is_npu=True) as (cid, _):
            x = T.alloc_ub((rows, N), dtype)
            y = T.alloc_ub((rows, N), dtype)
            spare = T.alloc_ub((rows, N), dtype)
            T.copy(X[cid * rows, 0], x)
            function(x, y, spare)
            T.copy(y, Y[cid * rows, 0])

    return apply


def relu6(x, y, spare):
    T.vrelu(x, y)
    T.vmin(y, 6, y)


def gelu(x, y, spare):
    T.vmul(x, math.sqrt(0.5), y)
    T.verf(y, y)
    T.vadd(y, 1, y)
    T.vmul(y, x, y)
    T.vmul(y, 0.5, y)


def mish(x, y, spare):
    """x tanh(softplus(x)), with softplus(x) = relu(x) + ln(1 + exp(-|x|)) against overflow."""
    T.vabs(x, y)
    T.vmul(y, -1, y)
    T.vexp(y, y)
    T.vadd(y, 1, y)
    T.vln(y, y)
    T.vrelu(x, spare)
    T.vadd(y, spare, y)
    T.vtanh(y, y)
    T.vmul(y, x, y)


def gray_code(x, y, spare):
    T.vshr(x, 1, y)
    T.vxor(x, y, y)


def reverse_byte(x, y, spare):
    """Swaps a byte's nibbles, then its pairs of bits, then its neighbouring bits."""
    for distance, mask in ((4, 0x0F), (2, 0x33), (1, 0x55)):
        T.vshr(x, distance, spare)
        T.vand(spare, mask, spare)
        T.vand(x, mask, x)
        T.vshl(x, distance, x)
        T.vor(x, spare, x)
    T.copy(x, y)


@tilelang.jit(target="npuir", out_idx=[0, 1])
def rotary_tables(M, N, rows=8):
    """The cosine and the sine of position / 10000 ** (column / N)."""

    @T.prim_func
    def rotary_tables(Cos: T.Tensor((M, N), "float32"), Sin: T.Tensor((M, N), "float32")):
        with T.Kernel(T.ceildiv(M, rows), is_npu=True) as (cid, _):
            exponent, rate = T.alloc_ub((1, N), "float32"), T.alloc_ub((1, N), "float32")
            angle, out = T.alloc_ub((rows, N), "float32"), T.alloc_ub((rows, N), "float32")
            T.arange(exponent, [0, 1])
            T.vdiv(exponent, -N, exponent)
            T.vbrc(10000, rate)
            T.vpow(rate, exponent, rate)
            T.arange(angle, [1, 0], cid * rows)
            T.vmul(angle, rate, angle)
            T.vcos(angle, out)
            T.copy(out, Cos[cid * rows, 0])
            T.vsin(angle, out)
            T.copy(out, Sin[cid * rows, 0])

    return rotary_tables


@tilelang.jit(target="npuir", out_idx=-1)
def summarise(M, N, rows=8):
    """Each row's count of NaNs, and the least and the sum of magnitudes of its other elements."""

    @T.prim_func
    def summarise(X: T.Tensor((M, N), "float32"), Out: T.Tensor((M, 3), "float32")):
        with T.Kernel(T.ceildiv(M, rows), is_npu=True) as (cid, _):
            x, y = T.alloc_ub((rows, N), "float32"), T.alloc_ub((rows, N), "float32")
            missing, out = T.alloc_ub((rows, N), "bool"), T.alloc_ub((rows, 3), "float32")
            T.copy(X[cid * rows, 0], x)
            T.vcmp(x, x, missing, "eq")
            T.vnot(missing, missing)
            T.vcast(missing, y)
            T.reduce_sum(y, out[:, 0:1])
            T.vbrc(T.infinity("float32"), y)
            T.vselect(missing, y, x, y)
            T.reduce_min(y, out[:, 1:2])
            T.clear(y)
            T.vselect(missing, y, x, y)
            T.reduce_abssum(y, out[:, 2:3])
            T.copy(out, Out[cid * rows, 0])

    return summarise


@tilelang.jit(target="npuir", out_idx=-1)
def crop(M, N, rows=16):
    """Drops a border of one element. The cube unit can move data too, by way of L1."""

    @T.prim_func
    def crop(X: T.Tensor((M, N), "float16"), Y: T.Tensor((M - 2, N - 2), "float16")):
        with T.Kernel(T.ceildiv(M - 2, rows), is_npu=True) as (cid, _), T.Scope("Cube"):
            tile = T.alloc_L1((rows, N - 2), "float16")
            T.load_nd2nz(X[cid * rows + 1, 1], tile)
            T.store_nz2nd(tile, Y[cid * rows, 0])

    return crop


def compare_sum(name, c, a, b):
    """A lone addition is rounded correctly."""
    expected = (a.double() + b.double()).to(a.dtype).double()
    compare(f"{name} at {' x '.join(map(str, a.shape))}", c, expected, 0)


def check_prefix(N, length, *tile):
    a, b = normal(N), normal(N)
    c = a.clone()
    add_prefix(N, *tile)(a, b, c, length)
    b[length:] = 0
    compare_sum("add_prefix", c, a, b)


def check_add(M, N, *tile):
    a, b = normal(M, N), normal(M, N)
    compare_sum("add", add(M, N, "float32", *tile)(a, b), a, b)


def check_dynamic(shapes, *tile):
    kernel = add(T.dynamic("M"), T.dynamic("N"), "float16", *tile)
    for shape in shapes:
        a, b = normal(*shape, dtype=torch.float16), normal(*shape, dtype=torch.float16)
        compare_sum("dynamic add", kernel(a, b), a, b)


def check_persistent(M, N, *tile):
    a, b = normal(M, N, dtype=torch.float16), normal(M, N, dtype=torch.float16)
    compare_sum("persistent_add", persistent_add(M, N, *tile)(a, b), a, b)


def check_broadcast(M, N):
    a, b = normal(M, N), normal(M, N)
    compare_sum("add_first_row", add_first_row(M, N)(a, b), a, b[0])


def check_expressions(N, *tile):
    a, b = normal(N), normal(N)
    out, large = expressions(N, *tile)(a, b), a + b > 1
    a, b = a.double(), b.double()
    expected = [a + b, 2.78 - a + 3.14 * b, a * b[2] + b, (a * b + a * b[0]).exp()]
    expected.append(torch.where(large, -2.78, b + 3.14 * a))
    for row, reference in enumerate(expected):
        compare(f"expression {row} at {N}", out[row], reference, 4e-6)


def check_base_two(M, N):
    x = normal(M, N, dtype=torch.float16)
    x[0, :2] = torch.tensor([-math.inf, 16])
    expected = x.double().exp2()
    expected[0, 1] = math.inf
    compare(f"exp2 at {M} x {N}", apply(T.vexp2, M, N, "float16")(x), expected, 5e-4)
    x = x.abs() + 0.01
    x[0, 1] = 0
    compare(f"log2 at {M} x {N}", apply(T.vlog2, M, N, "float16")(x), x.double().log2(), 5e-4)


def check_activations(M, N):
    x = 4 * normal(M, N)
    for function, reference in ((relu6, F.relu6), (gelu, F.gelu), (mish, F.mish)):
        y = apply(function, M, N, "float32")(x)
        compare(f"{function.__name__} at {M} x {N}", y, reference(x.double()), 1e-6)


def check_bits(M, N):
    x = torch.randint(256, (M, N), dtype=torch.int32, device="npu")
    mirrored = sum((x >> bit & 1) << 7 - bit for bit in range(8))
    for function, expected in ((gray_code, x ^ x >> 1), (reverse_byte, mirrored)):
        y = apply(function, M, N, "int32")(x)
        compare(f"{function.__name__} at {M} x {N}", y, expected.double(), 0)


def check_rotary(M, N):
    position, column = (torch.arange(n, dtype=torch.float64, device="npu") for n in (M, N))
    angle = position[:, None] / 10000 ** (column / N)
    tables, expected = torch.stack(rotary_tables(M, N)()), torch.stack([angle.cos(), angle.sin()])
    compare(f"rotary_tables at {M} x {N}", tables, expected, 3e-7 * M)  # Angles reach M.


def check_summary(M, N):
    x = normal(M, N)
    x[x > 1] = math.nan
    y = x.double()
    expected = [y.isnan().sum(1), y.nan_to_num(math.inf).amin(1), y.abs().nansum(1)]
    compare(f"summarise at {M} x {N}", summarise(M, N)(x), torch.stack(expected, 1), 1e-6)


def check_crop(M, N):
    x = normal(M, N, dtype=torch.float16)
    compare(f"crop at {M} x {N}", crop(M, N)(x), x[1:-1, 1:-1].double(), 0)


TOUR = check_activations, check_bits, check_rotary, check_summary, check_crop
SMALL = [
    (check_prefix, 150, 77, 64),
    (check_add, 11, 21, 8, 16),
    (check_dynamic, [(9, 17), (1, 3), (0, 5)], 8, 16),
    (check_persistent, 19, 21, 4, 8, 16),
    (check_broadcast, 35, 9),
    (check_expressions, 77, 64),
    (check_base_two, 9, 13),
    *((check, 11, 13) for check in TOUR),
]
FULL = [
    (check_prefix, 4096, 4096),
    (check_add, 1024, 1024),
    (check_dynamic, [(128, 256), (256, 128), (77, 88)]),
    (check_persistent, 512, 512),
    (check_broadcast, 256, 256),
    (check_expressions, 4096),
    (check_base_two, 16, 16),
    *((check, 256, 256) for check in TOUR),
]

if __name__ == "__main__":
    run(SMALL, FULL)
