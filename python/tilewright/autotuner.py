"""TileLang's autotuner, without the search: it takes the first configuration that compiles."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from tilewright import _core
from tilewright.capture.buffers import Buffer
from tilewright.capture.errors import error
from tilewright.compiler import JITKernel
from tilewright.decorator import JITFunction, cache_key
from tilewright.profiler import TensorSupplyType

__all__ = ["AutoTuner", "autotune", "set_autotune_inputs"]

Config = Mapping[str, Any]

_inputs: ContextVar[Sequence[Any] | None] = ContextVar("autotune_inputs", default=None)


@contextlib.contextmanager
def set_autotune_inputs(*tensors: Any) -> Iterator[None]:
    """The arguments on which kernels chosen inside this block measure their latency."""
    several = len(tensors) == 1 and isinstance(tensors[0], tuple | list)
    token = _inputs.set(tensors[0] if several else tensors)
    try:
        yield
    finally:
        _inputs.reset(token)


class TunedKernel(JITKernel):
    """A kernel and the configuration that made it. It is timed only if its latency is asked for."""

    config: dict[str, Any]
    settings: Mapping[str, Any]

    @property
    def kernel(self) -> TunedKernel:
        return self

    @functools.cached_property
    def latency(self) -> float:
        return self._time(self)

    @functools.cached_property
    def ref_latency(self) -> float | None:
        reference = self.settings.get("ref_prog")
        return self._time(reference) if reference else None

    def get_tuner_result(self) -> dict[str, Any]:
        return {"latency": self.latency, "config": self.config, "ref_latency": self.ref_latency}

    def _time(self, function: Callable[..., Any]) -> float:
        inputs = self.settings["inputs"]
        if inputs is not None:  # The kernel may update them.
            inputs = [x.clone() if hasattr(x, "clone") else x for x in inputs]
        elif supply := self.settings.get("supply_prog"):
            inputs = supply([p for i, p in enumerate(self.params) if i not in self.out_idx])
        profiler = self.get_profiler(self.settings.get("supply_type") or TensorSupplyType.Auto)
        return float(profiler.do_bench(function, input_tensors=inputs))


def _first_that_compiles(
    configs: Iterable[Config],
    trace: Callable[..., Any],
    options: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> TunedKernel:
    failures = []
    for config in configs:
        parameters = dict(config)
        passes = {**(options.get("pass_configs") or {}), **parameters.pop("pass_configs", {})}
        try:
            kernel = TunedKernel(trace(**parameters), **{**options, "pass_configs": passes})
        except (_core.CompileError, AssertionError, ValueError) as failure:
            if not config:
                raise
            failures.append(f"\n{config}: {failure}")
            continue
        kernel.config, kernel.settings = dict(config), {**settings, "inputs": _inputs.get()}
        return kernel
    raise error(f"none of the {len(failures)} configurations compiles{''.join(failures[:3])}")


class _Autotuned:
    def __init__(self, function: JITFunction, configs: Any, settings: Mapping[str, Any]) -> None:
        if not isinstance(function, JITFunction):
            raise error("@autotune must stand above @jit")
        functools.update_wrapper(self, function.func)
        self._function = function
        self._signature = inspect.signature(function.func)
        self._configs = configs
        self._settings = settings
        self._chosen: dict[Hashable, JITKernel] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kernel = self.compile(*args, **kwargs)
        if not self._function.is_eager:
            return kernel
        given = self._signature.bind_partial(*args, **kwargs)
        given.apply_defaults()
        inputs = [p for i, p in enumerate(kernel.params) if i not in kernel.out_idx]
        return kernel(
            *(given.arguments[p.name if isinstance(p, Buffer) else str(p)] for p in inputs)
        )

    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        key = cache_key([[*map(_outline, args)], {n: _outline(x) for n, x in kwargs.items()}])
        if key not in self._chosen:
            self._chosen[key] = self._choose(args, kwargs)
        return self._chosen[key]

    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> JITKernel:
        configs = list(self._configs(*args, **kwargs) if callable(self._configs) else self._configs)
        given = {*list(self._signature.parameters)[: len(args)], *kwargs}
        if any(name in given for config in configs for name in config):
            # What the caller leaves out keeps its default, or failing that is the first choice.
            known = self._signature.parameters
            needed = {name for name in known if known[name].default is inspect.Parameter.empty}
            configs = [{name: configs[0][name] for name in (needed - given) & configs[0].keys()}]
        trace = functools.partial(self._function.get_tir, *args, **kwargs)
        return _first_that_compiles(configs, trace, self._function.options, self._settings)


def _outline(argument: Any) -> Any:
    """A tensor's sizes and type stand for it when a choice is looked up."""
    if hasattr(argument, "__dlpack__"):
        strides = argument.stride() if hasattr(argument, "stride") else argument.strides
        return tuple(argument.shape), strides, str(argument.dtype)
    return argument


def autotune(configs: Any, **settings: Any) -> Callable[[JITFunction], Any]:
    """Fills in the tuned parameters of a `jit` function, unless the caller gives any of them.

    `configs` is a list of keyword dicts, or a function of the call's arguments that returns one.
    """
    return lambda function: _Autotuned(function, configs, settings)


class AutoTuner:
    """The autotuner as an object, over a factory of `T.prim_func`s."""

    def __init__(self, fn: Callable[..., Any], configs: Any) -> None:
        self._factory = fn
        self._configs = configs
        self._options: dict[str, Any] = {}
        self._settings: dict[str, Any] = {}

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Any) -> AutoTuner:
        return cls(kernel, configs)

    def set_compile_args(self, **options: Any) -> AutoTuner:
        self._options = options
        return self

    def set_profile_args(self, **settings: Any) -> AutoTuner:
        self._settings = settings
        return self

    def run(self, warmup: int = 25, rep: int = 100, timeout: int = 30) -> TunedKernel:
        configs = self._configs() if callable(self._configs) else self._configs
        return _first_that_compiles(configs, self._factory, self._options, self._settings)
