"""Permuting tokens, grouped products, combining, and the layer that they make."""

import pytest
import torch

import references as ref
from formats import FORMATS, FOUR_BITS, as_multiplied, checkpoint
from harness import assert_equal, assert_no_remarks, fails, ints, sweep
from tilewright import ArgumentError, ops


def experts_of(format, count, n, k):
    """A weight, and its values."""
    if format == "floats":
        weight = ref.varied(count * n, k, spread=3).view(count, n, k)
        return weight, weight.double()
    parts, values = checkpoint(format, (count, n, k))
    return ops.prepare_weight(parts, format), values


def assert_grouped(result, x, values, format, row_experts):
    rows, result = as_multiplied(x.flatten(0, -2), format), result.flatten(0, -2)
    for expert, own in enumerate(values):
        is_own = row_experts.flatten() == expert
        ref.assert_product(result[is_own], rows[is_own], own, fp8=format.startswith("fp8"))


def back_to_back(counts, rows):
    experts = torch.arange(len(counts)).repeat_interleave(counts)
    return torch.cat([experts, torch.full((rows,), -1)])[:rows]


@sweep(
    quick=3,
    sizes=[(5, 3, 4, 40), (700, 4, 6, 24), (37, 8, 300, 2100), (1, 1, 1, 1)],
    dtype=[torch.bfloat16, ref.E4M3, torch.float32],
    index=[torch.int32, torch.int64],
    first=[0, 2],
)
def test_permute_sorts_stably(target, sizes, dtype, index, first):
    tokens, k, count, width = sizes
    x, experts = ref.varied(tokens, width, dtype, 2), torch.randint(-1, count + 3, (tokens, k))
    rows, counts, places = ops.permute(x, experts.to(index), count, first_expert=first)
    own = experts.flatten() - first
    own = torch.where((own >= 0) & (own < count), own, count)
    order = own.sort(stable=True).indices
    assert_equal(counts, own.bincount(minlength=count + 1)[:count])
    assert_equal(places.flatten(), torch.where(own < count, order.argsort(), -1))
    assert rows.shape == (tokens * k, width) and rows.dtype == dtype
    assert_equal(rows[: counts.sum()], x.float()[order[: counts.sum()] // k])


@sweep(quick=3, k=[1, 8, 20], width=[8, 77, 1100], weighted=[False, True], adds=[False, True])
def test_combine(target, k, width, weighted, adds):
    rows, places = ref.varied(30, width), torch.randint(-3, 33, (2, 3, k))
    is_place = (places >= 0) & (places < 30)
    weights = torch.randn(2, 3, k).masked_fill(~is_place, torch.nan) if weighted else None
    add = torch.randn(2, 3, width) if adds else None
    factors = (weights.nan_to_num() if weighted else is_place).double()
    terms = rows.double()[places.clamp(0, 29)] * factors[..., None]
    exact, sizes = terms.sum(-2) + (add if adds else 0), terms.abs().sum(-2) + 4
    ref.assert_rounded(ops.combine(rows, places, weights, add), exact, sizes * k * 2**-24)


@sweep(
    quick=9,
    cases=45,
    format=["floats", *FORMATS],
    counts=[(3, 0, 17), (0, 0, 1), (70, 33, 0), (140, 9, 200)],
    sizes=[(72, 272), (136, 128), (35, 76)],
    layout=["counts", "masked", "row_experts"],
)
def test_grouped_linear(target, format, counts, sizes, layout):
    """Rows that have no expert hold NaNs, which must reach no other."""
    (n, k), counts = sizes, ints(*counts)
    weight, values = experts_of(format, 3, n, k)
    if layout == "masked":
        is_live = torch.arange(int(counts.max()) + 3) < counts[:, None]
        row_experts = torch.where(is_live, torch.arange(3)[:, None], -1)
    else:
        row_experts = back_to_back(counts, int(counts.sum()) + 5)
    x = ref.varied(row_experts.numel(), k).view(*row_experts.shape, k)
    given = x.masked_fill(row_experts[..., None] < 0, torch.nan)
    options = {"row_experts": row_experts} if layout == "row_experts" else {"counts": counts}
    assert_grouped(ops.grouped_linear(given, weight, **options), x, values, format, row_experts)


@pytest.mark.parametrize(
    "tiling",
    [(128, 256, 1, 1, 1, 1), (32, 128, 1, 2, 1, 1), (64, 64, 1, 2, 1, 1), (128, 128, 1, 1, 1, 1)],
    indirect=True,
    ids=str,
)
@pytest.mark.parametrize("format", ["fp8_block", "floats"])
def test_each_tiling_with_whole_and_short_tiles(tiling, format, monkeypatch):
    counts = ints(tiling[0] + 7, 0, tiling[0], 1)
    weight, values = experts_of(format, 4, tiling[1] + 24, 272)
    x = ref.varied(int(counts.sum()), 272)
    result = ops.grouped_linear(x, weight, counts)
    assert_grouped(result, x, values, format, back_to_back(counts, len(x)))
    assert ops.grouped_linear(x, weight, 0 * counts).shape == result.shape
    if format == "fp8_block":
        codes = ops.quantize(x)
        assert_equal(ops.grouped_linear(codes, weight, counts), result)
        assert_no_remarks(lambda: ops.grouped_linear(codes, weight, counts), monkeypatch)
    assert_no_remarks(lambda: ops.grouped_linear(x, weight, counts), monkeypatch)


@pytest.mark.parametrize(
    "tiling", [(16, 64, 2, 2, 1, 1), (32, 128, 3, 1, 1, 1)], indirect=True, ids=str
)
@pytest.mark.parametrize("format", ["fp8_block", "nvfp4"])
def test_a_cluster_divides_k_of_one_tile_after_another(tiling, format, monkeypatch):
    counts = ints(tiling[0] + 7, 0, 3, 1)
    weight, values = experts_of(format, 4, tiling[1] + 24, 784)
    x = ref.varied(int(counts.sum()), 784)
    result = ops.grouped_linear(x, weight, counts)
    assert_grouped(result, x, values, format, back_to_back(counts, len(x)))
    assert_no_remarks(lambda: ops.grouped_linear(x, weight, counts), monkeypatch)


def test_codes_in_padded_runs_and_a_weight_that_is_not_prepared(target):
    row_experts = torch.full((3, 128), -1, dtype=torch.int32)
    row_experts[0, :100], row_experts[2] = 2, 0
    x, (weight, values) = ref.varied(384, 256), checkpoint("fp8_block", (3, 136, 256))
    result = ops.grouped_linear(ops.quantize(x), weight, row_experts=row_experts.flatten())
    assert_grouped(result, x, values, "fp8_block", row_experts)


def test_rows_may_name_their_experts_in_any_order(target):
    row_experts, x = torch.randint(-2, 5, (40,)), ref.varied(40, 64)
    weight, values = experts_of("floats", 3, 24, 64)
    result = ops.grouped_linear(x, weight, row_experts=row_experts)
    assert_grouped(result, x, values, "floats", row_experts)


def test_counts_are_held_within_the_rows(target):
    (weight, values), x = experts_of("floats", 300, 8, 16), ref.varied(600, 16)
    counts = torch.ones(300, dtype=torch.int64)
    counts[1], counts[290] = -5, 2**40
    held = counts.clamp(0, 600)
    assert_grouped(
        ops.grouped_linear(x, weight, counts), x, values, "floats", back_to_back(held, 600)
    )
    row_experts = torch.where(torch.arange(2) < held[:, None], torch.arange(300)[:, None], -1)
    x = x.view(300, 2, 16)
    assert_grouped(ops.grouped_linear(x, weight, counts), x, values, "floats", row_experts)


def layer_by_steps(x, gate_up, down, weights, experts, format, x_format, **options):
    """Each step is checked above, or among the quantisers."""
    rows, counts, places = ops.permute(
        x, experts, down.shape[0], first_expert=options["first_expert"]
    )
    rows = rows[: counts.sum()]
    hidden = ops.grouped_linear(rows, gate_up, counts, x_format=x_format)
    request = {
        "fp8_block": ("e4m3", 128, "pow2"),
        "fp8_row": ("e4m3", -1, "fp32"),
        "int8": ("int8", -1, "fp32"),
        "mxfp4": ("e2m1",),
    }.get(x_format if format in FOUR_BITS else format)
    if request:
        activated = ops.swiglu_quantize(hidden, **ref.by_name(request), limit=options["limit"])
    else:
        activated = ref.swiglu(hidden, options["limit"]).to(x.dtype)
    results = ops.grouped_linear(activated, down, counts, x_format=x_format)
    return ops.combine(results, places, weights, options["add"]), results


@sweep(
    quick=8,
    cases=32,
    formats=[
        ("fp8_block", None),
        ("floats", None),
        ("mxfp4", "fp8_block"),
        ("nvfp4", "nvfp4"),
        ("int4", None),
        ("mxfp4", "mxfp4"),
        ("fp8_row", None),
        ("int8", None),
    ],
    tokens=[1, 9, 50],
    first_expert=[0, 3],
    limit=[None, 2.0],
    adds=[False, True],
)
def test_moe_is_its_steps(target, formats, tokens, first_expert, limit, adds):
    (format, x_format), x = formats, ref.varied(tokens, 144, spread=2)
    gate_up, down = experts_of(format, 4, 160, 144)[0], experts_of(format, 4, 144, 80)[0]
    routing = ops.route(torch.randn(tokens, 8), 5, "sigmoid")
    options = {"first_expert": first_expert, "limit": limit, "add": x if adds else None}
    result = ops.moe(x, gate_up, down, *routing, x_format=x_format, **options)
    expected, results = layer_by_steps(x, gate_up, down, *routing, format, x_format, **options)
    # A value that is rounded the other way moves a row by a small part of its size.
    sizes = results.double().square().mean(1).sqrt().max()
    ref.assert_rounded(result, expected.double(), expected.abs() * 2**-7 + sizes * 2**-8)
    assert torch.equal(result, ops.moe(x, gate_up, down, *routing, x_format=x_format, **options))


def test_moe_is_near_the_layer_in_float64(target):
    x, gate_up, down = torch.randn(2, 6, 128), torch.randn(4, 128, 128) / 8, torch.randn(4, 128, 64)
    weights, experts = ops.route(torch.randn(2, 6, 4), 2)
    hidden = ref.swiglu(torch.einsum("bth,btkih->btki", x, gate_up[experts]))
    exact = torch.einsum("btki,btkhi,btk->bth", hidden.float(), down[experts], weights)
    prepared = [ops.prepare_weight(each, "fp8_block") for each in (gate_up, down)]
    for given, error in [(prepared, 0.08), ((gate_up.bfloat16(), down.bfloat16()), 0.01)]:
        result = ops.moe(x.bfloat16(), *given, weights, experts)
        assert (result - exact).norm() < error * exact.norm()


def test_moe_of_no_tokens_and_of_no_experts(target):
    gate_up, down = experts_of("fp8_block", 2, 64, 32)[0], experts_of("fp8_block", 2, 32, 32)[0]
    x, weights, experts = ref.varied(3, 32), torch.ones(3, 2), torch.full((3, 2), -1)
    assert ops.moe(x[:0], gate_up, down, weights[:0], experts[:0]).shape == (0, 32)
    assert_equal(ops.moe(x, gate_up, down, weights, experts, add=x), x)
    assert_equal(ops.moe(x, gate_up, down, weights[:, :0], experts[:, :0], add=x), x)


def test_bad_arguments():
    x, weight, counts = ref.varied(6, 32), experts_of("floats", 3, 16, 32)[0], ints(1, 2, 3)
    slots = torch.zeros(6, 2, dtype=torch.int32)
    with fails("give either `counts` or `row_experts`", ArgumentError):
        ops.grouped_linear(x, weight)  # <-
    with fails(r"`counts` must have shape \(3\), one for each expert", ArgumentError):
        ops.grouped_linear(x, weight, counts[:2])  # <-
    with fails("`counts` must be int32 or int64, but is float32", ArgumentError):
        ops.grouped_linear(x, weight, counts.float())  # <-
    with fails(r"with `counts` 3 x M x K, but has shape \(2, 3, 32\)", ArgumentError):
        ops.grouped_linear(x.view(2, 3, 32), weight, counts)  # <-
    with fails("`weight` must be E x N x K", ArgumentError):
        ops.grouped_linear(x, weight[0], counts)  # <-
    with fails("`x` must be bfloat16, but is float16", ArgumentError):
        ops.grouped_linear(x.half(), weight, counts)  # <-
    with fails("experts are for `grouped_linear`", ArgumentError):
        ops.linear(x, ops.prepare_weight(weight))  # <-
    with fails("would count in fp8_tensor's scale", ArgumentError):
        ops.grouped_linear(x, ops.prepare_weight(weight), counts, x_format="fp8_tensor")  # <-
    with fails(r"`experts` must have shape \(6, 2\), a row for each token", ArgumentError):
        ops.permute(x, slots[:5], 3)  # <-
    with fails("`down` E x H x I, but they are 3 x 16 x 32 and 3 x 16 x 32", ArgumentError):
        ops.moe(x, weight, weight, slots.float(), slots)  # <-
