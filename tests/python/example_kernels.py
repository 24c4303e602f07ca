"""Every kernel in examples/. Run as a program, it compiles them with whatever `tilelang` is."""

import runpy
from pathlib import Path
from typing import NamedTuple


class Kernel(NamedTuple):
    example: str
    name: str
    sizes: dict
    small_tiles: dict
    """For GPUs that give a block 99 KiB of shared memory."""


MNK = {"M": 512, "N": 512, "K": 2048}
SMALL_GEMM = {"block_n": 128, "stages": 2}
KERNELS = [
    Kernel("atomic_add", "add_slices", {"slices": 4, "M": 256, "N": 256}, {}),
    Kernel("dynamic_gemm", "matmul", {}, SMALL_GEMM),
    Kernel("elementwise", "add_vectors", {}, {}),
    Kernel("elementwise", "add_matrices", {}, {}),
    Kernel("elementwise", "add_first_row", {"M": 256, "N": 256}, {}),
    Kernel("elementwise", "expressions", {"N": 4096}, {}),
    Kernel("elementwise", "exp2_and_log2", {"M": 16, "N": 16}, {}),
    Kernel(
        "flash_attention",
        "flash_attention",
        {"batch": 1, "length": 512, "heads": 2, "dim": 128},
        {"block_n": 32},
    ),
    Kernel("fp8_linear", "quantize", {"K": 1024}, {}),
    Kernel("fp8_linear", "scaled_matmul", {"N": 512, "K": 1024}, {"stages": 2}),
    Kernel("gemm", "linear_relu", MNK, SMALL_GEMM),
    Kernel("gemm_exp", "matmul_exp", MNK, {"stages": 2}),
    Kernel("gemv", "gemv", {"N": 512, "K": 1024}, {}),
    Kernel("int8_gemm", "int8_matmul", MNK, SMALL_GEMM),
    Kernel("rms_norm", "rms_norm", {"width": 7168}, {}),
    Kernel(
        "sparse_attention",
        "sparse_attention",
        {"heads": 64, "top_k": 128},
        {"block_h": 16, "block_n": 16},
    ),
    Kernel("split_k_gemm", "split_k_matmul", MNK, {}),
]

if __name__ == "__main__":
    import tilelang

    target = tilelang.tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
    for kernel in KERNELS:
        example = runpy.run_path(str(Path(__file__).parents[2] / f"examples/{kernel.example}.py"))
        tilelang.compile(example[kernel.name].get_tir(**kernel.sizes), target=target)
        print(f"{kernel.name} compiles under TileLang {tilelang.__version__}", flush=True)
