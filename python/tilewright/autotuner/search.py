"""From a list of configurations to one kernel."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tilewright import _core, profiler
from tilewright.autotuner import devices
from tilewright.autotuner.progress import Progress
from tilewright.autotuner.record import Record, Winner, digest
from tilewright.autotuner.settings import Settings
from tilewright.autotuner.trial import Params, Sample, Trials, copies, has_dynamic_shape
from tilewright.capture.buffers import Buffer
from tilewright.capture.errors import argument_error, error, here
from tilewright.capture.functions import PrimFunc
from tilewright.capture.values import is_dynamic
from tilewright.compiler import JITKernel, input_params
from tilewright.math import next_power_of_2

Config = Mapping[str, Any]

_REASONS_IN_AN_ERROR = 3


class TunedKernel(JITKernel):
    """A kernel, and how it was chosen. If no search timed it, it is timed when that is asked."""

    config: dict[str, Any]
    skipped: list[tuple[dict[str, Any], str]]
    """The configurations that this process tried and rejected, each with the reason."""
    _settings: Settings
    _supply: Callable[[Params], Sequence[Any] | None]

    @property
    def kernel(self) -> TunedKernel:
        return self

    @functools.cached_property
    def latency(self) -> float:
        return self._time(self)

    @functools.cached_property
    def ref_latency(self) -> float | None:
        return self._settings.ref_prog and self._time(self._settings.ref_prog)

    def get_tuner_result(self) -> dict[str, Any]:
        return {"latency": self.latency, "config": self.config, "ref_latency": self.ref_latency}

    def _time(self, function: Callable[..., Any]) -> float:
        params = input_params(self.prim_func, self.out_idx)
        if (given := self._supply(params)) is None and has_dynamic_shape(params):
            raise error(
                "no search has timed this kernel, and its shapes are dynamic",
                "give it inputs, by `set_autotune_inputs` or `supply_prog`",
            )
        timer = self.get_profiler(self._settings.supply_type)
        budgets = self._settings.warmup, self._settings.rep
        return float(timer.do_bench(function, *budgets, input_tensors=given and copies(given)))


@dataclasses.dataclass
class _Candidate:
    position: int
    config: Config
    function: PrimFunc | None = None
    kernel: TunedKernel | None = None
    failure: Exception | None = None
    sample: Sample | None = None
    latency: float = float("inf")

    @property
    def reason(self) -> str:
        plain = isinstance(self.failure, _core.Error)
        return str(self.failure) if plain else f"{type(self.failure).__name__}: {self.failure}"


@dataclasses.dataclass
class Search:
    trace: Callable[..., PrimFunc]
    configs: Sequence[Config]
    options: Mapping[str, Any]
    """Those of `compile`."""
    settings: Settings
    supplied: Sequence[Any] | None = None
    """The inputs that `set_autotune_inputs` has given."""
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Those of the call of an eager function, by name."""

    def __post_init__(self) -> None:
        self._candidates = [_Candidate(*entry) for entry in enumerate(self.configs)]
        self._trials = Trials(self.settings, self._inputs)
        self._name = ""

    def choose(self, make_key: Callable[[Any], str], known: dict[str, TunedKernel]) -> TunedKernel:
        """`known` holds this process's earlier choices, by key."""
        if (first := next(self._traced(), None)) is None:
            raise self._nothing_works()
        assert first.function is not None
        params = input_params(first.function, self.options.get("out_idx"))
        given = self.supplied or list(self.arguments.values())
        device = devices.find(self.options.get("target"), given)
        sizes = self._dynamic_sizes(params)
        facts = {
            "device": device and device.name,
            "program": digest(str(first.function)),
            "sizes": sizes,
            "configs": [describe(config) for config in self.configs],
            "options": describe(self.options),
            "check": self.settings.describe_check(),
        }
        if (key := make_key(facts)) in known:
            return known[key]

        if device is None or profiler.quick or len(self.configs) == 1:
            kernel = self.first_that_works()
        elif sizes is None:
            Progress(self._name).say(
                "its shapes are dynamic and no inputs are given, so the first configuration that "
                "works is taken; to search, use `set_autotune_inputs` or `supply_prog`"
            )
            kernel = self.first_that_works()
        else:
            kernel = self._recall_or_search(Record(key), device)
        kernel.skipped = [(dict(c.config), c.reason) for c in self._candidates if c.failure]
        return known.setdefault(key, kernel)

    def _inputs(self, params: Params) -> Sequence[Any] | None:
        if (supplied := _supply(self.supplied, self.settings, params)) is not None:
            return supplied
        names = [p.name if isinstance(p, Buffer) else str(p) for p in params]
        if self.arguments and all(name in self.arguments for name in names):
            return [self.arguments[name] for name in names]
        return None

    def _dynamic_sizes(self, params: Params) -> list[int] | None:
        """Rounded up to powers of two, so that few searches serve all token counts."""
        if not has_dynamic_shape(params):
            return []
        if (sample := self._trials.sample(params)) is None:
            return None
        return [
            next_power_of_2(size)
            for param, tensor in zip(params, sample.inputs, strict=False)
            if isinstance(param, Buffer)
            for declared, size in zip(param.shape, getattr(tensor, "shape", ()), strict=False)
            if is_dynamic(declared)
        ]

    # Each step leaves in the candidate either its product or the failure.

    def _trace(self, candidate: _Candidate) -> bool:
        if candidate.function is None and candidate.failure is None:
            parameters = {n: x for n, x in candidate.config.items() if n != "pass_configs"}
            try:
                function = self.trace(**parameters)
                if not isinstance(function, PrimFunc):
                    raise error(f"the factory must return a @T.prim_func, but gave {function!r}")
                candidate.function, self._name = function, function.program.name
            except Exception as failure:
                candidate.failure = failure
        return candidate.failure is None

    def _traced(self) -> Iterator[_Candidate]:
        return filter(self._trace, self._candidates)

    def _compile(self, candidate: _Candidate) -> bool:
        assert candidate.function is not None
        passes = self.options.get("pass_configs"), candidate.config.get("pass_configs")
        options = {**self.options, "pass_configs": {**(passes[0] or {}), **(passes[1] or {})}}
        try:
            kernel = candidate.kernel = TunedKernel(candidate.function, **options)
        except Exception as failure:
            candidate.failure = failure
            return False
        kernel.config, kernel._settings = dict(candidate.config), self.settings
        kernel._supply = functools.partial(_supply, self.supplied, self.settings)
        return True

    def _run(self, candidate: _Candidate, device: devices.Device | None) -> bool:
        """Checks it, and on a device times it too."""
        kernel = candidate.kernel
        assert kernel is not None
        params = input_params(kernel.prim_func, kernel.out_idx)
        if (sample := self._trials.sample(params, kernel.target)) is None:
            return True
        candidate.sample = sample
        self._trials.expect(sample)
        inputs = copies(sample.inputs, kernel.written_inputs)
        try:
            returned = kernel(*inputs)
            if device and not device.wait(self.settings.timeout):
                Progress(self._name).say(f"{candidate.config} is still running, past the timeout")
                raise TimeoutError(f"one run took more than {self.settings.timeout} s")
            self._trials.check(kernel, sample, inputs, returned)
            if device:
                candidate.latency = device.time(functools.partial(kernel, *inputs), self.settings)
        except Exception as failure:
            candidate.failure = failure.with_traceback(None)
            if device:
                _require_alive(device, candidate)
        return candidate.failure is None

    def first_that_works(self) -> TunedKernel:
        checked = self.settings.checks_against_reference
        for candidate in filter(self._compile, self._traced()):
            if not checked or self._run(candidate, None):
                assert candidate.kernel is not None
                self._tell_skipped(Progress(self._name))
                return candidate.kernel
        raise self._nothing_works()

    def _recall_or_search(self, record: Record, device: devices.Device) -> TunedKernel:
        if kernel := self._recall(record):
            return kernel
        with device.entered(), record.locked():
            return self._recall(record) or self._search(record, device)

    def _recall(self, record: Record) -> TunedKernel | None:
        if (winner := record.load()) is None:
            return None
        candidate = self._candidates[winner.position]
        if not self._trace(candidate) or digest(str(candidate.function)) != winner.program:
            return None
        if not self._compile(candidate):
            return None
        assert candidate.kernel is not None
        candidate.kernel.latency = winner.latency
        candidate.kernel.ref_latency = winner.ref_latency
        return candidate.kernel

    def _search(self, record: Record, device: devices.Device) -> TunedKernel:
        from concurrent.futures import ThreadPoolExecutor

        progress = Progress(self._name)
        progress.say(f"{len(self.configs)} configurations on {device.name}")
        # Tracing is Python, so it stays on this thread. Timing waits until the host is idle again.
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        try:
            compiles = [(each, pool.submit(self._compile, each)) for each in self._traced()]
            for count, (_, future) in enumerate(compiles, 1):
                future.result()
                progress.count("compiled", count, len(compiles))
        finally:
            pool.shutdown(cancel_futures=True)
        compiled = [candidate for candidate, future in compiles if future.result()]
        for count, candidate in enumerate(compiled, 1):
            self._run(candidate, device)
            progress.count("timed", count, len(compiled))

        for candidate in compiled:
            kernel, sample = candidate.kernel, candidate.sample
            others = self._trials.outvoted(kernel, sample) if kernel and sample else 0
            if others and not candidate.failure:
                message = f"its results differ from those on which {others} others agree"
                candidate.failure = AssertionError(message)
        if not (timed := [c for c in compiled if c.sample and not c.failure]):
            raise self._nothing_works()
        self._tell_skipped(progress)
        best = min(timed, key=lambda candidate: candidate.latency)
        assert best.kernel is not None and best.sample is not None
        best.kernel.latency, best.kernel.ref_latency = best.latency, None
        if reference := self.settings.ref_prog:
            run = functools.partial(reference, *copies(best.sample.inputs))
            best.kernel.ref_latency = device.time(run, self.settings)
        facts = describe(best.config), digest(str(best.function))
        record.store(Winner(best.position, *facts, best.latency, best.kernel.ref_latency))
        progress.say(f"chose {best.config}: {best.latency:.4g} ms")
        return best.kernel

    def _tell_skipped(self, progress: Progress) -> None:
        for candidate in self._candidates:
            if candidate.failure:
                progress.say(f"skipped {candidate.config}: {candidate.reason.splitlines()[0]}")

    def _nothing_works(self) -> Exception:
        failed = [candidate for candidate in self._candidates if candidate.failure]
        if len(self.configs) == 1 and failed[0].failure:
            return failed[0].failure
        reasons = "".join(f"\n{c.config}: {c.reason}" for c in failed[:_REASONS_IN_AN_ERROR])
        problem = error(f"none of the {len(self.configs)} configurations works{reasons}")
        problem.__cause__ = failed[0].failure if failed else None
        return problem


def _supply(
    supplied: Sequence[Any] | None, settings: Settings, params: Params
) -> Sequence[Any] | None:
    if supplied is None and settings.supply_prog:
        supplied = profiler.as_list(settings.supply_prog(list(params)))
    if supplied is not None and len(supplied) != len(params):
        message = f"the autotuner is given {len(supplied)} inputs, but the kernel has {len(params)}"
        raise argument_error(message)
    return supplied


def _require_alive(device: devices.Device, candidate: _Candidate) -> None:
    try:
        device.wait()
    except RuntimeError as fault:
        message = f"{candidate.config} made the GPU fault, and this process can use it no more"
        hint = "\nhint: run that configuration on the simulator to find the line"
        raise _core.Error(here().describe(message) + hint) from fault


def describe(value: Any) -> str:
    """The same in every process."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
