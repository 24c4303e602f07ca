"""Exports, built and run from their files alone."""

import json
import os
import re
from pathlib import Path

import pytest
import torch

import tilewright
import tilewright.language as T
from exports import PROGRAMS, STRICT, Library, bytes_of, execute, export, in_node, spelled
from gguf_weights import random_blocks
from harness import assert_equal, small
from runner import command, results
from tilewright import _core, ops

COMPILERS = ("gcc", "clang")
N, K = 80, 256


def reverse_and_scale(target):
    """Two launches around a workspace, with a requirement, an assertion and two scalars."""
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor(n), scale: T.float32, new: T.int8, Y: T.Tensor(n)):
        assert n % 2 == 0, "the length must be even"
        Copy = T.alloc_global(n, "float32")
        with T.Kernel(T.ceildiv(n, 64)) as block:
            T.device_assert(new != 13, "unlucky")
            for i in T.Parallel(64):
                Copy[block * 64 + i] = T.exp(X[block * 64 + i]) * scale + new
        with T.Kernel(T.ceildiv(n, 64)) as block:
            for i in T.Parallel(64):
                Y[block * 64 + i] = Copy[n - 1 - block * 64 - i]

    return tilewright.compile(main, target=target)


def product(target, stages=2):
    m = T.dynamic("m")

    @T.prim_func
    def product(
        A: T.Tensor((m, 256), "float16"), B: T.Tensor((128, 256), "float16"), C: T.Tensor((m, 128))
    ):
        with T.Kernel(T.ceildiv(m, 64)) as block:
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((128, 64), "float16")
            acc = T.alloc_fragment((64, 128), "float32")
            T.clear(acc)
            for k in T.Pipelined(4, num_stages=stages):
                T.copy(A[block * 64, k * 64], a)
                T.copy(B[0, k * 64], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C[block * 64, 0])

    return tilewright.compile(product, target=target)


def export_linear(folder, weight, *flags):
    export(
        "linear",
        folder,
        *flags,
        x=f"bf16[m,{weight.columns}]",
        weight=spelled(weight.codes),
        weight_scales=spelled(weight.scales),
        weight_format=weight.format,
        weight_columns=weight.columns,
    )


# Kernels on the CPU


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_kernel_gives_the_same_bits_and_checks_its_arguments(tmp_path, compiler):
    kernel = reverse_and_scale("cpu")
    assert kernel.export(tmp_path) == [tmp_path / "main.c", tmp_path / "main.h"]
    main = Library(tmp_path, "main", compiler, ("-O2",))
    x, y, expected = torch.randn(1000), torch.zeros(1000), torch.zeros(1000)
    kernel(x, 0.3, -5, expected)
    assert main(x, 0.3, -5, y, 1000, room=main.workspace_bytes(1000, 1)) == "OK"
    assert torch.equal(y, expected)
    assert main(x, 0.3, -5, x, 1000) == "OK" and torch.equal(x, expected)
    assert main(None, 1, 1, None, 0) == "OK"
    assert [main.tensor_bytes(i, 6) for i in range(3)] == [24, 24, -main.codes["ERROR_SIZE"]]
    assert main.workspace_bytes(6, 0) == main.workspace_bytes(-2, 1) == -main.codes["ERROR_SIZE"]

    y.zero_()
    assert main(None, 1, 1, y, 8) == "ERROR_NULL: `X` is null"
    assert main(x, 1, 1, y, -2) == "ERROR_SIZE: `n` is negative"
    assert main(x, 1, 1, y, 1 << 31) == "ERROR_SIZE: `n` does not fit its type, int32"
    assert main(x, 1, 128, y, 8) == "ERROR_SIZE: `new` does not fit its type, int8"
    assert main(x, 1, 1, y.data_ptr() + 2, 8) == "ERROR_ALIGNMENT: `Y` does not start on 4 bytes"
    assert main(x, 1, 1, y, 7) == "ERROR_REQUIREMENT: the length must be even"
    assert main(x, 1, 1, y, 8, room=main.workspace_bytes(8, 1) - 1).startswith("ERROR_WORKSPACE")
    assert re.fullmatch(r"ERROR_KERNEL: test_export.py:\d+: .* unlucky", main(x, 1, 13, y, 8))
    assert main.run(x.data_ptr(), 1, 1, y.data_ptr(), 8, y.data_ptr(), 4000, None) == 4
    assert not y.any()
    assert (main.error(1), main.error(99)) == (b"a pointer is null", b"no such error")
    execute("g++", *STRICT, "-fsyntax-only", "-x", "c++", tmp_path / "main.h")


def test_strides_choose_a_variant_and_formulas_agree(tmp_path):
    m, row, column = T.dynamic("m, row, column")

    @T.prim_func
    def rows(X: T.StridedTensor((m, 16), (row, column), "float32"), by: T.int32, Y: T.Tensor(64)):
        assert T.ceil(T.cast(m, "float32") / 2.5) < 4, "too many"
        with T.Kernel(T.max((m - 9) // by % 5, 0) + (m << 1 >> 1)) as block:
            Y[block] = 1
            for i in T.serial(16):
                Y[block] += X[block, i]

    kernel = tilewright.compile(rows, target="cpu")
    kernel.export(tmp_path, "sums")
    sums, whole = Library(tmp_path, "sums"), small(16, 16)
    for x, by in [(whole[:7], 3), (whole.T[:5], -2), (whole[:2], 1)]:
        y, expected = torch.zeros(64), torch.zeros(64)
        kernel(x, by, expected)
        assert sums(x, by, y, len(x), *x.stride()) == "OK" and torch.equal(y, expected)
    assert sums(whole, 1, y, 8, 16, 1) == "ERROR_REQUIREMENT: too many"
    assert sums(whole, 0, y, 2, 16, 1) == "ERROR_SIZE: a size is divided by zero"


@pytest.mark.parametrize("variant", ["scalar", "avx512_bf16"])
@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="these are variants of x86")
def test_a_variant_builds_without_flags_and_runs_only_where_it_can(tmp_path, variant, compiler):
    kernel = product(f"cpu:{variant}")
    kernel.export(tmp_path)
    a, b, c = small(70, 256).half(), small(128, 256).half(), torch.zeros(70, 128)
    said = Library(tmp_path, "product", compiler, ("-O0",))(a, b, c, 70)
    if variant == "scalar" or variant in Path("/proc/cpuinfo").read_text():
        assert said == "OK" and torch.equal(c, a.float() @ b.float().T)
    else:
        assert said == f"ERROR_DEVICE: this processor cannot run code for cpu:{variant}"


def test_only_an_earlier_export_is_replaced(tmp_path):
    kernel = reverse_and_scale("cpu")
    (tmp_path / "main.h").write_text("mine")
    with pytest.raises(tilewright.Error, match=r"main\.h is not from an earlier export"):
        kernel.export(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("main.h", "mine")]
    first = [path.read_bytes() for path in kernel.export(tmp_path / "new", "a")]
    assert first == [path.read_bytes() for path in kernel.export(tmp_path / "new", "a")]
    with pytest.raises(tilewright.Error, match="cannot write"):
        kernel.export(tmp_path / "main.h")
    for name in ("../a", "1st", "tw_run"):
        with pytest.raises(tilewright.Error, match="cannot be named"):
            kernel.export(tmp_path, name)
    with pytest.raises(tilewright.CompileError, match="simulator cannot be exported"):
        reverse_and_scale("sim").export(tmp_path, "a")


# Operators on the CPU


@pytest.mark.parametrize("compiler", COMPILERS)
def test_an_engine_prepares_and_multiplies_on_its_own_threads(tmp_path, compiler):
    floats = torch.randn(N, K).bfloat16()
    weight = ops.prepare_weight(floats, "int8")
    export("prepare_weight", tmp_path, "--target", "cpu", weight=spelled(floats), format="int8")
    export_linear(tmp_path, weight, "--target", "cpu", "--max-rows", 40, "--processors", 3)
    sources = (PROGRAMS / "engine.c", *tmp_path.glob("*.c"))
    engine = tmp_path / "engine"
    execute(compiler, "-O1", *STRICT, "-I", tmp_path, *sources, "-o", engine, "-lm", "-pthread")
    for rows in (0, 1, 5, 33, 40):
        x = torch.randn(rows, K).bfloat16()
        for threads in (1, 3):
            got = execute(engine, threads, rows, input=bytes_of(floats) + bytes_of(x))
            assert got == (bytes_of(ops.linear(x, weight)) if rows else b"")


def test_an_operator_refuses_what_was_not_recorded(tmp_path):
    said = export("rms_norm", tmp_path, "--target=cpu", "--max-rows=9", x="f32[2*m+1,64]", eps=0.5)
    assert "result: float32[2*m+1,64]\nm: from 0 to 9\n" in said
    norm, x, y = Library(tmp_path, "rms_norm"), torch.randn(19, 64), torch.zeros(19, 64)
    assert norm(x, y, 10) == norm(x, y, -1) == "ERROR_SIZE: `m` must be from 0 to 9"
    assert norm(x.data_ptr() + 4, y, 1) == "ERROR_ALIGNMENT: `x` does not start on 16 bytes"
    assert norm(x, x[2:], 1).startswith("ERROR_OVERLAP")
    assert norm(x, y, 9) == "OK" and torch.equal(y, ops.rms_norm(x, eps=0.5))

    # Of all the numbers of rows, only one suits the weight.
    export("rms_norm", tmp_path, "--target=cpu", "--name=one", x="f32[1,m]", weight="f32[8]", eps=0)
    one = Library(tmp_path, "one")
    assert one(x, x[1], y, 8) == "OK" and "but for 4096 numbers" in one.header
    assert one(x, x[1], y, 9) == "ERROR_SIZE: the operator does not take this `m`"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nothing", "{}"], "there are quantize"),
        (["rms_norm", "[1"], "must be a JSON object"),
        (["rms_norm", "[" * 50_000], "must be a string, a number or a flag"),
        (["rms_norm", '{"x": "bf16[n,8]", "eps": 0}'], "`x` must be a tensor"),
        (["rms_norm", '{"x": "bf16[m,8]"}'], "`eps` is missing"),
        (["rms_norm", '{"x": "int8[m,8]", "eps": 0}'], "`x` must be bfloat16"),
        (["rms_norm", '{"x": "f32[m,2000000000,1000]", "eps": 0}'], "too large"),
        (["rms_norm", '{"x": "bf16[m,8]", "eps": 0}', "--target=sim"], "no target for an export"),
        (["rms_norm", '{"x": "bf16[m,8]", "eps": 0}', "--max-rows=0"], "--max-rows"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_the_command_names_what_is_wrong(tmp_path, words, message):
    assert message in command("export", *words, "--out", tmp_path, status=2)
    assert not list(tmp_path.iterdir())


def random_tensor(text):
    name, extents, fill = re.fullmatch(r"(\w+)\[(.*)\] *(.*)", text).groups()
    names = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "e4m3": "float8_e4m3fn"}
    dtype = getattr(torch, (names | {"ue8m0": "float8_e8m0fnu"}).get(name, name))
    shape, (word, *number) = json.loads(f"[{extents}]"), fill.split() or [""]
    if dtype.is_floating_point:
        return (torch.randn(shape) if not word else 2.0 ** -torch.randint(3, 8, shape)).to(dtype)
    end = int(number[0]) if number else 100
    return torch.randint(end if word == "exactly" else 0, end + (word == "exactly"), shape).to(
        dtype
    )


def with_rows(first, *others):
    """The rows of the first case, and its arguments with `m` in the extents that another scales."""
    extent = re.compile(r"(?<=[\[,])\d+(?=[,\]])")
    texts = [json.dumps(case) for case in (first, *others)]
    own = [int(n) for n in extent.findall(texts[0])]
    for text in texts[1:]:
        grown = [int(n) / mine for n, mine in zip(extent.findall(text), own, strict=False)]
        if len(grown) == len(own) and len(set(grown)) == 2 and min(grown) == 1:
            rows = min(n for n, ratio in zip(own, grown, strict=True) if ratio > 1)
            said = [f"{n // rows}*m" if r > 1 else n for n, r in zip(own, grown, strict=True)]
            return rows, json.loads(extent.sub("%s", texts[0]) % tuple(said))
    return None, first


@pytest.mark.full
@pytest.mark.parametrize("name", _core.operators)
def test_every_operator_exports_and_gives_the_same_bits(tmp_path, name):
    """On its smallest typical call. One of more than 256 MiB is only built."""
    command("bench", f"builtin:{name}", "--target=cpu", "--max-memory=1", "--out", tmp_path)
    cases = [row["op"]["args"] for row in results(tmp_path)["rows"]]
    args, operator = cases[0], _core.operators[name]
    rows, growing = with_rows(*cases)
    sizes = [] if rows is None else [rows]
    export(name, tmp_path, "--target", "cpu", "--max-rows", (rows or 0) + 20, **growing)
    library = Library(tmp_path, name)

    needed = library.workspace_bytes(*sizes, 1)
    assert needed >= 0
    if sum(max(library.tensor_bytes(i, *sizes), 0) for i in range(32)) > 1 << 28:
        return
    given = {
        key: random_tensor(value) if "[" in str(value) else value for key, value in args.items()
    }
    values = [
        given.get(key, False if kind == "bool" and not is_optional else None)
        for key, kind, is_optional in operator.parameters
    ]
    inputs = [value.clone() for value in values if isinstance(value, torch.Tensor)]
    made = operator(*values)
    made = [made] if isinstance(made, torch.Tensor) else list(made or ())
    outputs = [torch.zeros_like(result) for result in made]
    assert library(*inputs, *outputs, *sizes, room=needed) == "OK"
    expected = [value for value in values if isinstance(value, torch.Tensor)] + made
    for got, wanted in zip(inputs + outputs, expected, strict=True):
        assert bytes_of(got) == bytes_of(wanted)


# WebAssembly


def test_a_kernel_runs_in_node_and_not_here(tmp_path):
    kernel = reverse_and_scale("cpu:wasm")
    x, y, z = torch.randn(100_000), torch.zeros(100_000), torch.zeros(6)
    with pytest.raises(tilewright.ArgumentError, match="`cpu:wasm`, which cannot run here"):
        kernel(x, 1, 1, y)
    assert kernel.export(tmp_path) == kernel.export(tmp_path)
    script = """
        const X = kernel.keep(x), Y = kernel.keep(24), args = { X, scale: 0.5, new_1: 3, Y, n: 6 };
        kernel.run({ ...args, Y: y, n: 100000 });
        kernel.run(args);
        z.set(Y.bytes);
        for (const change of [{ n: 5 }, { n: 8 }, { n: 0.5 }, { X: [1] }, { new_1: 13 }])
          try { kernel.run({ ...args, ...change }); }
          catch (error) { console.log(error.code, error.message); }"""
    said = in_node(tmp_path, "main", script, x=x, y=y, z=z).splitlines()
    torch.testing.assert_close(y, (x.exp() * 0.5 + 3).flip(0), rtol=3e-7, atol=0)
    assert torch.equal(z, y[-6:])
    assert said[:4] == [
        "5 main: the length must be even",
        "undefined main: `Y` needs 32 bytes, but has 24",
        "undefined main: `n` must be an integer of 64 bits",
        "undefined main: `X` must be a typed array of your own, or what keep() gave",
    ]
    assert re.fullmatch("9 main: .* unlucky", said[4])


def test_arrays_may_share_a_buffer_in_node_but_not_have_another_type(tmp_path):
    @T.prim_func
    def both(Q: T.StridedTensor((3, 4), (8, 1)), SIZE_MAX: T.StridedTensor((3, 4), (8, 1))):
        with T.Kernel(3) as row:
            for i in T.Parallel(4):
                Q[row, i] += 1
                SIZE_MAX[row, i] += 2

    tilewright.compile(both, target="cpu:wasm").export(tmp_path)
    x = torch.zeros(3, 2, 4)
    script = """
        const Q = new Float32Array(x.buffer), wrong = new Float64Array(20);
        kernel.run({ Q, SIZE_MAX_1: Q.subarray(4) });
        for (const SIZE_MAX_1 of [wrong, kernel.keep(wrong)])
          try { kernel.run({ Q, SIZE_MAX_1 }); } catch (error) { console.log(error.message); }"""
    said = in_node(tmp_path, "both", script, x=x).splitlines()
    assert (x == torch.tensor([[1], [2]])).all()
    assert said == ["both: `SIZE_MAX_1` cannot be a Float64Array"] * 2


def test_parts_of_fast_math_are_refused(tmp_path):
    reverse_and_scale("cpu").export(tmp_path)
    flags = "-O2", "-fwrapv", "-funsafe-math-optimizations"
    with pytest.raises(AssertionError, match="without -ffast-math"):
        execute("gcc", *flags, "-c", tmp_path / "main.c", "-o", tmp_path / "main.o")
    # Linked with that flag, a library would make this process flush subnormals.
    main = Library(tmp_path, "main", "clang", (*flags, "-nostartfiles"))
    assert "a part of -ffast-math" in main(torch.ones(2), 1, 1, torch.ones(2), 2)


def test_the_workspace_for_some_rows_does_for_fewer(tmp_path):
    cache = "bf16[1,4096,1,64]"
    flags = "--target", "cpu", "--processors", 8, "--max-rows", 256
    export("attention", tmp_path, *flags, q="bf16[1,m,4,64]", k=cache, v=cache)
    attention = Library(tmp_path, "attention", flags=("-O0",))
    sizes = [attention.workspace_bytes(m, 1) for m in range(257)]
    assert sizes == sorted(sizes) and sizes[-1] > 0


def test_the_forms_of_webassembly_agree_with_the_processors(tmp_path):
    n = 1 << 16

    @T.prim_func
    def forms(
        H: T.Tensor(n, "float16"),
        F: T.Tensor((9, n)),
        B: T.Tensor(n, "int8"),
        G: T.Tensor(n, "float16"),
    ):
        with T.Kernel(n // 256) as block:
            for j in T.Parallel(256):
                i = block * 256 + j
                x, whole = T.cast(H[i], "float32"), T.cast(B[i], "int32")
                F[0, i], F[1, i], F[2, i] = x, T.sqrt(x), T.round(x)
                F[3, i], F[4, i], F[5, i] = T.floor(x), T.max(x, 1.5), T.min(x, -1.5)
                F[6, i] = T.cast(T.cast(x * 65536, "int32"), "float32")
                F[7, i], F[8, i] = T.min(whole, j - 99), T.max(whole, j - 99)
                B[i], G[i] = whole + 1, x * 3

    h = torch.arange(n).to(torch.int16).view(torch.float16)
    mine = {"F": torch.zeros(9, n), "B": torch.randint(-128, 128, (n,)).char(), "G": h.clone()}
    expected = [tensor.clone() for tensor in mine.values()]
    tilewright.compile(forms, target="cpu")(h, *expected)
    tilewright.compile(forms, target="cpu:wasm").export(tmp_path)
    in_node(tmp_path, "forms", "kernel.run({ H, F, B, G });", H=h, **mine)
    for got, wanted in zip(mine.values(), expected, strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("format", ["int8", "gguf_q4_0"])
def test_linear_runs_in_node(tmp_path, format):
    given = torch.randn(N, K).bfloat16() if format == "int8" else random_blocks("q4_0", N, K)
    weight = ops.prepare_weight(given, format)
    export_linear(tmp_path, weight, "--target", "cpu:wasm", "--max-rows", 40)
    x, one, all = (
        torch.randn(33, K).bfloat16(),
        torch.zeros(1, N).bfloat16(),
        torch.zeros(33, N).bfloat16(),
    )
    script = """
        const args = { x, weight: kernel.keep(codes), weight_scales: kernel.keep(scales) };
        kernel.run({ ...args, result: one, m: 1 });
        kernel.run({ ...args, result: all, m: 33 });
        try { kernel.run({ ...args, weight: kernel.keep(codes.length + 16), result: one, m: 1 }); }
        catch (error) { console.log(error.message); }"""
    said = in_node(
        tmp_path, "linear", script, x=x, one=one, all=all, codes=weight.codes, scales=weight.scales
    )
    torch.testing.assert_close(all, ops.linear(x, weight), rtol=2**-7, atol=1e-5)
    assert_equal(one, all[:1])
    assert f"`weight` needs {weight.codes.nbytes} bytes" in said


# CUDA

A, B, C, ROOM, STREAM = 1 << 40, 2 << 40, 3 << 40, 4 << 40, 77


def on_mock_driver(folder, name, *calls, **settings):
    """Makes each call of `name_run` from a C program. Gives the driver's calls and the errors."""
    program = folder / "program"
    if calls:
        library = folder / "libcuda.so.1"
        execute("gcc", *STRICT, "-shared", "-fPIC", PROGRAMS / "mock_driver.c", "-o", library)
        say = f'printf("{{\\"call\\": \\"ended\\", \\"as\\": \\"%s\\"}}\\n", {name}_error'
        pointers = [re.sub(r"@(\d+)", r"(void*)\1", call) for call in calls]
        body = "".join(f"{say}({name}_run({call})));" for call in pointers)
        main = f'#include <stdio.h>\n#include "{name}.h"\nint main(void) {{ {body} }}\n'
        (folder / "program.c").write_text(main)
        sources = (folder / "program.c", folder / f"{name}.c")
        for compiler in COMPILERS:
            execute(compiler, "-O2", *STRICT, *sources, "-o", program, "-ldl", "-lpthread")
    settings = {f"MOCK_{key.upper()}": str(value) for key, value in settings.items()}
    printed = execute(program, env={"LD_LIBRARY_PATH": str(folder), **settings})
    return [json.loads(line) for line in printed.splitlines()]


def only(calls, kind):
    return [call for call in calls if call["call"] == kind]


def test_the_launcher_encodes_maps_and_falls_back_for_an_unaligned_tensor(tmp_path):
    kernel = product("cuda:sm_90a", stages=4)
    kernel.export(tmp_path)
    each = [f"@{a}, @{B}, @{C}, {m}, 0, 0, @{STREAM}" for a, m in [(A, 200), (A + 2, 200), (A, 0)]]
    calls = on_mock_driver(tmp_path, "product", *each)
    assert [call["as"] for call in only(calls, "ended")] == ["no error"] * 3
    usual, general = only(calls, "load")
    assert usual["sum"] == sum(byte * i for i, byte in enumerate(kernel.report.binary, 1))
    assert usual != general

    fast, slow = only(calls, "launch")
    maps = {call.pop("base"): call for call in only(calls[: calls.index(fast)], "map")}
    common = {"call": "map", "type": 1, "stride": 512, "swizzle": 3, "promotion": 3}
    assert maps[A] == common | {"extents": [256, 200], "box": [64, 64]}
    assert maps[B] == common | {"extents": [256, 128], "box": [64, 128]}
    assert not only(calls[calls.index(fast) :], "map")
    assert (fast["first"], slow["first"]) == (A, A + 2)
    assert (fast["grid"], fast["stream"]) == ([4, 1, 1], STREAM)
    assert fast["shared"] == kernel.report.shared_bytes > 48 * 1024
    assert {"call": "attribute", "of": fast["of"], "id": 8, "value": fast["shared"]} in calls

    failures = ({"load": 209}, "another architecture"), ({"load": 2}, "OUT_OF_MEMORY")
    for setting, cause in [({"context": 0}, "no CUDA context"), *failures]:
        assert cause in on_mock_driver(tmp_path, "product", **setting)[0]["as"]


def test_the_launcher_asks_for_clusters_and_dependent_and_cooperative_launches(tmp_path):
    @T.prim_func
    def three(X: T.Tensor(64)):
        with T.ClusterKernel(4, 2, cluster_dims=(2, 2), threads=64):
            T.cluster_sync()
            X[0] = 1
        with T.Kernel(1, threads=32):
            T.pdl_sync()
            X[1] = 1
        with T.Kernel(3, threads=32):
            T.sync_grid()
            X[2] = 1

    tilewright.compile(three, target="cuda:sm_90a").export(tmp_path)
    launches = only(on_mock_driver(tmp_path, "three", f"@{A}, @{ROOM}, 4096, 0"), "launch")
    assert [(call["grid"], call["block"][0], call["attributes"]) for call in launches] == [
        ([4, 2, 1], 64, {"4": [2, 2, 1]}),
        ([1, 1, 1], 32, {"6": [1, 0, 0]}),
        ([3, 1, 1], 32, {"2": [1, 0, 0]}),
    ]


def test_an_operator_clears_and_copies_on_the_stream_of_a_gpu_of_any_size(tmp_path):
    flags = ("--target", "cuda:sm_90a", "--processors", 100)
    export("prepare_weight", tmp_path, *flags, weight="bf16[128,256]", format="int8")
    call = f"@{A}, @{B}, @{C}, 0, @{ROOM}, 1 << 20, @{STREAM}"
    calls = on_mock_driver(tmp_path, "prepare_weight", call)
    assert calls[-1]["as"] == "no error"
    assert {call["stream"] for call in calls if "stream" in call} == {STREAM}
    codes = {"call": "copy", "to": B, "from": ROOM, "bytes": 128 * 256, "stream": STREAM}
    assert codes in calls and only(calls, "fill")[0]["to"] > ROOM
    assert on_mock_driver(tmp_path, "prepare_weight", processors=20)[-1]["as"] == "no error"


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_the_launcher_runs_on_a_gpu(tmp_path):
    stream = torch.cuda.Stream()
    on_gpu = {"device": "cuda", "queue": stream.cuda_stream}
    product("cuda").export(tmp_path)
    multiply = Library(tmp_path, "product")
    weight = ops.prepare_weight(torch.randn(1024, 2048).bfloat16().cuda(), "fp8_block")
    export_linear(tmp_path, weight, "--target", "cuda", "--max-rows", 300)
    linear = Library(tmp_path, "linear")
    with torch.cuda.stream(stream):
        for skew in (0, 1):
            a, b = small(200 * 256 + 1).half().cuda(), small(128, 256).half().cuda()
            a, c = a[skew : skew + 200 * 256].view(200, 256), torch.zeros(200, 128).cuda()
            assert multiply(a, b, c, 200, **on_gpu) == "OK"
            assert torch.equal(c.double(), a.double() @ b.double().T)
        for rows in (1, 9, 130, 300):
            x = torch.randn(rows, 2048).bfloat16().cuda()
            y, room = x.new_zeros(rows, 1024), linear.workspace_bytes(rows)
            assert linear(x, weight.codes, weight.scales, y, rows, room=room, **on_gpu) == "OK"
            assert torch.equal(y, ops.linear(x, weight))
