"""Hyper-connections: the split, and the steps before and after a layer."""

import pytest
import torch

import streams as exact
from harness import assert_equal, fails, sweep
from streams import assert_near, check_backward, check_forward, exact_gradients, normal
from tilewright import ArgumentError, ops

SHAPES = [(3, 4, 1160), (70, 4, 24), (2, 3, 2, 77), (5, 1, 136), (4, 3, 1), (2, 8, 40), (4, 50)]
TYPES = [torch.bfloat16, torch.float16]
OPTIONS = [{}, {"iterations": 1, "eps": 0.01}, {"iterations": 10, "post_factor": 1.0}]


def only_on(target, *ends):
    if not target.endswith(ends):
        pytest.skip("the other targets have no kernel of their own for this, or take too long")


def like_each(results):
    return [normal(*each.shape, dtype=each.dtype) for each in results]


def check_split(tokens, streams, **options):
    inputs = 2 * torch.randn(tokens, streams * (streams + 2)), *exact.split_parameters(streams)
    given = like_each(check_forward(ops.hc_split_sinkhorn, exact.split, inputs, 18, **options))
    gradients = ops.hc_split_sinkhorn_backward(*given, *inputs, **options)
    assert_near(gradients, exact_gradients(exact.split, inputs, given, **options), 16)


@pytest.mark.parametrize("tokens", [54, pytest.param(2048, marks=pytest.mark.full)])
def test_split_as_in_the_ascend_example(target, tokens):
    check_split(tokens, 4)


@sweep(quick=1, cases=9, streams=[1, 2, 3, 5, 8], options=OPTIONS)
def test_split_of_other_streams_and_options(target, streams, options):
    check_split(33, streams, **options)


def test_split_of_large_logits_with_only_one_gradient(target):
    inputs = 300 * torch.randn(9, 24), *exact.split_parameters(4)
    pre, post, comb = ops.hc_split_sinkhorn(*inputs)
    wanted = exact.split(*[x.double() for x in inputs])
    torch.testing.assert_close([pre, post, comb], [x.float() for x in wanted])
    d_comb, zeros = torch.randn_like(comb), torch.zeros_like(pre)
    alone = ops.hc_split_sinkhorn_backward(None, None, d_comb, *inputs)
    assert all(
        map(torch.equal, alone, ops.hc_split_sinkhorn_backward(zeros, zeros, d_comb, *inputs))
    )
    wanted = exact_gradients(exact.split, inputs, [zeros, zeros, d_comb])[0]
    torch.testing.assert_close(alone[0], wanted.float())


def check_pre(inputs, **options):
    return check_forward(ops.mhc_pre, exact.mhc_pre, inputs, 14, return_mixes=True, **options)


def check_pre_backward(inputs, **options):
    results = check_pre(inputs, **options)
    dy, *others = given = like_each(results)
    names = ["d_pre", "d_post", "d_comb", "d_mixes"] if len(others) == 4 else ["d_pre", "d_mixes"]
    named = dict(zip(names, others, strict=True))
    gradients, again = (
        ops.mhc_pre_backward(dy, *inputs, results[-1], **named, **options) for _ in range(2)
    )
    wanted = exact_gradients(exact.mhc_pre, inputs, given, return_mixes=True, **options)
    assert_near(gradients, wanted, 13)
    assert all(map(torch.equal, gradients, again))


@sweep(quick=2, shape=SHAPES, dtype=TYPES, options=[*OPTIONS, {"norm_eps": 0.5}])
def test_pre(target, shape, dtype, options):
    check_pre_backward(exact.pre_inputs(*shape, dtype=dtype), **options)


@sweep(quick=1, cases=6, shape=SHAPES[:3], dtype=TYPES)
def test_pre_of_the_last_step(target, shape, dtype):
    inputs = exact.pre_inputs(*shape, dtype=dtype, is_last_step=True)
    assert [x.shape for x in ops.mhc_pre(*inputs)] == [(*shape[:-2], shape[-1]), shape[:-1]]
    check_pre_backward(inputs)


@pytest.mark.full
def test_pre_backward_when_blocks_take_several_trips(target):
    check_pre_backward(exact.pre_inputs(2200, 8, 8, is_last_step=True))


@pytest.mark.parametrize(
    ("shape", "is_last_step"),
    [
        ((259, 4, 520), False),
        *[
            pytest.param(*case, marks=pytest.mark.full)
            for case in [
                ((460, 4, 7168), False),  # A cluster takes more tiles than its ring holds.
                ((257, 4, 4096), False),
                ((300, 4, 1288), True),
                ((256, 3, 1024), False),
                ((270, 1, 8192), False),
            ]
        ],
    ],
)
def test_pre_of_many_tokens_in_a_cluster(target, shape, is_last_step):
    only_on(target, "sm_90a")
    check_pre(exact.pre_inputs(*shape, is_last_step=is_last_step))


@pytest.mark.full
def test_pre_of_many_tokens_that_are_not_aligned(target):
    x, *parameters = exact.pre_inputs(256, 2, 520)
    wide = torch.full((256, 1043), torch.nan, dtype=x.dtype)
    wide[:, 1:-2] = x.flatten(1)
    check_pre([wide[:, 1:-2].view(x.shape), *parameters])


@sweep(quick=2, shape=SHAPES, dtype=TYPES)
def test_post(target, shape, dtype):
    inputs = exact.post_inputs(*shape, dtype=dtype)
    out = check_forward(ops.mhc_post, exact.mhc_post, inputs, 20)
    check_backward(ops.mhc_post_backward, exact.mhc_post, inputs, *like_each([out]), 17)


@pytest.mark.full
@pytest.mark.parametrize("width", [1280, 2560, 7168])
def test_post_as_in_the_ascend_example(target, width):
    only_on(target, "cpu", "cuda:sm_90a")
    inputs = exact.post_inputs(4096, 4, width, dtype=torch.float16)
    for out, *some in zip(*[x.split(64) for x in (ops.mhc_post(*inputs), *inputs)], strict=True):
        assert_near(out, exact.mhc_post(*[x.double() for x in some]), 20)


def layer(x, weight, scale, base, pre=ops.mhc_pre, post=ops.mhc_post):
    y, _, *shares = pre(x, weight, scale, base)
    return post(y, x, *shares)


def test_strided_and_repeated_streams(sim):
    x, *parameters = exact.pre_inputs(6, 4, 24)
    wide = normal(6, 5, 48)
    for view in (x[::2], x[:, :1].expand(x.shape), wide[:, 1:, :24], wide[:, :4, ::2]):
        assert_equal(layer(view, *parameters), layer(view.contiguous(), *parameters))
    f, x, post, comb = exact.post_inputs(6, 4, 24)
    assert_equal(ops.mhc_post(f, x, post, comb.mT.contiguous().mT), ops.mhc_post(f, x, post, comb))


def test_any_order_of_leading_dimensions(target):
    x, *parameters = exact.pre_inputs(36, 4, 24)
    x = x.view(3, 2, 2, 3, 4, 24).permute(3, 2, 1, 0, 4, 5)
    wanted = ops.mhc_pre(x.contiguous(), *parameters)
    assert all(map(torch.equal, ops.mhc_pre(x, *parameters), wanted))


def test_the_layer_may_change_its_input_in_place(sim):
    x, *parameters = exact.pre_inputs(3, 4, 24)
    x.requires_grad_()
    gradients = [
        torch.autograd.grad(relu(ops.mhc_pre(x, *parameters)[0]).sum(), x)[0]
        for relu in (torch.relu, torch.relu_)
    ]
    assert_equal(*gradients)


def test_no_tokens(target):
    leaves = [x.requires_grad_() for x in exact.pre_inputs(2, 0, 4, 24)]
    dx, *sums = torch.autograd.grad(layer(*leaves).sum(), leaves)
    mixes = torch.empty(0, 24, requires_grad=True)
    sums += torch.autograd.grad(ops.hc_split_sinkhorn(mixes, *leaves[2:])[2].sum(), leaves[2:])
    assert dx.shape == (2, 0, 4, 24) and not any(each.any() for each in sums)


@pytest.mark.parametrize(
    ("operator", "reference", "make"),
    [
        (ops.mhc_pre, exact.mhc_pre, lambda: exact.pre_inputs(6, 4, 24)),
        (ops.mhc_pre, exact.mhc_pre, lambda: exact.pre_inputs(6, 4, 24, is_last_step=True)),
        (ops.mhc_post, exact.mhc_post, lambda: exact.post_inputs(6, 4, 24)),
        (ops.hc_split_sinkhorn, exact.split, lambda: [torch.randn(n) for n in ((6, 24), 3, 24)]),
    ],
)
def test_autograd(sim, operator, reference, make):
    leaves = [x.requires_grad_() for x in make()]
    results = exact.as_tuple(operator(*leaves))
    given = like_each(results)
    wanted = exact_gradients(reference, [x.detach() for x in leaves], given)
    assert_near(torch.autograd.grad(results, leaves, given), wanted, 13)


def test_in_one_graph_for_any_number_of_tokens(sim):
    def model(x, weight, scale, base):
        x = layer(x, weight, scale, base)
        y, _, mixes = ops.mhc_pre(x, weight[:4], scale[:1], base[:4], return_mixes=True)
        return y * ops.hc_split_sinkhorn(mixes.repeat(1, 6), scale, base)[2][:, 0, :1]

    exact.check_compiled(model, lambda tokens: exact.pre_inputs(tokens, 4, 40))


def test_after_precompile_no_number_of_tokens_compiles(target):
    x, *parameters = exact.pre_inputs(257, 2, 520)
    counts = [0, 1, 4, 65, 257]
    assert exact.lengths_after_precompile(lambda n: layer(x[:n], *parameters), counts, 4) == counts


def test_after_precompile_no_number_of_tokens_compiles_for_gradients(sim):
    x, *parameters = exact.pre_inputs(40, 1, 24)
    mixes = torch.randn(40, 3)

    def backward(n):
        return ops.mhc_pre_backward(x[:n, 0], x[:n], *parameters, mixes[:n])[0]

    assert exact.lengths_after_precompile(backward, [0, 1, 40]) == [0, 1, 40]


def test_bad_arguments(sim):
    x, weight, scale, base = exact.pre_inputs(3, 4, 8)
    f, _, post, comb = exact.post_inputs(3, 4, 8)
    with fails(r"`mixes` must have C \(C \+ 2\) columns .* but has 32", ArgumentError):
        ops.hc_split_sinkhorn(weight, scale, base)  # <-
    with fails("`iterations` must be from 1 to 1000, but is 0", ArgumentError):
        ops.hc_split_sinkhorn(base, scale, base, iterations=0)  # <-
    with fails(r"`weight` must have shape \(24, 32\), or 4 rows for the last", ArgumentError):
        ops.mhc_pre(x, weight.T, scale, base)  # <-
    with fails(r"`scale` must have shape \(1\), but has \(3\)", ArgumentError):
        ops.mhc_pre(x, weight[:4], scale, base[:4])  # <-
    with fails("`x` must be bfloat16 or float16, but is float32", ArgumentError):
        ops.mhc_pre(x.float(), weight, scale, base)  # <-
    with fails("`x` must have 2 or more dimensions, but has 1", ArgumentError):
        ops.mhc_pre(x[0, 0], weight, scale, base)  # <-
    with fails("`x` must have at least one element for each token", ArgumentError):
        ops.mhc_pre(x[..., :0], weight, scale, base)  # <-
    with fails("the last step has no `post`", ArgumentError):
        ops.mhc_pre_backward(f, x, weight[:4], scale[:1], base[:4], post, d_post=post)  # <-
    with fails("with 1 to 8 streams, but has 12", ArgumentError):
        ops.mhc_post(f, x.flatten(0, 1), post, comb)  # <-
    with fails(r"`comb` must have shape \(3, 4, 4\), to go with `x`", ArgumentError):
        ops.mhc_post(f, x, post, comb[:2])  # <-
