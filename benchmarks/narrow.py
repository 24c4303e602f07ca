"""The suites of `operators.py` for integers, 4-bit weights and GGUF.

Weights are read once, so a plain read of them takes their bytes over the memory limit.
"""

import itertools

import torch

import references as ref
from formats import FOUR_BITS, checkpoint, packed
from gguf_weights import assert_product, decoded, random_blocks
from tilewright import ops
from timing import H100_BYTES_PER_MICROSECOND, rotate, rotation_microseconds

SIDES = (4096, 8192)
WEIGHTS = [(14336, 4096), (7168, 16384)]
LONG = 4096


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def reading(*tensors):
    return sum(tensor.nbytes for tensor in tensors) / H100_BYTES_PER_MICROSECOND


def integers():
    def inputs(side):
        a, b = torch.randint(-8, 8, (2, side, side), dtype=torch.int8)
        full = torch.randint(-128, 128, (2, side, side), dtype=torch.int8)
        return [*full, packed(a, 4), packed(b, 4), a, b]

    ours = {
        "int8": lambda a, b, *_: ops.matmul(a, b, transpose_b=True),
        "int4": lambda _, __, a, b, *___: ops.matmul(a, b, transpose_b=True, in_dtype="int4"),
    }
    for side in SIDES:
        rotation = rotate(lambda side=side: inputs(side), 1 << 30)
        peer = rotation_microseconds(lambda a, b, *_: torch._int_mm(a, b.T), rotation)
        for (name, call), (a, b) in zip(
            ours.items(), (rotation[0][:2], rotation[0][4:]), strict=True
        ):
            assert torch.equal(call(*rotation[0]), torch._int_mm(a, b.T))
            taken = rotation_microseconds(call, rotation)
            yield (name, side), taken, {f"cuBLAS int8, in {name}": peer / taken}


def four_bits(rows):
    for n, k in WEIGHTS:
        floats = rotate(lambda n=n, k=k: [normal(n, k)])
        for format in FOUR_BITS:
            parts, values = checkpoint(format, (n, k))
            weights = rotate(lambda p=parts, f=format: [ops.prepare_weight(p, f)])
            for m in rows:
                x = normal(m, k)
                ref.assert_product(ops.linear(x, *weights[0])[-4:], x[-4:], values)
                taken = rotation_microseconds(lambda w, x=x: ops.linear(x, w), weights)
                peer = rotation_microseconds(lambda w, x=x: x @ w.T, floats)
                ratios = {"cuBLAS bf16": peer / taken, "a read": reading(*weights[0]) / taken}
                yield (format, m, n, k), taken, ratios


def four_bits_decode():
    return four_bits((1, 4, 8, 16))


def four_bits_64():
    return four_bits((64,))


def four_bits_prefill():
    return four_bits((LONG,))


def gguf():
    for name, (n, k) in itertools.product(("q4_0", "q4_k", "q6_k", "q8_0"), WEIGHTS):
        given, x = random_blocks(name, n, k), normal(1, k)
        weights = rotate(lambda g=given, name=name: [ops.prepare_weight(g, f"gguf_{name}")])
        y = ops.linear(x, *weights[0], out_dtype=torch.float32)
        assert_product(y[:, -64:], x, decoded(name, given[-64:]))
        taken = rotation_microseconds(lambda w, x=x: ops.linear(x, w), weights)
        yield (name, n, k), taken, {f"a read, in {name}": reading(*weights[0]) / taken}


SUITES = [integers, four_bits_decode, four_bits_64, four_bits_prefill, gguf]
