"""How `tilewright bench` reads lists, and what it plans."""

import json
import os
import re
from pathlib import Path

import pytest

from runner import EXAMPLE, command, gemm, moe, operand, rows_of, save, start
from tilewright import _core

FP8 = {"a": operand(1, False), "b": operand(128, True)}
USUAL = gemm(4096, dtype_a="bf16", dtype_b="bf16", bias=False, name="caf\u00e9")
TEXT = json.dumps([USUAL], indent=1, ensure_ascii=False)


def planned(folder, cases, *flags):
    """The rows of a run in which nothing fits in memory, so that nothing is timed."""
    return rows_of(folder, cases, "--max-memory", "1", *flags)


def respelled(**args):
    return [{**USUAL, "args": {**USUAL["args"], **args}}]


@pytest.mark.parametrize(
    "content",
    [
        *(
            TEXT.encode(name)
            for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
        ),
        b"\xfe\xff" + TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r\n").encode(),
        f"// shapes\n{TEXT} /* end */".encode(),
        TEXT.replace('"m"', '"M"').replace('"type": "gemm"', '"Type": " GEMM"').encode(),
        TEXT.replace('"type"', '"opType"').encode(),
        USUAL,
        {"cases": [USUAL]},
        [USUAL, USUAL],
        respelled(m=4096.0, n="16", k=" 32.0 "),
        respelled(dtype_a="BF16", dtype_b="torch.bfloat16"),
        respelled(bias="False"),
        respelled(bias=0),
    ],
    ids=lambda _: "",
)
def test_a_list_may_be_saved_in_many_ways(tmp_path, content):
    (usual,), (row,) = planned(tmp_path, [USUAL]), planned(tmp_path, content)
    assert (row["id"], row["op"], row["reason"]) == (usual["id"], usual["op"], "skipped_memory")


def test_ids_are_operatorx_s_whatever_the_spelling(tmp_path):
    other = {"a": {**FP8["a"], "dtype": "float8_e4m3fn"}, "b": operand(128.0, "true", "E8M0")}
    cases = [gemm(240, 2304, 7168, out="bf16", **each) for each in (FP8, other)]
    (row,) = planned(tmp_path, [{**case, "sources": [str(i)]} for i, case in enumerate(cases)])
    assert (row["id"], row["sources"]) == ("gemm-96ddf73e4da6562a", ["0", "1"])


@pytest.mark.parametrize(
    ("case", "reason", "message"),
    [
        (7, "invalid_case", "must be an object"),
        ({"args": {}}, "invalid_case", "`type` is missing"),
        ({"type": "gemm", "args": []}, "invalid_case", "`args` must be an object"),
        ({**gemm(), "opType": "moe"}, "invalid_case", "a second type"),
        ({**gemm(), "id": "gemm-0"}, "invalid_case", "`id` is gemm-0"),
        *((gemm(m), "invalid_dimensions", "`m` must") for m in (0, -1, 1.5, True, "x", 10**30)),
        ({"type": "gemm", "args": {"m": 1, "n": 1}}, "invalid_args", "`k` is missing"),
        (gemm(M=4), "invalid_args", "`m` is given twice"),
        (gemm(parallel={}), "invalid_args", "`parallel` is not known"),
        (gemm(dtype_a="bf61"), "invalid_args", '`dtype_a` must be a dtype .* "bf61"'),
        (gemm(a={"dtype": "e4m3", "scale": {}}, b={}), "invalid_args", "`a.scale.dtype` is miss"),
        (gemm(**FP8, dtype_a="fp8"), "invalid_args", "`dtype_a` is not known"),
        (gemm(dtype_a="e5m2", dtype_b="e5m2"), "operand_format_not_implemented", "e5m2"),
        (gemm(dtype_a="fp16", dtype_b="mxfp4"), "operand_format_not_implemented", "1x32"),
        (moe(dtype_weight="fp8"), "operand_format_not_implemented", "experts of fp8"),
        (moe(top_k=7), "invalid_dimensions", "cannot have 7 of 6 experts"),
        (moe(routed_tensor_parallel_size=5), "invalid_dimensions", "5 ranks"),
        (
            {"type": "route", "args": {"logits": "fp32[4] below 3", "k": 1}},
            "invalid_args",
            "logits",
        ),
        (gemm(dtype_a="fp8"), "operand_format_not_implemented", "`b` in bf16"),
        (gemm(a=operand(1, True), b=FP8["b"]), "scale_semantics_not_implemented", "a.input"),
        (gemm(a=FP8["a"], b=operand(128, False)), "scale_semantics_not_implemented", "dynamic"),
        (gemm(a=operand(-1, False), b=FP8["b"]), "scale_semantics_not_implemented", "-1x128"),
        (gemm(dtype_out="fp8"), "output_not_implemented", "fp8"),
        (gemm(activation="mish"), "epilogue_not_implemented", "mish"),
        ({"type": "allreduce", "args": {}}, "operator_not_implemented", "allreduce"),
        ({"type": "moe_gemm", "args": {}}, "invalid_args", "`num_tokens` is missing"),
        ({"type": "rms_norm", "args": {"x": "bf16[", "eps": 0}}, "invalid_args", "`x` must be"),
        ({"type": "quantize", "args": {"x": "bf16[4]", "format": "?"}}, "invalid_args", "format"),
    ],
    ids=lambda _: "",
)
def test_a_case_that_cannot_run_has_a_reason(tmp_path, case, reason, message):
    rows = planned(tmp_path, [gemm(), case])
    (row,) = (row for row in rows if row["reason"] != "skipped_memory")
    assert (len(rows), row["status"], row["reason"], row["metrics"]) == (
        2,
        "unsupported",
        reason,
        {},
    )
    assert re.search(message, row["message"])
    assert ("list.json: case 2: " in row["message"]) == reason.startswith("invalid")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not JSON"),
        (TEXT[:-9].encode(), "is not JSON: .*line 1[0-9]"),
        (TEXT.encode("latin-1"), "is not JSON: .*UTF-8"),
        (TEXT.encode("utf-16")[:-1], "cannot be read as UTF-16LE"),
        (TEXT.encode() + b"\0[]", "is zero"),
        (b'[{}, {"args": {"m": 1, "m": 2}}]', "case 2: `m` is given twice"),
        (b"[1e999]", "is not JSON"),
        (b"[" * 10**6, "nested more than 32 deep"),
        (b" " * (17 << 20), "larger than 16 MiB"),
        ([0] * 100_001, "a list may have 100000"),
        ("text", "must hold a list of cases"),
        ({"type": "gemm"}, "must hold a list of cases"),
    ],
    ids=lambda _: "",
)
def test_a_file_that_is_no_list_is_refused(tmp_path, content, message):
    said = command("bench", save(tmp_path, content), "--plan", status=2)
    assert re.search(rf"list\.json: .*{message}", said)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.json", "--plan"], "missing.json: cannot be read: No such file"),
        ([".", "--plan"], "Is a directory"),
        (["builtin:nothing", "--plan"], "the operators are quantize"),
        (["--plan"], "give a list"),
        ([EXAMPLE], "give `--out DIR`"),
        *(([EXAMPLE, "--plan", "--shard", s], "--shard must") for s in ("3/2", "1", "0/0", "1/2x")),
        *(([EXAMPLE, "--plan", "--max-memory", s], "must be a size") for s in ("G", "1X", "nan")),
        ([EXAMPLE, "--plan", "--filter", "rows < 4"], "no case has a field `rows`"),
        ([EXAMPLE, "--plan", "--filter", "(m < 4"], "expected `\\)` at the end"),
        ([EXAMPLE, "--plan", "--filter", "m != 4k"], "`m` needs a number"),
        ([EXAMPLE, "--plan", "--filter", "m <= 4,096"], "`096` is compared with nothing"),
        ([EXAMPLE, "--plan", "--filter", "m > 1e9"], "none of 6 cases"),
        ([EXAMPLE, "--out", "out", "--target", "sim"], "must be `cuda` or `cpu`"),
        ([EXAMPLE, "--out", "out", "--target", "tpu"], "no target `tpu`"),
        ([EXAMPLE, "--out", EXAMPLE, "--target", "cpu"], "cannot make the folder"),
    ],
    ids=lambda _: "",
)
def test_bad_arguments(tmp_path, words, message):
    assert re.search(message, command("bench", *words, status=2, cwd=tmp_path))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("expression", "rows"),
    [
        ("m <= 8", {1, 8}),
        ("m>8,m<40", {33, 36}),
        ("dtype_a == float8_e4m3fn or a.scale.dtype = UE8M0", {8, 40}),
        ("type == gemm && !(name ~ PLAIN || m != 36 and m != 40)", {36, 40}),
        ("not bias = true and name = 'a short last group'", {8}),
        ("rms_norm or source ~ layer", {33, 40}),
    ],
)
def test_filters(tmp_path, expression, rows):
    found = planned(tmp_path, EXAMPLE.read_bytes(), "--filter", expression)
    assert {row["work"]["m"] for row in found} == rows


@pytest.mark.parametrize("first", [0, 1])
def test_shards_divide_the_plan(tmp_path, first):
    cases = [gemm(m) for m in range(1, 11)]
    parts = [planned(tmp_path, cases, "--shard", f"{first + i}/3") for i in range(3)]
    assert sorted(row["work"]["m"] for part in parts for row in part) == list(range(1, 11))
    assert sorted(map(len, parts)) == [3, 3, 4]


def test_a_plan_shows_counts_reasons_and_memory(tmp_path):
    cases = [gemm(1024, 1024, 1024), gemm(2**40, 2**40, 2**40), gemm(0), gemm(dtype_a="int4")]
    words = "--plan", "--target", "cuda", "--max-memory", "1GB", "--out", tmp_path / "out"
    lines = [line.split() for line in command("bench", save(tmp_path, cases), *words).splitlines()]
    assert " ".join(lines[0]) == "4 cases, of 4 listed: 1 runnable, 3 unsupported"
    assert " ".join(lines[1]) == "1 runnable gemm memory 6.0 MiB to 6.0 MiB"
    reasons = ["invalid_dimensions", "operand_format_not_implemented", "skipped_memory"]
    assert [line[1] for line in lines[2:]] == reasons
    assert not (tmp_path / "out").exists()


def test_long_rows_of_experts_are_planned_or_refused(tmp_path):
    sizes = {"num_tokens": 4096, "num_experts": 1024, "top_k": 1024}
    slots = {"x": "bf16[4,8]", "experts": "int32[4,1000000000] zipf 3", "count": 3}
    cases = [moe(**sizes, expert_distribution="zipf"), {"type": "permute", "args": slots}]
    reasons = {row["reason"] for row in planned(tmp_path, cases)}
    assert reasons == {"skipped_memory", "invalid_dimensions"}


def test_a_key_outside_the_arguments_gets_a_warning(tmp_path):
    with start("bench", save(tmp_path, [{**gemm(), "dtype_a": "fp8"}]), "--plan") as process:
        assert "case 1: `dtype_a` is ignored" in process.communicate()[1]


def test_words_may_be_spelled_as_dtypes(tmp_path):
    args = {"x": "torch.bfloat16[4, 128]", "format": "FP8", "scale": "float32"}
    (row,) = planned(tmp_path, [{"type": "quantize", "args": args}])
    assert row["op"]["args"] == {"x": "bf16[4,128]", "format": "e4m3", "scale": "fp32"}


def test_the_built_in_list_has_every_operator():
    _, *lines = command("bench", "builtin", "--plan").splitlines()
    assert {tuple(line.split()[1:3]) for line in lines} == {
        ("runnable", name) for name in _core.operators
    }


@pytest.mark.skipif("OPERATORX_LISTS" not in os.environ, reason="needs OPERATORX_LISTS, a folder")
def test_operatorx_s_own_lists():
    folder = Path(os.environ["OPERATORX_LISTS"])
    plan = command("bench", *folder.glob("*.json"), "--plan")
    assert "invalid_args" not in plan and "invalid_case" not in plan
    assert "194 runnable, 0 un" in command("bench", folder / "gemm_ue8m0_g128.json", "--plan")
    for name in ("gemm.json", "moe_gemm.json"):
        assert "not_implemented" not in command("bench", folder / name, "--plan")
