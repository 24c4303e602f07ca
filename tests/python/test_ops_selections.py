"""`index_scores` and `top_k`."""

import pytest
import torch

from harness import assert_equal, assert_no_remarks, compiling_forbidden, fails, sweep
from selecting import assert_scores, assert_top_k, paged_cache, problem, through
from tilewright import ArgumentError, ops

INF, NAN = torch.inf, torch.nan


def check_scores(q, k, weights, **bounds):
    assert_scores(ops.index_scores(q, k, weights, **bounds), q, k, weights, **bounds)


def check_top_k(scores, k, **bounds):
    assert_top_k(ops.top_k(scores, k, **bounds), scores, k, **bounds)


def some_bounds(keys, *shape, dtype=torch.int32):
    starts = torch.randint(-9, keys // 2, shape, dtype=dtype)
    return {"starts": starts, "ends": starts + torch.randint(-9, keys, shape, dtype=dtype)}


@pytest.mark.parametrize("queries", [1, 3, 19])
def test_the_models_heads(target, queries):
    check_scores(*problem(queries, 203), **some_bounds(203, queries))


@sweep(
    quick=2,
    cases=40,
    queries=[1, 2, 5, 18, 67],
    heads=[1, 5, 32, 100, 130, 260],
    dim=[16, 40, 64, 192, 256],
    batch=[(), (2,)],
)
def test_other_heads(target, queries, heads, dim, batch):
    check_scores(*problem(queries, 77, heads, dim, batch))


def test_a_block_takes_many_steps(target):
    """So many sequences leave no reason to split their keys."""
    if not target.endswith("sm_90a"):
        pytest.skip("only Hopper's kernel has a ring")
    check_scores(*problem(5, 700, 2, 16, (131,)), **some_bounds(1400, 131, 5))


@sweep(
    quick=3,
    cases=12,
    formats=[("e4m3", "e4m3"), ("e2m1", "e2m1"), (None, "e4m3")],
    queries=[2, 17],
    dim=[48, 128],
)
def test_what_the_quantiser_gives(target, formats, queries, dim):
    floats = [torch.randn(2, *rows, dim).bfloat16() for rows in [(queries, 8), (70,)]]
    floats = [x * 2.0 ** torch.randint(-3, 4, (*x.shape[:-1], 1)).bfloat16() for x in floats]
    q, k = (ops.quantize(x, code) if code else x for x, code in zip(floats, formats, strict=True))
    check_scores(q, k, torch.randn(2, queries, 8).bfloat16())


def test_wild_bounds(target):
    starts = torch.tensor([-(2**62), 2**32, 0, 130, 64, 2**31 - 1, 5, 129, 0])
    ends = torch.tensor([2**62, 2**33, 2**32 + 1, 0, 128, -(2**31), 5, 130, -(2**32) + 9])
    q, k, weights = problem(9, 130, 4, 32)
    check_scores(q, k, weights, starts=starts, ends=ends)
    check_scores(q, k, weights, starts=starts, ends=torch.zeros_like(ends))
    check_top_k(torch.randn(9, 130), 70, starts=starts, ends=ends)


def test_a_nan_reaches_only_the_scores_that_use_it(target):
    q, k, weights = problem(9, 130, 4, 32)
    for x, place in [(q, (2, 1, 0)), (k[0], (7, 3)), (k[0], slice(100, None))]:
        x.view(torch.uint8)[place] = 0x7F
    k[1][100:], weights[4, 0] = NAN, NAN
    bounds = {"starts": torch.zeros(9, dtype=torch.int64), "ends": torch.arange(92, 101)}
    check_scores(q, k, weights, **bounds)


@pytest.mark.parametrize(
    ("queries", "page", "code"),
    [
        (1, 64, "e4m3"),
        (2, 24, "e2m1"),
        pytest.param(2, 128, "e4m3", marks=pytest.mark.full),
        pytest.param(20, 64, "e4m3", marks=pytest.mark.full),
        pytest.param(3, 7, "e4m3", marks=pytest.mark.full),
    ],
)
def test_pages(target, queries, page, code):
    q, _, weights = problem(queries, 0, batch=(3,))
    k = (
        paged_cache(6, page, 128)
        if code == "e4m3"
        else ops.quantize(torch.randn(6, page, 128), code)
    )
    table = torch.tensor([[4, 0, 5], [2, 2**32 + 1, -1], [1, 6, 3]])
    ends = torch.tensor([[2 * page + 5], [page], [9999]]) - torch.arange(queries)
    scores = ops.index_scores(q, k, weights, ends=ends, page_table=table)
    assert_scores(scores, q, tuple(through(table, x) for x in k), weights, ends=ends)


@pytest.mark.full
def test_a_block_takes_many_pages(target):
    q, _, weights = problem(1, 0, 2, 16, (264,))
    k, table = paged_cache(9, 64, 16), torch.randint(9, (264, 35), dtype=torch.int32)
    scores = ops.index_scores(q, k, weights, page_table=table)
    assert_scores(scores, q, tuple(through(table, x) for x in k), weights)


def test_strided_operands(target):
    q, (k, scales), weights = problem(18, 260, 8, 64)
    bounds = {name: x[::2] for name, x in some_bounds(130, 18, dtype=torch.int64).items()}
    check_scores(q[::2, 4:, 32:], (k[::2, 32:], scales[::2]), weights[::2, ::2], **bounds)
    check_top_k(torch.randn(130, 9).T, 70, **bounds)
    check_top_k(torch.randn(9, 133)[:, 3:], 70, **bounds)


@sweep(
    quick=4,
    cases=36,
    sizes=[(1, 1), (33, 40), (1000, 999), (4097, 512), (20000, 2048), (40000, 9000)],
    dtype=[torch.float32, torch.bfloat16, torch.float16],
    has_bounds=[False, True],
)
def test_top_k(target, sizes, dtype, has_bounds):
    count, k = sizes
    bounds = some_bounds(count + 1, 2, 2) if has_bounds else {}
    check_top_k(torch.randn(2, 2, count).to(dtype), k, **bounds)


@pytest.mark.parametrize("count", [3000, 70000])
def test_top_k_of_equal_and_close_scores(target, count):
    """The longer rows are taken in segments."""
    steps = torch.randint(3000, (count,), dtype=torch.int32)
    scores = [torch.full((count,), -2.5), torch.zeros(count).where(steps % 2 == 0, -0.0)]
    scores += [(steps + 0x3F7FFF00).view(torch.float32), -steps.view(torch.float32)]
    scores += [torch.arange(count) // 7, torch.randn(count).where(steps < 60, -INF)]
    check_top_k(torch.stack([x.float() for x in scores]), 2048)


def test_top_k_within_bounds_that_cross_segments(target):
    starts, ends = torch.tensor([32760, 40000, 0, 9]), torch.tensor([65540, 40100, 32768, 3])
    check_top_k(torch.randn(4, 66000).bfloat16(), 512, starts=starts, ends=ends)


def test_what_top_k_cannot_choose(target):
    lowest = torch.finfo().min
    rows = [[NAN, lowest, -INF, -NAN, INF], [NAN, -INF, -INF, NAN, NAN], [INF, 1, INF, INF, INF]]
    assert ops.top_k(torch.tensor(rows), 3).tolist() == [[1, 4, -1], [-1] * 3, [0, 2, 3]]


def test_the_same_bits_on_every_schedule(sim, monkeypatch):
    given, results = problem(9, 130, 4, 32), []
    for seed in "12":
        monkeypatch.setenv("TILEWRIGHT_SCHEDULE", seed)
        scores = ops.index_scores(*given)
        results.append(torch.cat([scores, ops.top_k(scores.round(), 50)], 1))
    assert_equal(*results)


def test_nothing_to_score_or_choose(target):
    for queries, keys, batch in [(0, 5, ()), (3, 0, ()), (3, 5, (0,))]:
        scores = ops.index_scores(*problem(queries, keys, 4, 32, batch))
        assert scores.shape == (*batch, queries, keys)
        check_top_k(scores, 2)
    assert ops.top_k(torch.randn(3, 5), 0).shape == (3, 0)
    q, _, weights = problem(1, 0, 4, 32, (2,))
    no_pages, table = problem(0, 64, 4, 32, (0,))[1], torch.zeros(2, 1, dtype=torch.int32)
    assert_equal(ops.index_scores(q, no_pages, weights, page_table=table), torch.zeros(2, 1, 64))


def select(q, k, weights, ends, page_table=None):
    scores = ops.index_scores(q, k, weights, ends=ends, page_table=page_table)
    return ops.top_k(scores, 20, ends=ends)


def test_no_slow_forms(monkeypatch):
    q, _, weights = problem(1, 0, batch=(1,))
    ones = torch.ones(1, 1, dtype=torch.int32)
    assert_no_remarks(lambda: select(q, paged_cache(2, 64, 128), weights, ones, ones), monkeypatch)


@pytest.mark.parametrize("paged", [False, pytest.param(True, marks=pytest.mark.full)])
def test_precompiled_for_any_numbers_of_queries_and_keys(target, paged):
    def run(queries, keys):
        q, k, weights = problem(queries, keys, 2, 16, (2,))
        table = torch.zeros(2, keys // 64, dtype=torch.int32) if paged else None
        k = paged_cache(3, 64, 16) if paged else k
        return select(q, k, weights, torch.full((2, queries), 19), table)

    ops.precompile(lambda: run(1, 64))
    with compiling_forbidden():
        for sizes in [(1, 199), (3, 65), (18, 130), (1, 5001), (1, 33000)]:
            assert (run(*sizes) == torch.tensor([*range(19), -1])).all()


def test_under_torch_compile():
    compiled = torch.compile(select, fullgraph=True, dynamic=True, backend="aot_eager")
    for queries, keys in [(3, 50), (7, 90)]:
        given = *problem(queries, keys, 4, 32), torch.randint(keys, (queries,))
        assert_equal(compiled(*given), select(*given))
    q, _, weights = problem(1, 0, 4, 32, (2,))
    paged = q, None, *paged_cache(3, 8, 32), weights, None, None, torch.tensor([[2, 0], [1, 1]])
    torch.library.opcheck(torch.ops.tilewright.index_scores, paged, test_utils="test_faketensor")


def test_bad_arguments():
    q, k, weights = problem(3, 5, 4, 32)
    table, ends = torch.zeros(2, 1, dtype=torch.int32), torch.zeros(4, dtype=torch.int32)
    with fails("`q` must be queries x heads x columns", ArgumentError):
        ops.index_scores(q[0], k, weights)  # <-
    with fails("`k` must be sequences x keys x columns, with the batch of `q`", ArgumentError):
        ops.index_scores(q[None], k, weights[None])  # <-
    with fails("`q` must be float8_e4m3fn, bfloat16, .* but is float32", ArgumentError):
        ops.index_scores(q.float(), k, weights)  # <-
    with fails("`k` has 32 columns, but `q` has 16", ArgumentError):
        ops.index_scores(q[..., :16], k, weights)  # <-
    with fails("a head must have 1 to 256 columns, but has 272", ArgumentError):
        ops.index_scores(*problem(3, 5, 4, 272))  # <-
    with fails(r"`weights` must have shape \(3, 4\), one for each query and head", ArgumentError):
        ops.index_scores(q, k, weights.T)  # <-
    with fails(r"`k_scales` must have shape \(5\)", ArgumentError):
        ops.index_scores(q, (k[0], torch.ones(5, 2)), weights)  # <-
    with fails("`k` holds pairs of e2m1, and so needs scales", ArgumentError):
        ops.index_scores(q, torch.zeros(5, 16, dtype=torch.uint8), weights)  # <-
    with fails("`page_table` must be a row of pages for each sequence", ArgumentError):
        ops.index_scores(q[None], k[0][None], weights[None], page_table=table)  # <-
    with fails(r"`ends` must have shape \(3\), one for each query", ArgumentError):
        ops.index_scores(q, k, weights, ends=ends)  # <-
    with fails("`starts` must be int32 or int64, but is float32", ArgumentError):
        ops.top_k(weights, 2, starts=torch.zeros(3))  # <-
    with fails("`k` must be from 0 to", ArgumentError):
        ops.top_k(weights, -1)  # <-
