"""The autotuner. Without a GPU it searches on the simulator, with times that the tests make up."""

import dataclasses
import json
import os
import subprocess
import sys
import threading

import numpy
import pytest
import torch

import tilewright
import tilewright.language as T
from conftest import HAS_GPU
from harness import assert_equal, fails, small
from programs import tuning
from programs.tuning import FakeGpu, make_double
from tilewright import _core, autotune, profiler
from tilewright.autotuner import AutoTuner, devices, record, set_autotune_inputs

COSTS = [{"cost": 3}, {"cost": 1}, {"cost": 2}]


@pytest.fixture
def records(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    return tmp_path / "tuning"


@pytest.fixture
def card(sim, records, monkeypatch):
    fake = FakeGpu()
    monkeypatch.setattr(devices, "find", lambda *_: fake)
    return fake


def tune(configs=COSTS, function=make_double, **settings):
    return autotune(configs, **{"warmup": 0, **settings})(function)


@tilewright.jit
def add_to(Y, X, factor: T.float32 = 1.0, cost=0, slip=0):
    n = T.dynamic("n")
    Y: T.StridedTensor(n, (T.dynamic("step"),), T.float32)
    X: T.Tensor(n, T.float32)
    with T.Kernel(T.ceildiv(n, 32), threads=32) as block:
        for i in T.Parallel(32):
            Y[32 * block + i] += X[32 * block + i] * factor + slip


def test_dynamic_shapes_cannot_be_timed_without_inputs(sim):
    kernel = tune(function=add_to).compile(small(8), small(8))
    with fails("no search has timed this kernel"):
        print(kernel.latency)  # <-


def test_the_fastest_wins_and_the_search_is_told(card, capsys):
    tuned = tune()
    kernel = tuned(8)
    assert kernel.get_tuner_result() == {"latency": 1, "config": {"cost": 1}, "ref_latency": None}
    assert kernel(torch.ones(8)).tolist() == [2] * 8
    assert tuned(8) is tuned(n=8) is kernel and card.timed == [3, 1, 2]
    told = capsys.readouterr().err
    assert "`double`: 3 configurations on a made-up card" in told and "chose {'cost': 1}" in told


def test_a_terminal_sees_the_counts(card, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    tune()(8)
    told = capsys.readouterr().err
    assert "compiled 2 of 3\r" in told and "timed 3 of 3\r" in told


def test_configurations_compile_side_by_side(card, monkeypatch):
    together, compile = threading.Barrier(3, timeout=60), _core.compile

    def meet_the_others(*arguments):
        together.wait()
        return compile(*arguments)

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(3))
    monkeypatch.setattr(_core, "compile", meet_the_others)
    assert tune()(8).skipped == []


def test_each_kind_of_failure_is_skipped_with_its_reason(card, capsys):
    configs = [
        {"cost": 1, "factor": "two"},
        {"cost": 1, "threads": 4096},
        {"cost": 1, "factor": 3},
        {"cost": 5},
    ]
    kernel = tune(configs, ref_prog=lambda x: 2 * x)(64)
    assert (kernel.config, kernel.ref_latency) == ({"cost": 5}, 100)
    reasons = ["expected a number", "4096", "and the reference has"]
    told = capsys.readouterr().err
    for (config, reason), tried, expected in zip(kernel.skipped, configs, reasons, strict=False):
        assert config == tried and expected in reason and f"skipped {config}: " in told
    assert len(kernel.skipped) == 3


def test_a_wrong_result_is_outvoted_without_a_reference(card):
    configs = [{"cost": 1, "factor": 3}, {"cost": 3}, {"cost": 2}]
    kernel = tune(configs)(64)
    assert kernel.config == {"cost": 2} and "on which 2 others agree" in kernel.skipped[0][1]
    assert tune(configs, skip_check=True)(64).config["cost"] == 1


def test_results_that_all_differ_are_not_judged(card):
    configs = [{"cost": 9 - factor, "factor": factor} for factor in range(1, 8)]
    assert tune(configs)(64).config["factor"] == 7


def test_tolerances_and_a_check_of_ones_own(card):
    configs = [{"cost": 1, "factor": 2.1}, {"cost": 2}]
    assert tune(configs, ref_prog=lambda x: 2 * x)(64).config["cost"] == 2
    assert tune(configs, ref_prog=lambda x: 2 * x, rtol=0.1)(64).config["cost"] == 1

    def larger(outputs, expected):
        assert (outputs[0].abs() > expected[0].abs()).all(), "too small"

    configs = [{"cost": 2, "factor": 2.1}, {"cost": 1}]
    kernel = tune(configs, ref_prog=lambda x: 2 * x, manual_check_prog=larger)(64)
    assert kernel.config["cost"] == 2 and "too small" in kernel.skipped[0][1]


def test_a_failing_reference_is_not_blamed_on_the_configurations(card):
    with pytest.raises(ZeroDivisionError):
        tune(ref_prog=lambda x: 1 / 0)(8)


@pytest.mark.parametrize("reference", [None, lambda y, x, factor: y.add_(x * factor)])
def test_a_search_leaves_the_callers_tensors_and_random_numbers_alone(card, reference):
    tuned = tune([{"cost": 1, "slip": 1}, *COSTS[::2]], add_to, ref_prog=reference)
    x, y, state = small(40), torch.ones(40, 3), torch.get_rng_state()
    tuned(y[:, 1], x, 2.0)
    assert_equal(y, torch.stack([torch.ones(40), 1 + 2 * x, torch.ones(40)], 1))
    assert tuned.compile(y[:, 1], x, 2.0).config == {"cost": 2}
    tune()(8)
    assert torch.equal(torch.get_rng_state(), state)


def test_dynamic_sizes_share_a_search_up_to_a_power_of_two(card):
    tuned = tune(function=add_to)
    for n, searches in (33, 1), (64, 1), (50, 1), (65, 2), (33, 2):
        y = torch.zeros(n)
        tuned(y, torch.ones(n), factor=n / 2)
        assert y.tolist() == [n / 2] * n and len(card.timed) == 3 * searches


def test_where_the_inputs_come_from(card, capsys):
    seen = []

    def reference(x):
        seen.append(x.tolist())
        return 2 * x

    def run(n, **settings):
        tuned = tune(ref_prog=reference, **settings)
        kernel = tuned(n)
        assert tuned(n) is kernel
        return kernel.config["cost"]

    assert run(1, supply_type=tilewright.TensorSupplyType.One) == 1 and seen[-1] == [1]
    assert run(2, supply_prog=lambda params: [torch.full(params[0].shape, 7.0)]) == 1
    assert seen[-1] == [7, 7]
    with set_autotune_inputs(torch.arange(3.0)):
        assert run(T.dynamic("n")) == 1 and seen[-1] == [0, 1, 2]
    assert run(T.dynamic("n")) == 3 and "no inputs are given" in capsys.readouterr().err


def test_a_given_parameter_ends_the_search_unless_it_is_only_a_seed(card):
    assert tune()(8, cost=7).config == {} and card.timed == []
    configs = [{"cost": 2, "factor": 5}, {"cost": 1, "factor": 6}]
    kernel = tune(configs)(8, factor=4)
    assert (kernel.config, kernel(torch.ones(8))[0], card.timed) == ({"cost": 2}, 4, [])
    seeded = tune(do_not_specialize=["cost"])
    assert seeded(8, cost=7) is seeded(8, 9) and seeded(8, 9).config == {"cost": 1}


def test_configurations_may_follow_the_call_and_set_passes(card):
    def configs(n):
        yield {"cost": n}
        yield {"cost": 5, "pass_configs": {"tl.enable_fast_math": True}}

    assert "fast_math false" in tune(configs)(4).get_host_source()
    assert "fast_math true" in tune(configs)(6).get_host_source()


def test_the_object_form(card):
    tuner = AutoTuner.from_kernel(lambda cost: make_double.func(8, cost), COSTS)
    tuner = tuner.set_compile_args(out_idx=[1]).set_profile_args(ref_prog=lambda x: x + x)
    result = tuner.run(warmup=0, rep=1)
    assert (result.config, result.latency, result.ref_latency) == ({"cost": 1}, 1, 100)
    assert result.kernel(torch.ones(8)).tolist() == [2] * 8


def test_a_subclass_can_add_to_the_key(card):
    base = type(tune())

    @dataclasses.dataclass
    class Salted(base):
        salt: str = ""

        def get_tunner(self):
            tuner = super().get_tunner()
            plain = tuner.generate_cache_key
            tuner.generate_cache_key = lambda *parts: plain(*parts) + self.salt
            return tuner

    fields = {field.name: getattr(tune(), field.name) for field in dataclasses.fields(base)}
    for salt, searches in ("a", 1), ("a", 1), ("b", 2):
        assert Salted(**fields, salt=salt)(8).config == {"cost": 1}
        assert len(card.timed) == 3 * searches


def test_a_run_that_is_too_long_and_a_fault(card):
    card.hangs = True
    with fails("(?s)none of the 3 configurations works.*more than 2 s"):
        tune(timeout=2)(8)  # <-
    card.faults = True
    with fails(r"\{'cost': 3\} made the GPU fault", tilewright.Error):
        tune()(8)  # <-


@pytest.mark.parametrize("quick", [False, True])
def test_the_simulator_and_quick_take_the_first_that_works(sim, records, monkeypatch, quick):
    if quick:
        monkeypatch.setattr(devices, "find", lambda *_: FakeGpu())
        monkeypatch.setattr(profiler, "quick", True)
    configs = [{"cost": 1, "threads": 0}, {"cost": 1, "factor": 3}, *COSTS]
    kernel = tune(configs, ref_prog=lambda x: 2 * x)(8)
    assert kernel.config == {"cost": 3} and len(kernel.skipped) == 2
    assert kernel.latency > 0 and kernel.ref_latency > 0 and not records.exists()
    assert tune(configs)(8).config["factor"] == 3


def test_numpy_arrays_are_left_alone_too(sim):
    def reference(y, x, factor):
        y += x

    x, y = numpy.ones(8, "float32"), numpy.zeros(8, "float32")
    tune([{"slip": 1}, {"slip": 0}], add_to, ref_prog=reference)(y, x)
    assert y.tolist() == [1] * 8


def test_bad_input_names_its_cause(card):
    with fails("no configurations"):
        autotune([])(make_double)  # <-
    with fails("must be a dict"):
        autotune({"cost": [1, 2]})(make_double)  # <-
    with fails("sets `costs`, but `make_double` has no such parameter"):
        autotune([{"costs": 1}])(make_double)  # <-
    with fails("must stand above @jit"):
        autotune(COSTS)(make_double.func)  # <-
    with fails("`ref_prog` must be a function"):
        autotune(COSTS, ref_prog=3)  # <-
    with fails("`rep` must be a time"):
        autotune(COSTS, rep=-1)  # <-
    with pytest.warns(UserWarning, match="no setting `reference`"):
        autotune(COSTS, reference=abs)
    with fails("given 2 inputs, but the kernel has 1", tilewright.ArgumentError):
        tune(supply_prog=lambda _: [torch.ones(8)] * 2)(8)  # <-
    with fails("`X` is missing", tilewright.ArgumentError):
        autotune(COSTS)(add_to)(torch.ones(8))  # <-


# The record on disk. Each `tune` stands for a new process.


def searches(card, *args, **settings):
    before = len(card.timed)
    kernel = tune(**settings)(*args)
    assert (kernel.config["cost"], kernel.latency) == (1, 1)
    return len(card.timed) > before


def test_a_winner_is_remembered_by_device_shape_and_configurations(card, programs):
    assert searches(card, 8)
    programs.clear()
    assert not searches(card, 8) and len(programs) == 1
    assert searches(card, 9) and searches(card, 8, configs=COSTS[1:])
    assert searches(card, 8, ref_prog=lambda x: 2 * x)
    card.name = "another card"
    assert searches(card, 8) and not searches(card, 8)


def test_an_edit_to_the_winner_alone_is_noticed(card):
    def version(threads):
        return tilewright.jit(out_idx=-1)(
            lambda n, cost: make_double.func(n, cost, threads if cost == 1 else 32)
        )

    assert [searches(card, 8, function=version(t)) for t in (32, 32, 64)] == [True, False, True]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: "\udcff" + text,
        lambda text: "[]",
        lambda text: '{"winner": 3}',
        lambda text: text.replace('"position": 1', '"position": 9'),
        lambda text: text.replace('"latency": 1', '"latency": 7'),
        lambda text: text.replace('"version": 1', '"version": 2'),
    ],
)
def test_a_damaged_record_is_made_again(card, records, damage):
    searches(card, 8)
    (file,) = records.iterdir()
    file.write_text(damage(file.read_text()), errors="surrogateescape")
    assert searches(card, 8) and not searches(card, 8)


def test_the_format_of_a_record(records):
    records.mkdir()
    winner = record.Winner(1, "{'cost': 1}", "a program", 0.5, None)
    stored = {
        "version": 1,
        "winner": {
            "position": 1,
            "config": "{'cost': 1}",
            "program": "a program",
            "latency": 0.5,
            "ref_latency": None,
        },
        "checksum": "d54b26c89e1fc6e5987a64c697a3148e94347b16f4d548152452a752b1e162e2",
    }
    record.Record("a key").store(winner)
    (file,) = records.iterdir()
    assert file.name.startswith("959268d8e67022cb") and json.loads(file.read_text()) == stored
    assert record.Record("a key").load() == winner


def test_tuning_needs_no_usable_folder(card, records, monkeypatch):
    records.write_text("a file is in the way")
    assert searches(card, 8) and searches(card, 8)
    records.unlink()
    monkeypatch.setenv("TILEWRIGHT_CACHE_SIZE", "0")
    assert searches(card, 8) and searches(card, 8) and not records.exists()


def test_a_lock_that_is_never_released_is_done_without(records, monkeypatch):
    monkeypatch.setattr(record, "_PATIENCE_SECONDS", 0.1)
    with record.Record("a key").locked(), record.Record("a key").locked():
        assert [file.suffix for file in records.iterdir()] == [".lock"]
    assert not any(records.iterdir())


def test_processes_that_start_together_search_once(sim, records):
    command = [sys.executable, tuning.__file__]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert sorted(rank.communicate()[0] for rank in ranks) == ["1 0\n", "1 0\n", "1 3\n"]
    assert [file.suffix for file in records.iterdir()] == [".json"]


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_a_search_on_the_gpu(records, capsys):
    @tilewright.jit
    def accumulate(Y, X, blocks=1, slip=0):
        n = T.dynamic("n")
        Y: T.Tensor(n, T.float32)
        X: T.Tensor(n, T.float32)
        with T.Kernel(blocks, threads=128) as block:
            for step in T.serial(block, T.ceildiv(n, 1024), blocks):
                for i in T.Parallel(1024):
                    Y[1024 * step + i] += X[1024 * step + i] + slip

    def tuned():
        configs = [{"blocks": 1}, {"blocks": 512, "slip": 1}, {"blocks": 256}, {"blocks": "all"}]
        return tune(configs, accumulate, rep=5, ref_prog=lambda y, x: y.add_(x))

    x, y = small(1 << 22).cuda(), torch.zeros(1 << 22, device="cuda")
    first = tuned()
    first(y, x)
    assert_equal(y, x)
    kernel = first.compile(y, x)
    assert kernel.config == {"blocks": 256} and len(kernel.skipped) == 2
    assert "chose" in capsys.readouterr().err

    # A winner that is on disk needs no run, so even a capture can recall it.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tuned()(y, x)
        with pytest.raises(tilewright.Error, match="while a CUDA graph is captured"):
            tuned()(y[:4096], x[:4096])
    graph.replay()
    assert_equal(y, 2 * x)
    assert "chose" not in capsys.readouterr().err
