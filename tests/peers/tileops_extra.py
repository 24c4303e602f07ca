"""What reaches the launch sites of TileOPs that its own workloads miss."""

# An operator, the label of one of its workloads, what we change in it, and its element type.
VARIATIONS = [
    ("AddFwdOp", "linear-bias", {"alpha": 3, "B": [1, 1]}, "bfloat16"),
    ("Conv1dFwdOp", "encodec-deep-bias", {"groups": 2}, "float16"),
    ("Conv1dFwdOp", "whisper-conv1", {"C_in": 1280, "groups": 1280}, "float16"),
    ("Conv1dFwdOp", "whisper-conv1", {"kW": 1}, "float16"),
    ("CumsumFwdOp", "long-seq", {"S": [64, 1048579]}, "bfloat16"),
    ("DeltaNetRecurrentFwdOp", "serving-b1-h8", {}, "float32"),
    ("FFTC2CFwdOp", "shortconv-64", {"n": 256}, "complex64"),
    ("FFTC2CFwdOp", "shortconv-64", {"n": 8}, "complex64"),
    ("FusedAddLayerNormFwdOp", "llama-70b-prefill", {"N": 16384}, "bfloat16"),
    ("FusedAddRMSNormPerTokenQuantFwdOp", "llama-8b-prefill", {"B": [48], "N": 2**20}, "bfloat16"),
    ("FusedAddRMSNormPerTokenQuantFwdOp", "llama-8b-prefill", {"B": [4], "N": 2**16}, "bfloat16"),
    ("GEMMFP8FwdOp", "ds-v3-decode-qkv-a-bias", {"K": 1000}, "float8_e4m3fn"),
    ("GEMMFP8FwdOp", "ds-v3-m1-down", {"K": 1000}, "float8_e4m3fn"),
    ("GLARecurrentFwdOp", "serving-b1-h32", {}, "float32"),
    ("GQADenseFwdOp", "prefill-scaled", {"S_q": 1, "S_kv": 4096}, "float8_e4m3fn"),
    ("GroupNormFwdOp", "tail-spatial", {"L": [30, 1000]}, "float16"),
    ("HadamardTransformFwdOp", "llama-8b-prefill", {"n": 16384, "B": [1000]}, "float16"),
    ("InstanceNormFwdOp", "image-eval", {"B": 4096, "use_input_stats": True}, "bfloat16"),
    ("InstanceNormFwdOp", "image-eval", {"L": [32, 64], "use_input_stats": True}, "float16"),
    ("LogicalAndFwdOp", "cnn-feat-broadcast", {"A": [16, 256, 64, 56], "B": [256, 64, 1]}, "bool"),
    ("GQAPagedFwdOp", "llama-8b", {"T_q": 1, "q_lens": [1], "cache_lens": [4096]}, "float16"),
    ("MoEPermuteAlignFwdOp", "ds-v3-t32", {"num_experts": 4, "K": 4}, None),
    (
        "MoEPrePermuteFwdOp",
        "decode-t32",
        {
            "layout": {
                "contiguous": {"packing": "aligned", "metadata_kind": "per_row", "alignment": 128}
            }
        },
        "float16",
    ),
    ("NSATopKVarlenFwdOp", "prefill-8x1k", {"H": 96}, "float16"),
    ("SoftmaxFwdOp", "quack-throughput-32768", {"dim": 0, "S": [32768, 96]}, "float32"),
    ("TopKTopPMaskFwdOp", "llama-8b-b256", {"V": 32000}, "bfloat16"),
    (
        "VectorNormFwdOp",
        "l1-hidden-state",
        {"ord": float("inf"), "S": [64, 8, 4096], "dim": [0, 2]},
        "float16",
    ),
]

# Sites that no plain call of an operator reaches, such as those of tuning: a function under
# `tileops._kernels`, its arguments, and those of the `jit` function that it returns, if it does.
FACTORIES = [
    (
        "attention.mla.decode._mla_decode_ws_kernel",
        [32, 128, 1, 4096, 512, 64],
        [64, 64, 1, 1, 384],
    ),
    (
        "gemm.dense._gemm_simple_kernel",
        [128, 7168, 2048, False, True],
        [64, 128, 128, 4, 128, 0, 2],
    ),
    (
        "linear_attention.kda.chunk_programs.chunk_prepare_program",
        [4, 4, 128, 128, 64, "bfloat16", 0.1, True, 4096, 4],
        None,
    ),
    (
        "linear_attention.kda.chunk_programs.chunk_scan_program",
        [4, 128, 128, 64, "bfloat16", 4096, 4],
        None,
    ),
    ("linear_attention.kda.prepare_split._norm_program", [4095, 3, 128, "bfloat16", 0.1], None),
    (
        "elementwise._builders.make_binary_explicit",
        [4096, "float16", "add", "(4096,)|(1,)|(1,)", 4096, 4096],
        [256, 8],
    ),
    ("gemm.w4a16_repack._w4a16_repack_kernel", [4096, 2048], []),
    ("gemm.w4a8_repack._w4a8_repack_kernel", [4096, 4096], []),
    ("rope._make_rope_neox_2d", [1, 7, 3, 20, "float16"], [256, 8]),
    ("rope._make_rope_non_neox_1d", [7, 20, "float16"], [256, 8]),
    ("rope._make_rope_non_neox_2d", [1, 7, 3, 64, "float16"], [256, 8]),
]

# The package offers each of these only on the architectures before Hopper.
NOT_FOR_HOPPER = {
    f"tileops/_kernels/{site}"
    for site in [
        "attention/dsa/paged_mma.py:81",
        "attention/gqa/bwd.py:422",
        "attention/mla/decode.py:723",
        "gemm/w4a16.py:1175",
        "moe/moe_grouped_gemm.py:236",
        "moe/moe_grouped_gemm.py:250",
        "moe/moe_grouped_gemm_fp8_mma.py:32",
    ]
}
