"""Whole programs for the other layers of a model, each against torch."""

import pytest
import torch

import tilewright
import tilewright.language as T
from harness import assert_equal, ints, small

pytestmark = pytest.mark.usefixtures("target")

F16, F32 = T.float16, T.float32


def test_a_grouped_gemm_finds_its_group_by_searching():
    @tilewright.jit
    def grouped(X, W, Sizes, tiles: T.int32):
        rows = T.dynamic("rows")
        groups, K, N = T.const("groups, K, N")
        X: T.Tensor((rows, K), F16)
        W: T.Tensor((groups, K, N), F16)
        Sizes: T.Tensor(groups, T.int32)
        Y = T.empty((rows, N), F32)
        with T.Kernel(tiles, T.ceildiv(N, 64)) as (bx, by):
            x, w = T.alloc_shared((64, 32), F16), T.alloc_shared((32, 64), F16)
            acc = T.alloc_fragment((64, 64), F32)
            group, start, tile = (
                T.alloc_var("int32"),
                T.alloc_var("int32"),
                T.alloc_var("int32", bx),
            )
            while tile >= T.ceildiv(Sizes[group], 64):
                tile -= T.ceildiv(Sizes[group], 64)
                start += Sizes[group]
                group += 1
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, 32), num_stages=2):
                T.copy(X[start + tile * 64, k * 32], x)
                T.copy(W[group, k * 32, by * 64], w)
                T.gemm(x, w, acc)
            for i, j in T.Parallel(64, 64):
                if tile * 64 + i < Sizes[group]:
                    Y[start + tile * 64 + i, by * 64 + j] = acc[i, j]
        return Y

    sizes = [70, 0, 3, 64]
    x, w = small(137, 96, dtype=torch.float16), small(4, 96, 72, dtype=torch.float16)
    expected = [part.float() @ w[group].float() for group, part in enumerate(x.split(sizes))]
    assert_equal(grouped(x, w, ints(*sizes), 4), torch.cat(expected))


def test_stream_k_shares_tiles_between_blocks():
    M, N, K, blocks = 128, 192, 160, 4
    steps, columns = K // 32, N // 64
    work = M // 64 * columns * steps

    @tilewright.jit
    def stream_k(A: T.Tensor((M, K), F16), B: T.Tensor((N, K), F16), C: T.Tensor((M, N), F32)):
        with T.Kernel(blocks) as block:
            a, b = T.alloc_shared((64, 32), F16), T.alloc_shared((64, 32), F16)
            acc = T.alloc_fragment((64, 64), F32)
            at, last = T.alloc_var(T.int32, block * work // blocks), (block + 1) * work // blocks
            while at < last:
                tile, end = at // steps, T.min(at + steps - at % steps, last)
                row, column = tile // columns * 64, tile % columns * 64
                T.clear(acc)
                for k in T.Pipelined(end - at, num_stages=3):
                    T.copy(A[row, (k + at % steps) * 32], a)
                    T.copy(B[column, (k + at % steps) * 32], b)
                    T.gemm(a, b, acc, transpose_B=True)
                if end - at == steps:
                    T.copy(acc, C[row, column])
                else:
                    T.atomic_add(C[row, column], acc)
                at = end

    a, b, c = small(M, K, dtype=torch.float16), small(N, K, dtype=torch.float16), torch.zeros(M, N)
    stream_k(a, b, c)
    assert_equal(c, a.float() @ b.float().T)


def test_a_gated_layer_with_weights_unpacked_in_registers():
    N, K = 64, 256

    def nibble(byte, position):
        return ((byte >> (position * 4).astype("uint8")) & T.uint8(15)).astype(F16) - 8

    @tilewright.jit
    def gated(X: T.Tensor((16, K), F16), Gate: T.Tensor((N, K), F16), Up):
        Up: T.Tensor((N, K // 2), T.uint8)
        Y = T.empty((N, 16), F32)
        with T.Kernel(1):
            x, gate = T.alloc_shared((16, 64), F16), T.alloc_shared((N, 64), F16)
            packed, held = T.alloc_shared((N, 32), T.uint8), T.alloc_fragment((N, 32), T.uint8)
            up = T.alloc_fragment((N, 64), F16)
            gates, ups = T.alloc_fragment((N, 16), F32), T.alloc_fragment((N, 16), F32)
            T.clear(gates)
            T.clear(ups)
            for k in T.Pipelined(K // 64, num_stages=2):
                T.copy(X[0, k * 64], x)
                T.copy(Gate[0, k * 64], gate)
                T.copy(Up[0, k * 32], packed)
                T.copy(packed, held)
                for i, j in T.Parallel(N, 64):
                    up[i, j] = nibble(held[i, j // 2], j % 2)
                T.gemm(gate, x, gates, transpose_B=True)
                T.gemm(up, x, ups, transpose_B=True)
            for i, j in T.Parallel(N, 16):
                Y[i, j] = gates[i, j] * T.sigmoid(gates[i, j]) * ups[i, j]
        return Y

    x, gate = small(16, K, dtype=torch.float16), small(N, K, dtype=torch.float16)
    packed = torch.randint(0, 256, (N, K // 2)).byte()
    up = torch.stack([packed & 15, packed >> 4], -1).flatten(1).float() - 8
    expected = torch.nn.functional.silu(gate.float() @ x.float().T) * (up @ x.float().T)
    torch.testing.assert_close(gated(x, gate, packed), expected)


def test_a_convolution_as_an_implicit_gemm():
    batch, size, channels, filters = 2, 9, 32, 64

    @tilewright.jit
    def convolve(
        Image: T.Tensor((batch, size, size, channels), F16),
        Weights: T.Tensor((3, 3, channels, filters), F16),
    ):
        Y = T.empty((batch, size, size, filters), F16)
        with T.Kernel(T.ceildiv(batch * size * size, 64)) as block:
            patches, w = T.alloc_shared((64, 32), F16), T.alloc_shared((32, filters), F16)
            acc, staged = T.alloc_fragment((64, filters), F32), T.alloc_shared((64, filters), F16)
            flat_weights = T.Tensor((9 * channels, filters), F16, Weights.data)
            flat_y = T.Tensor((batch * size * size, filters), F16, Y.data)
            T.clear(acc)
            for k in T.Pipelined(9, num_stages=3):
                T.c2d_im2col(Image, patches, block, k, 3, 1, 1, 1)
                T.copy(flat_weights[k * 32, 0], w)
                T.gemm(patches, w, acc)
            T.copy(acc, staged)
            T.copy(staged, flat_y[block * 64, 0])
        return Y

    image, weights = small(batch, size, size, channels), small(3, 3, channels, filters)
    channels_first = image.permute(0, 3, 1, 2).double(), weights.permute(3, 2, 0, 1).double()
    expected = torch.conv2d(*channels_first, padding=1).permute(0, 2, 3, 1)
    assert_equal(convolve(image.half(), weights.half()), expected)


def test_top_k_by_repeated_maxima_breaks_ties_by_index():
    @tilewright.jit
    def top_k(Logits, k, rows=16):
        tokens, experts = T.const("tokens, experts")
        Logits: T.Tensor((tokens, experts), F32)
        Chosen = T.empty((tokens, k), T.int32)
        with T.Kernel(T.ceildiv(tokens, rows)) as block:
            logits, best = T.alloc_fragment((rows, experts), F32), T.alloc_fragment(rows, F32)
            places, first = (
                T.alloc_fragment((rows, experts), "int32"),
                T.alloc_fragment(rows, "int32"),
            )
            T.copy(Logits[block * rows, 0], logits)
            for rank in T.serial(k):
                T.reduce_max(logits, best, dim=1, clear=True)
                for i, j in T.Parallel(rows, experts):
                    places[i, j] = T.if_then_else(logits[i, j] == best[i], j, experts)
                T.reduce_min(places, first, dim=1)
                for i, j in T.Parallel(rows, experts):
                    logits[i, j] = T.if_then_else(j == first[i], -T.infinity(F32), logits[i, j])
                for i in T.Parallel(rows):
                    Chosen[block * rows + i, rank] = first[i]
        return Chosen

    logits = torch.randint(0, 20, (37, 72)).float()
    assert_equal(top_k(logits, 4), logits.sort(descending=True, stable=True).indices[:, :4])


def test_the_gradients_of_layer_norm_reduce_along_both_axes():
    rows, width = 24, 200

    @tilewright.jit
    def gradients(X: T.Tensor((rows, width), F32), dY: T.Tensor((rows, width), F32)):
        dX, dWeight = T.empty((rows, width)), T.empty(width)
        with T.Kernel(1, threads=256):
            x, dy, product = (T.alloc_fragment((rows, width), F32) for _ in range(3))
            mean, inverse, along = (T.alloc_fragment(rows, F32) for _ in range(3))
            across = T.alloc_fragment(width, F32)
            T.copy(X, x)
            T.copy(dY, dy)
            T.reduce_sum(x, mean)
            for i, j in T.Parallel(rows, width):
                x[i, j] -= mean[i] / width
                product[i, j] = x[i, j] * x[i, j]
            T.reduce_sum(product, inverse)
            for i in T.Parallel(rows):
                inverse[i] = T.rsqrt(inverse[i] / width + 1e-5)
            for i, j in T.Parallel(rows, width):
                x[i, j] *= inverse[i]
                product[i, j] = x[i, j] * dy[i, j]
            T.reduce_sum(product, across, dim=0)
            T.reduce_sum(product, along, dim=1)
            T.reduce_sum(dy, mean)
            for i, j in T.Parallel(rows, width):
                dX[i, j] = (dy[i, j] - (mean[i] + x[i, j] * along[i]) / width) * inverse[i]
            T.copy(across, dWeight)
        return dX, dWeight

    x, dy = torch.randn(rows, width, requires_grad=True), torch.randn(rows, width)
    weight = torch.ones(width, requires_grad=True)
    torch.nn.functional.layer_norm(x, (width,), weight).backward(dy)
    torch.testing.assert_close(gradients(x, dy), [x.grad, weight.grad])


def test_quantising_by_groups_through_a_reshaped_fragment():
    @tilewright.jit
    def quantize(X, group=32, rows=8):
        tokens, width = T.dynamic("tokens"), T.const("width")
        X: T.Tensor[(tokens, width), T.bfloat16]
        Codes, Scales = T.empty((tokens, width), T.float8_e4m3), T.empty((tokens, width // group))
        with T.Kernel(T.ceildiv(tokens, rows)) as block:
            x, amax = (
                T.alloc_fragment((rows, width), F32),
                T.alloc_fragment((rows, width // group), F32),
            )
            codes = T.alloc_shared((rows, width), T.float8_e4m3)
            T.copy(X[block * rows, 0], x)
            T.reduce_absmax(T.reshape(x, (rows, width // group, group)), amax, dim=2)
            for i, g in T.Parallel(rows, width // group):
                amax[i, g] = T.max(amax[i, g], 1e-4) / 448
            for i, j in T.Parallel(rows, width):
                codes[i, j] = T.clamp(x[i, j] / amax[i, j // group], -448, 448)
            T.copy(codes, Codes[block * rows, 0])
            T.copy(amax, Scales[block * rows, 0])
        return Codes, Scales

    x = torch.randn(19, 192).bfloat16()
    x[3] = 0
    groups = x.float().view(19, 6, 32)
    expected = groups.abs().amax(-1).clamp(min=1e-4) / torch.tensor([448.0])
    codes, scales = quantize(x)
    assert_equal(scales, expected)
    assert_equal(codes, (groups / expected[..., None]).clamp(-448, 448).flatten(1).to(codes.dtype))


def test_a_hadamard_transform_through_registers_shuffles_and_shared_memory():
    threads, each = 128, 4

    @T.macro
    def butterfly(values, other, upper):
        for e in T.unroll(each):
            values[e] = other[e] - values[e] if upper else values[e] + other[e]

    @tilewright.jit
    def hadamard(X: T.Tensor(threads * each, F32)):
        with T.Kernel(1, threads=threads):
            t = T.get_thread_binding()
            mine, other = T.alloc_local(each, F32), T.alloc_local(each, F32)
            exchange = T.alloc_shared((threads, each), F32)
            for e in T.vectorized(each):
                mine[e] = X[t * each + e]
            for level, pair in T.grid(2, 2):
                low = pair * (2 - level)
                high = low + (1 << level)
                mine[low], mine[high] = mine[low] + mine[high], mine[low] - mine[high]
            for level in T.serial(5):
                for e in T.serial(each):
                    other[e] = T.tvm_warp_shuffle(0xFFFFFFFF, mine[e], t % 32 ^ 1 << level, 32, 32)
                butterfly(mine, other, t >> level & 1)
            for level in T.serial(5, 7):
                T.copy(mine, exchange[t, :])
                T.copy(exchange[t ^ 1 << level, :], other)
                butterfly(mine, other, t >> level & 1)
            for e in T.vectorized(each):
                X[t * each + e] = mine[e]

    matrix = torch.ones(1, 1)
    for _ in range(9):
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    x = small(threads * each)
    expected = matrix @ x
    hadamard(x)
    assert_equal(x, expected)
