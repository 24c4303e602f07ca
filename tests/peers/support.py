"""Inputs and comparisons for the tests of TileKernels."""

import pytest
import torch

import tilewright
from tilewright import targets


def tokens(on_simulator, on_gpu=1001):
    """A token count. It is a dynamic size, so both targets run the same kernels."""
    return on_simulator if targets.is_on_host() else on_gpu


def cases(names, *rows):
    """Parametrises a test. All but the first case are marked `full`."""

    def label(value):
        return str(value).removeprefix("torch.").replace(" ", "")

    rows = [row if "," in names else [row] for row in rows]
    params = [
        pytest.param(*row, id="-".join(map(label, row)), marks=[pytest.mark.full] * (i > 0))
        for i, row in enumerate(rows)
    ]
    return pytest.mark.parametrize(names, params)


def despite(kind, place, call):
    """Runs a kernel that has a known fault. The simulator must report it, and then overlooks it."""
    if not targets.is_simulated():
        return call()
    with pytest.raises(tilewright.CheckError, match=rf"^\S*/{place}: error: {kind}"):
        call()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_CHECK", f"{kind}=off")
        return call()


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).cuda()


def randint(low, high, *shape, dtype=torch.int32):
    return torch.randint(low, high, shape, dtype=dtype).cuda()


def activations(rows, columns, dtype=torch.bfloat16):
    """Rows and columns differ in size, so that a scale from the wrong group shows."""
    spread = torch.randn(rows, 1).exp() * torch.randn(columns).mul(0.5).exp()
    return (torch.randn(rows, columns) * spread).to(dtype).cuda()


def chosen_experts(rows, experts, k):
    """Each row names different experts, and a fifth of the choices are -1."""
    chosen = torch.rand(rows, experts).topk(k).indices
    return chosen.masked_fill(torch.rand(rows, k) < 0.2, -1).cuda()


def routing(chosen, experts, alignment):
    """Where each choice goes when they are sorted by expert, each expert's padded with -1."""
    flat, k = chosen.flatten().cpu(), chosen.shape[1]
    to_expert, to_choice, sizes = [], [], []
    for expert in range(experts):
        choices = (flat == expert).nonzero().flatten().tolist()
        padding = [-1] * (-len(choices) % alignment)
        to_expert += [expert] * len(choices) + padding
        to_choice += choices + padding
        sizes.append(len(choices) + len(padding))
    to_expert, to_choice, sizes = (torch.tensor(x).int() for x in (to_expert, to_choice, sizes))
    to_position = torch.full_like(flat, -1, dtype=torch.int32)
    to_position[to_choice[to_choice >= 0]] = (to_choice >= 0).nonzero().flatten().int()
    ends = sizes.cumsum(0).int()
    maps = {
        "pos_to_expert": to_expert,
        "pos_to_token": to_choice // k,
        "pos_to_token_topk": to_choice,
        "token_topk_to_pos": to_position.view(-1, k),
        "expert_start": ends - sizes,
        "expert_end": ends,
        "num_tokens_per_expert": sizes,
    }
    return {name: tensor.cuda() for name, tensor in maps.items()}


def as_bytes(tensor):
    return tensor.contiguous().flatten().view(torch.uint8)


def assert_same_bits(actual, expected):
    if not isinstance(expected, torch.Tensor):
        for pair in zip(actual, expected, strict=True):
            assert_same_bits(*pair)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    torch.testing.assert_close(as_bytes(actual), as_bytes(expected), rtol=0, atol=0)


def assert_close(actual, expected, error=1e-5):
    """Within `error` of the largest magnitude, plus one step of a 16-bit or 8-bit result.

    The default allows for float32 sums in another order, and for another exponential function.
    """
    if not isinstance(expected, torch.Tensor):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, error)
        return
    step = torch.finfo(actual.dtype).eps if actual.dtype.itemsize < 4 else 0
    bound = error * expected.float().abs().max().item()
    torch.testing.assert_close(actual.float(), expected.float(), rtol=step, atol=bound)


def assert_gradients_close(function, reference, inputs, error=1e-5):
    """Both get the same random gradient for each of their results."""
    gradients, seeds = [], None
    for each in (reference, function):
        leaves = [x.clone().requires_grad_() for x in inputs]
        results = each(*leaves)
        results = results if isinstance(results, tuple) else (results,)
        seeds = seeds or [randn(*y.shape, dtype=y.dtype) for y in results]
        gradients.insert(0, torch.autograd.grad(results, leaves, seeds))
    assert_close(*gradients, error)
