"""Deletes each barrier, wait and fence in turn from the lowered examples, and runs what is left.

Run as a program, it prints the share that the simulator catches, and every survivor. It fails
if the share is under 90%.
"""

import runpy
import sys
from pathlib import Path
from unittest import mock

import tilewright
from tilewright.compat.devices import DeviceMapping

EXAMPLES = Path(__file__).parents[2] / "examples"
ARCHITECTURES = ("sm_90a", "sm_80")
LEAST_SHARE = 0.9

# A wait guards what is used again, so every ring must wrap, and every block take a second tile.
SIZES = {
    "dynamic_gemm": {"shapes": [(130, 520, 328)]},
    "flash_attention": {"length": 520, "heads": 1},
    "fp8_linear": {"M": 130, "N": 512, "K": 640},
    "gemm": {"M": 256, "N": 512, "K": 320},
    "gemv": {"N": 16, "K": 1000},
    "int8_gemm": {"M": 256, "N": 512, "K": 640},
    "rms_norm": {"rows": 2},
    "sparse_attention": {"queries": 4, "tokens": 256, "top_k": 192},
    "split_k_gemm": {},
}


def mutants_of(example, architecture):
    """For each mutant: its line, what it lacks, and the kind of finding, which may be empty."""
    found = []
    launch = tilewright.JITKernel.__call__

    def launch_mutants(kernel, *arguments):
        found.extend(kernel._mutants(f"sim:{architecture}", *arguments))
        return launch(kernel, *arguments)

    tilewright.install_as_tilelang()
    with (
        mock.patch.dict("os.environ", TILEWRIGHT_TARGET=f"sim:{architecture}"),
        mock.patch.object(tilewright.JITKernel, "__call__", launch_mutants),
        DeviceMapping("cpu"),
    ):
        runpy.run_path(str(EXAMPLES / f"{example}.py"))["main"](**SIZES[example])
    return found


if __name__ == "__main__":
    total = caught = 0
    for example in SIZES:
        for architecture in ARCHITECTURES:
            for line, removed, finding in mutants_of(example, architecture):
                total, caught = total + 1, caught + bool(finding)
                if not finding:
                    print(f"survivor: {example}.py:{line} on {architecture}, without {removed}")
    print(f"caught {caught} of {total}: {caught / total:.1%}")
    sys.exit(caught < LEAST_SHARE * total)
