"""The suites of `operators.py` for integers, 4-bit weights and experts.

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
HIDDEN, WIDTH = 7168, 2048
EXPERT_WEIGHTS = [(2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)]
LONG = 4096
# The microseconds of `route` that are aimed at, by tokens.
ROUTE_AIMS = {1: 2.0, 16384: 12.0}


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
        "int8": lambda a, b, *_: ops.matmul(a, b, True),
        "int4": lambda _, __, a, b, *___: ops.matmul(a, b, True, in_dtype="int4"),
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


def fp8_experts(count, n, k):
    codes = torch.cat([normal(1, n, k).to(ref.E4M3) for _ in range(count)])
    return ops.prepare_weight((codes, ref.powers_of_two(count, n // 128, k // 128, spread=3) / 64))


def check_last_expert(result, x, weight):
    """`result` and `x` have some of its rows."""
    values = ref.dequantize(weight.codes[-1], weight.scales[-1])
    ref.assert_product(result, ref.dequantize(*x), values, fp8=True)


def contiguous():
    row_experts = torch.arange(8, dtype=torch.int32).repeat_interleave(LONG)
    for n, k in EXPERT_WEIGHTS:
        codes, scales = ops.quantize(normal(8 * LONG, k), scale="pow2")
        x, weight = (codes, scales.T.contiguous().T), fp8_experts(8, n, k)
        result = ops.grouped_linear(x, weight, row_experts=row_experts)
        check_last_expert(result[-4:], (codes[-4:], scales[-4:]), weight)
        taken = rotation_microseconds(
            lambda x, w: ops.grouped_linear(x, w, row_experts=row_experts), [(x, weight)] * 2
        )
        one = ops.prepare_weight((weight.codes[0], weight.scales[0]))
        yield (
            (n, k),
            taken,
            {"our dense": rotation_microseconds(ops.linear, [(x, one)] * 2) / taken},
        )


def masked():
    counts = torch.randint(14, 27, (32,), dtype=torch.int32)
    for n, k in EXPERT_WEIGHTS:
        x, weight = ops.quantize(normal(32, LONG, k), scale="pow2"), fp8_experts(32, n, k)

        def call(x, weight):
            return ops.grouped_linear(x, weight, counts, expected_rows=20)

        check_last_expert(call(x, weight)[-1, :4], [part[-1, :4] for part in x], weight)
        taken = rotation_microseconds(call, [(x, weight)] * 2)
        least = reading(weight) + int(counts.sum()) * (k + 2 * n) / H100_BYTES_PER_MICROSECOND
        yield (n, k), taken, {"the memory limit": least / taken}


def route():
    grouped = {"bias": torch.rand(256), "groups": 8, "top_groups": 4}
    for tokens, aim in ROUTE_AIMS.items():
        rotation = rotate(lambda tokens=tokens: [torch.randn(tokens, 256)])
        best = rotation[0][0].sort(descending=True, stable=True).indices[:, :8]
        assert torch.equal(ops.route(*rotation[0], 8)[1].long(), best)
        peer = rotation_microseconds(lambda x: x.softmax(-1).topk(8), rotation)
        for scoring, options in (("softmax", {}), ("sigmoid", grouped)):
            taken = rotation_microseconds(
                lambda x, s=scoring, o=options: ops.route(x, 8, s, **o), rotation
            )
            yield (
                (scoring, tokens),
                taken,
                {"the aim": aim / taken, "torch's softmax": peer / taken},
            )


def moe():
    gate_up, down = (fp8_experts(32, n, k) for n, k in EXPERT_WEIGHTS)
    x, (weights, experts) = normal(64, HIDDEN), ops.route(torch.randn(64, 32), 8)
    rows, counts, places = ops.permute(x, experts, 32)
    hidden = ops.swiglu_quantize(ops.grouped_linear(rows, gate_up, counts), scale="pow2")
    by_steps = ops.combine(ops.grouped_linear(hidden, down, counts), places, weights)
    assert torch.equal(ops.moe(x, gate_up, down, weights, experts), by_steps)
    taken = rotation_microseconds(ops.moe, [(x, gate_up, down, weights, experts)] * 2)
    yield (64,), taken, {"a read": reading(gate_up, down) / taken}


SUITES = [
    integers, four_bits_decode, four_bits_64, four_bits_prefill, gguf, contiguous, masked, route,
    moe,
]  # fmt: skip
