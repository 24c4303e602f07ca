"""Times the simulator on one core, with all its checks and with none. It needs no GPU."""

import os
import sys
import time
from pathlib import Path

import torch

import tilewright

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))
tilewright.install_as_tilelang()

import dynamic_gemm
import flash_attention


def seconds(kernel, arguments, checks):
    os.environ["TILEWRIGHT_CHECK"] = checks
    times = []
    for _ in range(3):
        start = time.thread_time()
        result = kernel(*arguments)
        times.append(time.thread_time() - start)
    return min(times), result


def main():
    a, b = torch.randn(2, 512, 512).bfloat16()
    q, k, v = torch.randn(3, 1, 512, 2, 128).bfloat16()
    for target in "sim:sm_90a", "sim:sm_80":
        os.environ["TILEWRIGHT_TARGET"] = target
        gemm = dynamic_gemm.matmul.get_tir((512, 512, 512), stages=3)
        attention = flash_attention.flash_attention.get_tir(1, 512, 2, 128, causal=False)
        for name, function, options, arguments, expected in [
            ("512^3 GEMM", gemm, dynamic_gemm.matmul.options, (a, b), dynamic_gemm.reference(a, b)),
            (
                "attention, 2 heads of 512 x 128",
                attention,
                flash_attention.flash_attention.options,
                (q, k, v),
                flash_attention.reference(q, k, v, causal=False),
            ),
        ]:
            kernel = tilewright.compile(function, **options)
            checked, result = seconds(kernel, arguments, "error")
            unchecked, _ = seconds(kernel, arguments, "off")
            torch.testing.assert_close(result, expected, rtol=2e-2, atol=2e-2)
            print(f"{target:11}{name:33}{checked:6.2f} s, {checked / unchecked:.2f} of unchecked")


if __name__ == "__main__":
    main()
