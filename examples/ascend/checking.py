"""What the examples share: inputs, the comparison with a reference, and the command line."""

import sys

import torch


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, device="npu").to(dtype)


def compare(what, result, reference, tolerance):
    """Each element may be off by `tolerance` times the sum of its size and the typical one."""
    assert reference.dtype == torch.float64
    finite = reference[reference.isfinite()]
    typical = finite.square().mean().sqrt().item() if finite.numel() else 0
    torch.testing.assert_close(
        result.double(), reference, rtol=tolerance, atol=tolerance * typical,
        msg=lambda text: f"{what}: {text}",
    )  # fmt: skip
    print(f"{what} matches the reference")


def run(small, full):
    """Each case is a function and its arguments. The small ones suit the simulator."""
    for check, *arguments in full if "--full" in sys.argv else small:
        check(*arguments)
