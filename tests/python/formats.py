"""Each format of a product's operands: random checkpoints, and what quantising must give."""

import torch
import torch.nn.functional as F

import references as ref

FORMATS = ["fp8_block", "fp8_tensor", "fp8_row", "int8", "ternary", "int4", "mxfp4", "nvfp4"]
FOUR_BITS = FORMATS[-3:]


def packed(codes, bits):
    """Integers as bytes, the first in the lowest bits."""
    fields = (codes.long() % 2**bits).unflatten(-1, (-1, 8 // bits))
    return (fields << torch.arange(0, 8, bits)).sum(-1).to(torch.uint8)


def over_groups(scales, group, columns):
    return ref.values_of(scales).repeat_interleave(group, -1)[..., :columns]


def rounded(x, dtype):
    return x.float().to(dtype).double()


def checkpoint(format, shape, group=128, dtype=torch.bfloat16):
    """The parts of a weight whose scales vary widely, and the values that are multiplied."""
    *leading, n, k = shape

    def scales(*shape, spread=6):
        return ref.powers_of_two(*leading, *shape, spread=spread) * (
            1 + torch.rand(*leading, *shape)
        )

    if format.startswith("fp8"):
        codes = (64 * torch.randn(shape)).to(ref.E4M3)
        if format == "fp8_block":
            own = scales(-(-n // 128), -(-k // 128)) / 64
            spread = over_groups(own.repeat_interleave(128, -2)[..., :n, :], 128, k)
        else:
            own = spread = scales(n if format == "fp8_row" else 1, 1) / 64
        return (codes, own), codes.double() * spread
    if format == "int8":
        codes, own = torch.randint(-128, 128, shape, dtype=torch.int8), scales(n, 1) / 64
        return (codes, own), codes.double() * own
    if format == "ternary":
        codes, own = torch.randint(-1, 2, shape), scales(1, 1)
        return (packed(codes, 2), own), codes.double() * own
    if format == "int4":
        codes, own = (
            torch.randint(-8, 8, shape),
            (scales(n, -(-k // group), spread=3) / 8).to(dtype),
        )
        zeros = torch.randint(-8, 8, own.shape, dtype=torch.int8)
        values = (codes - over_groups(zeros, group, k)) * over_groups(own, group, k)
        return (packed(codes, 4), own, zeros), rounded(values, dtype)
    codes = packed(torch.randint(16, shape), 4).view(torch.float4_e2m1fn_x2)
    if format == "mxfp4":
        own = ref.powers_of_two(*leading, n, -(-k // 32), spread=6).to(ref.E8M0)
        return (codes, own), ref.values_of(codes) * over_groups(own, 32, k)
    own = torch.randint(127, (*leading, n, -(-k // 16)), dtype=torch.uint8).view(ref.E4M3)
    outer = scales(1, 1) / 256
    return (codes, own, outer), ref.values_of(codes) * over_groups(own, 16, k) * outer


def quantised(x, format, is_weight=False, group=128, floor=1e-4, multiplied=None):
    """The values of a matrix in the format. In 16 bits, all but an outer scale is rounded."""

    def finish(inner, outer=1.0):
        return (inner if multiplied is None else rounded(inner, multiplied)) * outer

    def over(a, b):  # torch divides by a number through its inverse.
        return (torch.as_tensor(a).double() / torch.as_tensor(b).double()).float()

    def by_group(group, reduce):
        groups = F.pad(x, (0, -columns % group)).unflatten(1, (-1, group))
        return reduce(groups).repeat_interleave(group, 1)[:, :columns]

    scale_type = torch.float16 if x.dtype == torch.float16 else torch.bfloat16
    x, columns = x.float(), x.shape[1]
    if format in (None, "floats"):
        return x.double()
    if format in ("fp8_block", "mxfp4"):
        code, group, rows = ("e4m3", 128, 128**is_weight) if "8" in format else ("e2m1", 32, 1)
        codes, scales = ref.quantize(x, code, group, "ue8m0", floor * (code == "e4m3"), rows)
        return finish(codes * ref.spread_over(scales, rows, group, x.shape))
    if format in ("fp8_row", "int8"):
        return finish(*ref.quantize(x, format.replace("fp8_row", "e4m3"), -1, "fp32", floor))
    if format == "fp8_tensor":
        outer = over(x.abs().max().clamp(min=floor), 448)
        return finish(ref.nearest_code(x * over(1, outer), "e4m3"), outer)
    if format == "ternary":
        outer = x.abs().double().mean().clamp(min=1e-5)
        return (x.double() / outer).round().clamp(-1, 1) * outer
    if format == "int4":
        below = by_group(group, lambda groups: (-groups).amax(-1).clamp(min=0))
        above = by_group(group, lambda groups: groups.amax(-1).clamp(min=0))
        scales = (over(below, 15) + over(above, 15)).clamp(min=2.0**-126).to(scale_type).float()
        zeros = ((below * over(1, scales)).round() - 8).clamp(max=7)
        codes = ((x * over(1, scales)).round() + zeros).clamp(-8, 7)
        return finish((codes - zeros).double() * scales)
    outer = over(x.abs().max() if is_weight else x.abs().amax(1, keepdim=True), 448 * 6)
    amax = by_group(16, lambda groups: groups.abs().amax(-1))
    scales = ref.nearest_code(over(amax, 6 * outer), "e4m3").float()
    inverses = torch.where(scales == 0, 0, over(1, scales * outer))
    return finish(ref.nearest_code(x * inverses, "e2m1") * scales, outer)


def as_multiplied(x, format, x_format=None):
    """The values of floats in a product with a weight of this format."""
    if format in FOUR_BITS:
        return quantised(x, x_format, multiplied=torch.bfloat16)
    usual = {"fp8_tensor": "fp8_row", "ternary": "int8"}.get(format, format)
    return quantised(x, x_format or usual, floor=1e-5 if format == "ternary" else 1e-4)
