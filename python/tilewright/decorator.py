"""`@jit`, in its two styles."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from operator import itemgetter
from types import FunctionType, MethodType
from typing import Any

from tilewright import _core, torch_compile
from tilewright.capture.dtypes import dtype
from tilewright.capture.eager import EagerFunction, Signature
from tilewright.capture.errors import argument_error, error
from tilewright.capture.functions import PrimFunc, Source
from tilewright.capture.parameters import Tensor
from tilewright.capture.trace import NotTracing, recording
from tilewright.capture.values import Expr, describe
from tilewright.compiler import JITKernel

Values = tuple[Any, ...]
Sizes = tuple[int | None, ...]

_OMITTED = object()
_SIMPLE_TYPES = frozenset({bool, type(None), dtype})
_OPTIONS = frozenset(inspect.signature(JITKernel.__init__).parameters) - {"self", "func"}


def jit(func: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compiles on demand, with the options of `compile`, and keeps each kernel.

    A function that returns a `T.prim_func` is lazy: calling it gives the kernel. One whose own body
    launches is eager: calling it runs the kernel and gives its results.
    """
    options = check_options(options, "jit")
    if isinstance(func, PrimFunc):
        return JITKernel(func, **options)
    return functools.partial(jit, **options) if func is None else JITFunction(func, options)


def check_options(options: Mapping[str, Any], owner: str) -> dict[str, Any]:
    for unknown in options.keys() - _OPTIONS - {"debug_root_path"}:
        hint = f"it has {', '.join(sorted(_OPTIONS))}"
        raise error(f"`{owner}` has no option `{unknown}`", hint)
    return {name: value for name, value in options.items() if name in _OPTIONS}


def cache_key(value: Any) -> Any:
    """Equal for arguments that build the same kernel. So `1`, `1.0` and `True` all differ."""
    kind = type(value)
    if kind is int or kind is str:
        return value
    if kind in _SIMPLE_TYPES:
        return kind, value
    if isinstance(value, tuple | list):
        return kind, *map(cache_key, value)
    if isinstance(value, dict):
        return kind, *((cache_key(name), cache_key(item)) for name, item in value.items())
    if isinstance(value, set | frozenset):
        return frozenset(map(cache_key, value))
    if isinstance(value, float | Expr):
        return kind, repr(value), getattr(value, "dtype", None)
    if not isinstance(value, Hashable):
        hint = "pass a hashable value, such as a tuple; or annotate the parameter as a `T.Tensor`"
        raise error(f"a static argument selects a kernel, which {describe(value)} cannot", hint)
    return kind, value


def _call_key(args: Values, kwargs: dict[str, Any]) -> Hashable:
    return len(args), *map(cache_key, args), *kwargs, *map(cache_key, kwargs.values())


class JITFunction:
    """What `jit` makes of a function."""

    def __init__(self, func: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, func)
        self.func = func
        self.options = options
        plain = inspect.unwrap(func)
        self._source = None
        self._style: _Lazy | _Eager | None = _Lazy(func, options)
        if isinstance(plain, FunctionType) and "prim_func" not in plain.__code__.co_names:
            self._source, self._style = Source(func), None
        torch_compile.register(self)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __deepcopy__(self, memo: Any) -> JITFunction:
        """As with a function, a copy of what holds it shares it."""
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in sys.modules and torch_compile.is_near():
            return torch_compile.call_function(self, args, kwargs)
        return (self._style or self._find_style(args, kwargs)).call(args, kwargs)

    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        """The kernel for these arguments. Eagerly, `T.const` sizes can stand in for the tensors."""
        return self._find_style(args, kwargs).kernel(args, kwargs)

    def get_tir(self, *args: Any, **kwargs: Any) -> PrimFunc:
        return self._find_style(args, kwargs).trace(args, kwargs)

    def get_kernel_source(self, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    def par_compile(
        self, configs: Iterable[Any], num_workers: int | None = None
    ) -> list[JITKernel]:
        """A kernel for each dict or tuple of arguments, compiled on several threads."""
        from concurrent.futures import ThreadPoolExecutor

        def compile_one(config: Any) -> JITKernel:
            return self.compile(**config) if isinstance(config, Mapping) else self.compile(*config)

        with ThreadPoolExecutor(num_workers) as pool:
            return list(pool.map(compile_one, configs))

    @property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.func)

    @property
    def out_idx(self) -> Any:
        return self.options.get("out_idx")

    @property
    def is_eager(self) -> bool:
        """Known once the function has been called or traced."""
        return isinstance(self._style, _Eager)

    @property
    def run_time_parameters(self) -> tuple[str, ...]:
        """Those that the kernel of an eager function takes."""
        if self._style is None and self._source is not None and _looks_eager(self._source):
            self._style = _Eager(self._source, self.options)
        return self._style.run_time_parameters if isinstance(self._style, _Eager) else ()

    def _compile_ahead(self, given: inspect.BoundArguments) -> tuple[JITKernel, None]:
        """For `torch.compile`, which has only the outlines of the tensors."""
        return self.compile(*given.args, **given.kwargs), None

    def _find_style(self, args: Values, kwargs: dict[str, Any]) -> _Lazy | _Eager:
        """A function whose text does not show its style is lazy if it runs as plain Python."""
        if self._style is None:
            assert self._source is not None
            lazy = _Lazy(self.func, self.options)
            eager = _looks_eager(self._source) or not lazy.try_tracing(args, kwargs)
            self._style = _Eager(self._source, self.options) if eager else lazy
        return self._style


def _looks_eager(source: Source) -> bool:
    typed = any(isinstance(value, Tensor) for value in source.fn.__annotations__.values())
    try:
        return typed or "Kernel" in source.fn.__code__.co_names or bool(source.declared)
    except _core.CompileError:  # A factory need not have source that we can rewrite.
        return False


class _Lazy:
    def __init__(self, factory: Callable[..., Any], options: dict[str, Any]) -> None:
        self.factory = factory
        self.options = options
        self.functions: dict[Hashable, PrimFunc] = {}
        """What `try_tracing` made, so that the factory does not run twice."""
        self.kernels: dict[Hashable, JITKernel] = {}

    def try_tracing(self, args: Values, kwargs: dict[str, Any]) -> bool:
        try:
            function = self._make(args, kwargs)
        except NotTracing:
            return False
        self.functions[_call_key(args, kwargs)] = function
        return True

    def trace(self, args: Values, kwargs: dict[str, Any]) -> PrimFunc:
        return self.functions.pop(_call_key(args, kwargs), None) or self._make(args, kwargs)

    def _make(self, args: Values, kwargs: dict[str, Any]) -> PrimFunc:
        with recording(None):
            function = self.factory(*args, **kwargs)
        if not isinstance(function, PrimFunc):
            name = getattr(self.factory, "__name__", "the factory")
            raise error(f"`{name}` must return a @T.prim_func, but returned {describe(function)}")
        return function

    def kernel(self, args: Values, kwargs: dict[str, Any]) -> JITKernel:
        key = _call_key(args, kwargs)
        return self.kernels.get(key) or self.kernels.setdefault(
            key, JITKernel(self.trace(args, kwargs), **self.options)
        )

    call = kernel


class _Family:
    """The kernels of an eager function for one choice of its static arguments."""

    def __init__(self, signature: Signature) -> None:
        inputs, self.constants = signature
        # Given one position, `itemgetter` would not make a tuple.
        few = slice(inputs[0], inputs[0] + 1) if inputs else slice(0)
        self.take_inputs: Callable[[Values], Values] = (
            itemgetter(*inputs) if len(inputs) > 1 else itemgetter(few)
        )
        self.kernels: dict[Sizes, JITKernel] = {}
        # Where each constant is first a plain size, a warm call can read them all in one step.
        firsts = [places[0] for places in self.constants.values()]
        plain = not any(place.is_stride or place.packing > 1 for place in firsts)
        self.places = [(place.parameter, place.dimension) for place in firsts] if plain else []

    def find(self, values: Values) -> JITKernel | None:
        try:
            return self.kernels[tuple([values[i].shape[axis] for i, axis in self.places])]
        except (AttributeError, LookupError):
            return None


class _Eager:
    def __init__(self, source: Source, options: dict[str, Any]) -> None:
        if options.get("out_idx") is not None:
            hint = "make outputs with `T.empty`, and return them"
            raise error(f"`{source.name}` is eager, so it takes no `out_idx`", hint, source.loc)
        self.function = EagerFunction(source)
        self.options = options
        names, static = enumerate(source.parameters), self.function.static
        self.run_time_parameters = tuple(name for i, name in names if i not in static)
        self.bind = source.binder()
        self.bind_partly = source.binder(dict.fromkeys(source.parameters, _OMITTED))
        self.families: dict[Hashable, _Family] = {}

    def call(self, args: Values, kwargs: dict[str, Any]) -> Any:
        try:
            values = self.bind(*args, **kwargs)
        except TypeError as mismatch:
            raise argument_error(str(mismatch)) from None
        family = self._family(values)
        if (kernel := family.find(values)) is None:
            read = self.function.read_constant
            kernel = self._kernel(values, tuple(read(p, values) for p in family.constants.values()))
        return kernel(*family.take_inputs(values))

    def kernel(self, args: Values, kwargs: dict[str, Any]) -> JITKernel:
        return self._kernel(*self._resolve(args, kwargs))

    def trace(self, args: Values, kwargs: dict[str, Any]) -> PrimFunc:
        return self._trace(*self._resolve(args, kwargs))

    def _family(self, values: Values) -> _Family:
        key = tuple([cache_key(values[position]) for position in self.function.static])
        return self.families.get(key) or self.families.setdefault(
            key, _Family(self.function.signature(values))
        )

    def _trace(self, values: Values, sizes: Sizes) -> PrimFunc:
        names = self._family(values).constants
        return self.function.trace(values, dict(zip(names, sizes, strict=True)))

    def _kernel(self, values: Values, sizes: Sizes) -> JITKernel:
        kernels = self._family(values).kernels
        return kernels.get(sizes) or kernels.setdefault(
            sizes, JITKernel(self._trace(values, sizes), **self.options)
        )

    def _resolve(self, args: Values, kwargs: dict[str, Any]) -> tuple[Values, Sizes]:
        """The parameters' values and the sizes, when some tensors may have been left out."""
        source = self.function.source
        named = {name: kwargs[name] for name in kwargs if name not in source.parameters}
        others = {name: kwargs[name] for name in kwargs.keys() - named}
        try:
            values = self.bind_partly(*args, **others)
        except TypeError as mismatch:
            raise argument_error(str(mismatch)) from None
        for position in self.function.static:
            if values[position] is _OMITTED:
                raise error(f"`{source.name}` needs a value for `{source.parameters[position]}`")
        constants = self._family(values).constants
        for name in named.keys() - constants.keys():
            raise error(f"`{source.name}` has no parameter or `T.const` size named `{name}`")

        sizes = []
        for name, places in constants.items():
            given = [place for place in places if values[place.parameter] is not _OMITTED]
            if name not in named and not given:
                raise error(f"`{source.name}` needs the size `{name}`, or a tensor that has it")
            sizes.append(
                named[name] if name in named else self.function.read_constant(given, values)
            )
        return values, tuple(sizes)
