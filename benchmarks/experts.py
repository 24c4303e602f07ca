"""The suites of `operators.py` for routing, grouped products and a whole layer of experts."""

import torch

import references as ref
from narrow import LONG, normal, reading
from tilewright import ops
from timing import H100_BYTES_PER_MICROSECOND, rotate, rotation_microseconds

HIDDEN, WIDTH = 7168, 2048
EXPERT_WEIGHTS = [(2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)]
# The microseconds of `route` that are aimed at, by tokens.
ROUTE_AIMS = {1: 2.0, 16384: 12.0}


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


SUITES = [contiguous, masked, route, moe]
