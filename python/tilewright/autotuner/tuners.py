"""TileLang's two faces of the autotuner: a decorator and an object."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from tilewright import torch_compile
from tilewright.autotuner.record import digest
from tilewright.autotuner.search import Config, Search, TunedKernel, describe
from tilewright.autotuner.settings import Settings
from tilewright.capture.errors import argument_error, error
from tilewright.decorator import JITFunction, cache_key, check_options
from tilewright.torch_operators import Selection

_inputs: ContextVar[Sequence[Any] | None] = ContextVar("autotune_inputs", default=None)


@contextlib.contextmanager
def set_autotune_inputs(*tensors: Any) -> Iterator[None]:
    """The arguments on copies of which the searches inside this block check and time."""
    several = len(tensors) == 1 and isinstance(tensors[0], tuple | list)
    token = _inputs.set(tensors[0] if several else tensors)
    try:
        yield
    finally:
        _inputs.reset(token)


def _listed(configs: Any, factory: Callable[..., Any]) -> list[Config]:
    hint = 'give a list of dicts, such as [{"block": 64}, {"block": 128}]'
    listed = list(configs) if isinstance(configs, Iterable) else [configs]
    if isinstance(configs, Mapping) or not all(isinstance(each, Mapping) for each in listed):
        raise error("each configuration must be a dict of arguments", hint)
    if not listed:
        raise error("there are no configurations to choose from", hint)
    parameters = inspect.signature(factory).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        for name in sorted({*(n for each in listed for n in each)} - {*parameters, "pass_configs"}):
            function = getattr(factory, "__name__", "the factory")
            raise error(f"a configuration sets `{name}`, but `{function}` has no such parameter")
    return listed


class AutoTuner:
    """The autotuner as an object, over a factory of `T.prim_func`s."""

    def __init__(self, fn: Callable[..., Any], configs: Any) -> None:
        self._factory = fn
        self._configs = configs
        self._options: dict[str, Any] = {}
        self._settings = Settings()
        self._known: dict[str, TunedKernel] = {}

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Any) -> AutoTuner:
        return cls(kernel, configs)

    def set_compile_args(self, **options: Any) -> AutoTuner:
        self._options = check_options(options, "set_compile_args")
        return self

    def set_profile_args(self, **settings: Any) -> AutoTuner:
        self._settings = self._settings.updated(settings)
        return self

    def generate_cache_key(self, parameters: Any, extra_parameters: Any) -> str:
        """The name under which a winner is remembered. A program may replace this to add to it."""
        return digest([parameters, extra_parameters])

    def run(
        self,
        warmup: float | None = None,
        rep: float | None = None,
        timeout: float | None = None,
        **settings: Any,
    ) -> TunedKernel:
        self.set_profile_args(warmup=warmup, rep=rep, timeout=timeout, **settings)
        configs = self._configs() if callable(self._configs) else self._configs
        return self._choose(self._factory, _listed(configs, self._factory), {})

    def _choose(
        self, trace: Callable[..., Any], configs: list[Config], arguments: Mapping[str, Any]
    ) -> TunedKernel:
        search = Search(trace, configs, self._options, self._settings, _inputs.get(), arguments)
        return search.choose(lambda facts: self.generate_cache_key(facts, {}), self._known)


@dataclasses.dataclass(eq=False)
class Autotuned:
    """What `autotune` makes of a `jit` function. Programs derive from it, as from TileLang's."""

    jit_impl: JITFunction
    configs: Any
    settings: Settings

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.jit_impl.func)
        self._signature = self.jit_impl.signature
        self._chosen: dict[Hashable, TunedKernel] = {}
        self._known: dict[str, TunedKernel] = {}
        torch_compile.register(self)

    def __getattr__(self, name: str) -> Any:
        if name == "jit_impl":
            raise AttributeError(name)
        return getattr(self.jit_impl, name)

    def __deepcopy__(self, memo: Any) -> Autotuned:
        """As with a function, a copy of what holds it shares it."""
        return self

    def get_tunner(self) -> AutoTuner:
        tuner = AutoTuner(self.jit_impl.func, self.configs)
        tuner._options, tuner._settings = self.jit_impl.options, self.settings
        tuner._known = self._known
        return tuner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in sys.modules and torch_compile.is_near():
            return torch_compile.call_function(self, args, kwargs)
        given = self._bind(args, kwargs)
        kernel = self._kernel(given, args, kwargs)
        if not self.jit_impl.is_eager:
            return kernel
        names = self.jit_impl.run_time_parameters
        given.apply_defaults()
        for name in (name for name in names if name not in given.arguments):
            raise argument_error(f"the argument `{name}` is missing")
        return kernel(*[given.arguments[name] for name in names])

    def compile(self, *args: Any, **kwargs: Any) -> TunedKernel:
        return self._kernel(self._bind(args, kwargs, with_sizes=True), args, kwargs)

    def get_tir(self, *args: Any, **kwargs: Any) -> Any:
        return self.compile(*args, **kwargs).prim_func

    def get_kernel_source(self, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    def _bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], with_sizes: bool = False
    ) -> inspect.BoundArguments:
        known = self._signature.parameters
        named = {name: x for name, x in kwargs.items() if name in known} if with_sizes else kwargs
        try:
            return self._signature.bind_partial(*args, **named)
        except TypeError as mismatch:
            raise argument_error(str(mismatch)) from None

    def _key(self, arguments: Mapping[str, Any]) -> Hashable:
        """Tensors count by their outlines, and run-time scalars not at all."""
        ignored, run_time = self.settings.do_not_specialize, self.jit_impl.run_time_parameters
        return tuple(
            (name, _outline(x) if name in run_time else cache_key(x))
            for name, x in arguments.items()
            if name not in ignored
        )

    def _kernel(
        self, given: inspect.BoundArguments, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> TunedKernel:
        arguments = {**kwargs, **given.arguments}
        supplied = tuple(map(_outline, _inputs.get() or ()))
        if self._chosen and (kernel := self._chosen.get((self._key(arguments), supplied))):
            return kernel
        kernel = self._choose(arguments, args, kwargs)
        # A later call that supplies no inputs gets the latest choice.
        key = self._key(arguments)
        self._chosen[key, supplied] = self._chosen[key, ()] = kernel
        return kernel

    def _choose(
        self, arguments: Mapping[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> TunedKernel:
        parameters = self._signature.parameters.items()
        defaults = {name: p.default for name, p in parameters if p.default is not p.empty}
        eager = any(hasattr(x, "__dlpack__") for x in arguments.values())
        space = self._space(arguments, args, kwargs)
        return self.get_tunner()._choose(*space, {**defaults, **arguments} if eager else {})

    def _space(
        self, arguments: Mapping[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Callable[..., Any], list[Config]]:
        """How to trace a configuration for this call, and the configurations."""
        configs = self.configs
        if callable(configs):
            configs = _listed(configs(*args, **kwargs), self.jit_impl.func)
        fixed = arguments.keys() - set(self.settings.do_not_specialize)
        parameters = self._signature.parameters
        if any(name in fixed for config in configs for name in config):
            # What the caller leaves out keeps its default, or failing that is the first choice.
            needed = [name for name, each in parameters.items() if each.default is each.empty]
            configs = [{n: configs[0][n] for n in needed if n not in arguments and n in configs[0]}]

        def trace(**config: Any) -> Any:
            positional = [config.pop(name, x) for name, x in zip(parameters, args, strict=False)]
            return self.jit_impl.get_tir(*positional, *args[len(positional) :], **kwargs | config)

        return trace, configs

    def _compile_ahead(self, given: inspect.BoundArguments) -> tuple[TunedKernel, Selection | None]:
        """For `torch.compile`. An eager function is searched when the graph first runs."""
        if not (names := self.jit_impl.run_time_parameters):
            return self.compile(*given.args, **given.kwargs), None
        trace, configs = self._space(given.arguments, given.args, given.kwargs)
        unchecked = dataclasses.replace(self.settings, skip_check=True)
        any_kernel = Search(trace, configs, self.jit_impl.options, unchecked).first_that_works()
        static = {name: x for name, x in given.arguments.items() if name not in names}

        def choose(inputs: Sequence[Any]) -> TunedKernel:
            call = self._signature.bind_partial(**static, **dict(zip(names, inputs, strict=True)))
            return self._kernel(call, call.args, call.kwargs)

        return any_kernel, Selection(describe([self.__qualname__, static, configs]), choose)


def _outline(argument: Any) -> Hashable:
    if not hasattr(argument, "__dlpack__"):
        return argument is None
    strides = argument.stride() if hasattr(argument, "stride") else argument.strides
    return tuple(argument.shape), strides, argument.dtype, str(getattr(argument, "device", ""))


def autotune(configs: Any, **settings: Any) -> Callable[[JITFunction], Any]:
    """Fills in the tuned parameters of a `jit` function, unless the caller gives any of them.

    `configs` is a list of keyword dicts, or a function of the call's arguments that returns one.
    """
    chosen = Settings().updated(settings)

    def decorate(function: JITFunction) -> Autotuned:
        if not isinstance(function, JITFunction):
            raise error("@autotune must stand above @jit")
        listed = configs if callable(configs) else _listed(configs, function.func)
        return Autotuned(function, listed, chosen)

    return decorate
