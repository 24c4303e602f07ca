"""Hyper-connections and engrams in float64, their inputs, and checks of both passes."""

import torch
import torch.nn.functional as F

import references as ref
from harness import compiling_forbidden
from tilewright import ops


def normal(*shape, dtype=torch.bfloat16):
    """With a size of its own for each row."""
    return (torch.randn(shape) * ref.powers_of_two(*shape[:-1], 1, spread=2)).to(dtype)


def split_parameters(streams, is_last_step=False):
    count = streams if is_last_step else streams * (streams + 2)
    return 0.5 + torch.rand(1 if is_last_step else 3), torch.randn(count)


def pre_inputs(*shape, dtype=torch.bfloat16, is_last_step=False):
    (scale, base), columns = split_parameters(shape[-2], is_last_step), shape[-2] * shape[-1]
    return normal(*shape, dtype=dtype), torch.randn(len(base), columns) / columns**0.5, scale, base


def post_inputs(*shape, dtype=torch.bfloat16):
    *tokens, streams, width = shape
    shares = torch.randn(*tokens, streams), torch.randn(*tokens, streams, streams)
    return normal(*tokens, width, dtype=dtype), normal(*shape, dtype=dtype), *shares


def gate_inputs(*shape, dtype=torch.bfloat16, weight=torch.bfloat16):
    """The keys and the values are views of one projection."""
    *tokens, streams, width = shape
    both = normal(*tokens, streams + 1, width, dtype=dtype)
    weights = torch.randn(2, streams, width, dtype=weight)
    return normal(*shape, dtype=dtype), both[..., :-1, :], both[..., -1, :], *weights


def split(mixes, scale, base, iterations=20, eps=1e-6, post_factor=2.0):
    if len(scale) == 1:
        return ((mixes * scale + base).sigmoid() + eps,)
    c = round((len(base) + 1) ** 0.5) - 1
    parts = zip(mixes.split([c, c, c * c], -1), scale, base.split([c, c, c * c]), strict=True)
    pre, post, comb = (m * a + b for m, a, b in parts)
    comb = comb.unflatten(-1, (c, c)).softmax(-1) + eps
    for axis in [-2] + [-1, -2] * (iterations - 1):
        comb = comb / (comb.sum(axis, keepdim=True) + eps)
    return pre.sigmoid() + eps, post_factor * post.sigmoid(), comb


def mhc_pre(x, weight, scale, base, norm_eps=1e-6, return_mixes=False, **options):
    mixes = ref.norm(x.flatten(-2), eps=norm_eps) @ weight.T
    mixing = split(mixes, scale, base, **options)
    return (mixing[0][..., None] * x).sum(-2), *mixing, *[mixes] * return_mixes


def mhc_post(f, x, post, comb):
    return post[..., None] * f[..., None, :] + comb.mT @ x


def score(x, k, x_weight, k_weight, eps):
    terms = ref.norm(x, x_weight, eps=eps) * ref.norm(k, k_weight, eps=eps)
    return terms.sum(-1, keepdim=True) / x.shape[-1] ** 0.5


def engram_gate(x, k, v, x_weight, k_weight, eps=1e-20, floor=1e-6):
    z = score(x, k, x_weight, k_weight, eps)
    return x + (z.sign() * z.abs().clamp(min=floor).sqrt()).sigmoid() * v[..., None, :]


def continued(before, x, k, v, gate_weight, value_weight, taps, dilation=1, eps=1e-6):
    """The result of the convolution, and the norms in `before` with those of these tokens."""
    gated = score(x, k, gate_weight, gate_weight, eps).sigmoid() * v
    history = torch.cat([before, ref.norm(gated, value_weight, eps=eps)], -2)
    starts = [before.shape[-2] - back * dilation for back in reversed(range(len(taps)))]
    terms = [tap * history.narrow(-2, i, x.shape[-2]) for tap, i in zip(taps, starts, strict=True)]
    return F.silu(sum(terms)) + gated, history


def engram_conv(x, k, v, gate_weight, value_weight, taps, dilation=1, eps=1e-6):
    before = x.new_zeros(*x.shape[:-2], len(taps) * dilation, x.shape[-1])
    return continued(before, x, k, v, gate_weight, value_weight, taps, dilation, eps)[0]


def engram_decode(x, embedding, state, k_projection, v_projection, *parameters, **options):
    token = [each[..., None, :] for each in (x, embedding @ k_projection, embedding @ v_projection)]
    y, history = continued(state, *token, *parameters, **options)
    return y[..., 0, :], history[..., 1:, :]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def assert_near(actual, exact, bits):
    """Each element is rounded from within 2^-bits of the largest in its row.

    A whole row may be small because its factor is a sum that cancels, so none counts as less than
    2^-8 of the largest.
    """
    for own, wanted in zip(as_tuple(actual), as_tuple(exact), strict=True):
        sizes = wanted.abs().amax(-1, keepdim=True)
        ref.assert_rounded(own, wanted, sizes.clamp(min=sizes.max() * 2**-8) * 2.0**-bits)


def check_forward(operator, reference, inputs, bits, **options):
    results = operator(*inputs, **options)
    assert_near(results, reference(*[x.double() for x in inputs], **options), bits)
    return results


def exact_gradients(reference, inputs, d_results, **options):
    leaves = [x.double().requires_grad_() for x in inputs]
    results = as_tuple(reference(*leaves, **options))
    return torch.autograd.grad(results, leaves, [each.double() for each in d_results])


def check_backward(operator, reference, inputs, dy, bits, **options):
    """Of an operator with one result. The second run must give the same bits."""
    gradients, again = (operator(dy, *inputs, **options) for _ in range(2))
    assert_near(gradients, exact_gradients(reference, inputs, [dy], **options), bits)
    assert all(map(torch.equal, gradients, again))
    return gradients


def check_compiled(layer, make_inputs):
    """One graph serves any number of tokens, with the results and gradients of eager calls."""
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (7, 11):
        leaves = [x.clone().requires_grad_() for x in make_inputs(tokens)]
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 11 else "default"):
            both = compiled(*leaves), layer(*leaves)
        assert torch.equal(*both)
        assert all(map(torch.equal, *[torch.autograd.grad(y, leaves, both[1]) for y in both]))


def lengths_after_precompile(function, counts, rehearsed=1):
    """Of `function` of each number of tokens, with one number rehearsed and compiling forbidden."""
    assert ops.precompile(lambda: function(rehearsed)) == []
    with compiling_forbidden():
        return [len(function(count)) for count in counts]
