"""Random GGUF weights, and what they stand for."""

import gguf
import torch

# The values and the bytes of a block, and where its `f16` fields are.
FORMATS = {
    "q4_0": (32, 18, [0]), "q4_1": (32, 20, [0, 2]), "q5_0": (32, 22, [0]),
    "q5_1": (32, 24, [0, 2]), "q8_0": (32, 34, [0]), "iq4_nl": (32, 18, [0]), "mxfp4": (32, 17, []),
    "q2_k": (256, 84, [80, 82]), "q3_k": (256, 110, [108]), "q4_k": (256, 144, [0, 2]),
    "q5_k": (256, 176, [0, 2]), "q6_k": (256, 210, [208]), "tq1_0": (256, 54, [52]),
    "tq2_0": (256, 66, [64]), "i2_s": (128, 32, []),
}  # fmt: skip


def random_blocks(name, rows, columns):
    """Any bytes, but for scales of a usual size."""
    values, size, halves = FORMATS[name]
    blocks = torch.randint(256, (rows, columns // values, size), dtype=torch.uint8)
    for offset in halves:
        scales = torch.randn(*blocks.shape[:2], 1) / 64
        blocks[..., offset : offset + 2] = scales.half().view(torch.uint8)
    if name == "mxfp4":
        blocks[..., 0].random_(120, 126)
    if name == "i2_s":
        return (blocks & ~(blocks >> 1 & 0x55)).flatten(1), torch.tensor([0.37])
    return blocks.flatten(1)


def decoded(name, given):
    if name == "i2_s":  # The package lacks it.
        codes = given[0].view(len(given[0]), -1, 1, 32) >> torch.tensor([[6], [4], [2], [0]]) & 3
        return (codes.flatten(1) - 1) * given[1].double()
    kind = gguf.GGMLQuantizationType[name.upper()]
    return torch.tensor(gguf.dequantize(given.cpu().contiguous().numpy(), kind)).double()


def assert_product(y, x, weight, name="q4_0"):
    """Once `x` is quantised, only sums in float32 are left to differ."""
    groups = x.float().unflatten(1, (-1, 128 if name in ("tq2_0", "i2_s") else 32))
    largest = groups.abs().amax(2, keepdim=True)
    codes = (groups * (torch.tensor(127.0) / largest)).round()
    left = (codes.double() * (largest / torch.tensor(127.0))).flatten(1)
    sizes = weight.abs().unflatten(1, (-1, 32)).amax(2).repeat_interleave(32, 1)
    assert ((y - left @ weight.T).abs() <= 2**-21 * left.abs() @ sizes.T).all()
