"""What the operators compute, in float64, and inputs whose scales vary widely."""

import torch
import torch.nn.functional as F

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
LARGEST_CODES = {"e4m3": 448.0, "e2m1": 6.0, "int8": 127.0}
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def powers_of_two(*shape, spread):
    return torch.exp2(torch.randint(-spread, spread + 1, shape).float())


def varied(rows, columns, dtype=torch.bfloat16, spread=8):
    """Normal values, times a power of two for each row and another for each 32 columns."""
    by_run = powers_of_two(rows, -(-columns // 32), spread=spread // 2)
    x = torch.randn(rows, columns) * spread_over(by_run, 1, 32, (rows, columns))
    return (x * powers_of_two(rows, 1, spread=spread)).to(dtype)


def spread_over(scales, rows, columns, shape):
    """Each scale at all the elements of its group."""
    each = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return each[: shape[0], : shape[1]]


def nearest_code(x, format):
    """The value of the nearest code, with ties to the even one."""
    top = LARGEST_CODES[format]
    x = x.double().clamp(-top, top)
    if format == "int8":
        return x.round()
    least_normal, fraction_bits = (2.0**-6, 3) if format == "e4m3" else (1.0, 1)
    step = power_below(x.abs().clamp(min=least_normal)) / 2**fraction_bits
    return (x / step).round() * step


def power_below(x):
    return (x.double().view(torch.int64) & (0x7FF << 52)).view(torch.float64)


def by_name(scheme):
    """The first few arguments of `quantize` below, as the operators take them."""
    return dict(zip(("format", "group", "scale", "amax_floor"), scheme, strict=False))


def quantize(x, format="e4m3", group=128, scale="ue8m0", amax_floor=1e-4, group_rows=1):
    """The codes' values and the scales. Divisions and products are rounded to float32."""
    (rows, columns), top = x.shape, LARGEST_CODES[format]
    group = columns if group == -1 else group
    padded = F.pad(x.float().abs(), (0, -columns % group, 0, -rows % group_rows))
    groups = padded.unflatten(1, (-1, group)).unflatten(0, (-1, group_rows))
    amax = groups.amax((1, 3)).clamp(min=max(amax_floor, top * 2.0**-126)).double()
    top = torch.full_like(amax, top)  # torch divides by a number through its inverse.
    if scale == "fp32":
        scales, inverses = (amax / top).float().double(), (top / amax).float()
    else:
        scales = power_below(amax / top)
        scales = torch.where(scales * top < amax, 2 * scales, scales)
        inverses = (1 / scales).float()
    scaled = x.float() * spread_over(inverses, group_rows, group, x.shape)
    return nearest_code(scaled, format), scales


def values_of(codes):
    """Of codes or scales as the operators give them."""
    if codes.dtype == E8M0:
        exponents = codes.view(torch.uint8).long()
        powers = ((exponents + (1023 - 127)) << 52).view(torch.float64)
        return torch.where(exponents == 255, torch.nan, powers)
    if codes.dtype != torch.float4_e2m1fn_x2:
        return codes.double()
    pairs = codes.view(torch.uint8).long()
    nibbles = torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)
    return torch.tensor([*E2M1_VALUES, *[-value for value in E2M1_VALUES]]).double()[nibbles]


def dequantize(codes, scales):
    """With groups of 128 columns, and of 128 rows too unless each row has its own."""
    rows = 1 if len(scales) == len(codes) else 128
    return values_of(codes) * spread_over(values_of(scales), rows, 128, codes.shape)


def norm(x, weight=None, bias=None, eps=1e-6, centred=False):
    x = x.double()
    x = x - x.mean(-1, keepdim=True) if centred else x
    y = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    y = y if weight is None else y * weight.double()
    return y if bias is None else y + bias.double()


def swiglu(x, limit=None, row_weights=None):
    gate, up = x.double().chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return F.silu(gate) * up * (1 if row_weights is None else row_weights.double()[..., None])


def assert_rounded(actual, exact, slack=0.0):
    """Each element is `exact` rounded to its type, from at most `slack` away."""
    assert actual.shape == exact.shape
    limits = torch.finfo(actual.dtype)
    half_step = power_below((exact.abs() + slack).clamp(min=limits.tiny)) * limits.eps / 2
    wrong = ~((actual.double() - exact).abs() <= half_step + slack)
    first = tuple(wrong.nonzero()[0].tolist()) if wrong.any() else None
    assert first is None, f"{wrong.sum()} wrong; at {first}, {actual[first]} for {exact[first]}"


def assert_product(actual, a, b, bias=None, activation=None, fp8=False):
    """`a` is M x K and `b` is N x K. Sums lose bits beside their largest terms."""
    a, b = a.double(), b.double()
    exact = a @ b.T + (0 if bias is None else bias.double())
    if fp8:  # Each of a group's 128 terms is cut 13 bits below the largest, or the running sum.
        slack = (a.square() @ b.square().T).sqrt() * 2**-13 * 128**0.5 * 3
    else:
        slack = (a.abs() @ b.abs().T) * 2**-23 * (4 + a.shape[1] ** 0.5)
    assert_rounded(actual, ACTIVATIONS[activation](exact), 1.13 * slack + exact.abs() * 2**-21)
