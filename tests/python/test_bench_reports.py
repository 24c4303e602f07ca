"""`tilewright report`: merging, comparing, and labels that stay text."""

import contextlib
import csv
import io
import json
import sqlite3

import pytest

from pages import Page
from runner import QUICK, ROOT, command, events, gemm, results, save

STORED = ROOT / "tests/data/bench"
LABELS = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "</title></svg>&amp;",
    "=cmd|' /C calc'!A0",
    "\t@SUM(A1)",
    'a,"b"\r\nc',
    "'); DROP TABLE events; --",
    "\x1b[2J\x9b{0} \u4e2d",
]


def lines_of(*words):
    text = command("report", *words, "--format", "csv")
    return list(csv.DictReader(io.StringIO(text)))


def result_file(folder, name, latencies, protocol="october", day=1, peer=None):
    """The least that a report needs of one."""
    rows = [
        {
            "op": {**gemm(m, 1000, 1000), "backend": "torch"},
            "status": "ok",
            "metrics": {"latency_us": us, "peer": {"latency_us": peer}},
        }
        for m, us in latencies.items()
    ]
    run = {"protocol": protocol, "finished_at": f"2026-01-0{day}T00:00:00Z"}
    return save(folder, {"schema_version": "1", "run": run, "rows": rows}, name)


def test_shards_merge_and_a_missing_one_is_noticed(tmp_path):
    cases = save(tmp_path, [gemm(m) for m in range(1, 7)])
    shards = [tmp_path / str(i) for i in range(3)]
    for i, out in enumerate(shards):
        command("bench", cases, "--out", out, "--shard", f"{i}/3", *QUICK)
    assert [(line["run"], line["m"]) for line in lines_of(*shards)] == [("A", m) for m in "123456"]
    assert command("report", tmp_path).endswith("6 cases: 6 ok\n")
    assert "only 2 of 3 shards" in command("report", *shards[:2])
    command("bench", cases, "--out", tmp_path / "lax", "--shard", "2/3", "--samples", "1", *QUICK)
    assert {line["run"] for line in lines_of(*shards[:2], tmp_path / "lax")} == {"A", "B"}


def test_operatorx_s_files_show_their_protocol_and_machine(tmp_path):
    def theirs(name, m=1, host="a", **metrics):
        op = {**gemm(m, 1000, 1000, dtype_a="fp8", dtype_b="fp8"), "backend": "torch"}
        rows = [{"op": op, "status": "ok", "metrics": {"latency_us": 1, **metrics}}]
        return save(
            tmp_path, {"schema_version": "1", "run": {"hostname": host}, "rows": rows}, name
        )

    files = (
        theirs("0"),
        theirs("1", cuda_graph=True),
        theirs("2", 1000, "b"),
        theirs("3", cuda_graph=False),
    )
    lines = lines_of(*files)
    assert [line["protocol"] for line in lines] == ["august", "october"] * 2
    assert [line["ratio_to_first_run"] for line in lines] == ["", "", "", "1"]
    assert float(lines[2]["gbps"]) == pytest.approx(4000, abs=1)
    assert len({line["run"] for line in lines_of(*files, "--merge")}) == 3


def test_runs_are_compared_only_within_a_protocol(tmp_path):
    old = result_file(tmp_path, "old.json", {1: 10, 500: 40}, peer=20)
    new = result_file(tmp_path, "new.json", {1: 5, 500: 5, 7: 1}, day=2)
    other = result_file(tmp_path, "other.json", {1: 1}, protocol="graph")
    table = command("report", old, new, other)
    assert "4.000 of A's speed: the geometric mean of 2, from 2.00 to 8.00" in table
    assert "1.000 of cuBLASLt's speed" in table and "not compared with" in table
    lines = {(line["run"], line["m"]): line for line in lines_of(old, new, other)}
    assert float(lines["A", "500"]["tflops"]) == pytest.approx(25)
    assert [lines[key]["ratio_to_first_run"] for key in [("B", "1"), ("B", "7"), ("C", "1")]] == [
        "2",
        "",
        "",
    ]
    merged = lines_of(new, old, other, "--merge")
    assert [(line["run"], line["latency_us"]) for line in merged] == [
        *zip("AAAB", "5151", strict=True)
    ]

    command("report", old, new, other, "--out", tmp_path / "page.html")
    texts = Page((tmp_path / "page.html").read_text()).texts
    for title in (
        "Protocol graph",
        "Roofline of the products",
        "Speed beside cuBLASLt",
        "Speed beside run A",
    ):
        assert title in texts
    assert texts.count("gemm n=1000 k=1000") == 2


def test_labels_stay_text(tmp_path):
    cases = [{**gemm(1 + i, name=label), "sources": [label]} for i, label in enumerate(LABELS)]
    cases += [{"type": label, "args": {label: label}} for label in LABELS]
    out = tmp_path / "file:<b>?mode=ro"
    said = command(
        "bench", save(tmp_path, cases, "=<i>.json"), "--out", out.name, *QUICK, cwd=tmp_path
    )
    recorded = {json.loads(record)["op"].get("name") for _, _, record in events(out)}
    assert recorded == {row["op"].get("name") for row in results(out)["rows"]} == {None, *LABELS}
    assert not {"\x1b", "\x9b", "\r"} & set(said + command("report", out))

    lines = lines_of(out)
    assert {line["name"].removeprefix("'") for line in lines} >= set(LABELS[:5])
    assert not [cell for line in lines for cell in line.values() if cell[:1] in set("=+-@\t\r")]
    page = Page(command("report", out, "--format", "html"))
    assert not page.tags & {"script", "img", "b", "i", "link"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert set(page.texts) >= set(LABELS[:4])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([gemm()], "is no result file"),
        ({"schema_version": "2", "run": {}, "rows": []}, "upgrade it"),
        ({"schema_version": "1", "run": {"format": 2}, "rows": []}, "upgrade it"),
        ({"schema_version": "1", "run": {}, "rows": [3]}, "row 1 has no `op.type`"),
    ],
)
def test_what_is_no_result_file_is_refused(tmp_path, content, message):
    assert message in command("report", save(tmp_path, content), status=2)


@pytest.mark.parametrize("odd", [None, "x", [], {}, -1, 0, 1e300, 1e-300])
def test_odd_values_in_a_result_file_break_nothing(tmp_path, odd):
    path = result_file(tmp_path, "odd.json", {1: odd, 2: 3}, protocol=odd, peer=odd)
    content = json.loads(path.read_text())
    content["run"] |= {"limits": {"gbps": odd, "tflops": odd}, "fingerprint": odd}
    content["rows"].append({"op": {"type": "gemm", "args": odd}, "sources": odd, "work": odd})
    html = command("report", save(tmp_path, content), "--format", "html")
    assert html.count("<tr>") == 4 and "nan" not in html and "inf" not in html


def test_the_first_formats_still_open(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "journal.sqlite")) as journal:
        journal.executescript((STORED / "journal_1.sql").read_text())
    lines = lines_of(STORED / "results_1.json")
    assert lines == lines_of(tmp_path)
    assert [line["status"] for line in lines] == ["ok", "unsupported"]
    assert float(lines[0]["latency_us"]) > 0

    with contextlib.closing(sqlite3.connect(tmp_path / "journal.sqlite")) as journal:
        journal.execute("PRAGMA user_version = 2")
    assert "has format 2" in command("report", tmp_path, status=2)
