"""Kernel functions and macros: the functions whose statements are recorded."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any

from tilewright import _core
from tilewright.capture import dtypes, parameters
from tilewright.capture.buffers import Buffer, Variable
from tilewright.capture.errors import error, here, located, macro_call, origin, relocated
from tilewright.capture.frame import Frame
from tilewright.capture.parameters import Ref, Tensor, ptr
from tilewright.capture.rewrite import only_child, parameter_names, rewrite
from tilewright.capture.trace import Trace, current, recording
from tilewright.capture.values import Expr, describe


@functools.cache
def _binder_code(code: CodeType) -> CodeType:
    """A function with the same parameters that returns them as a tuple."""
    names = parameter_names(code)
    positional, named = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
    starred = list(names[named:])
    spelled = list(names[:positional])
    if code.co_flags & inspect.CO_VARARGS:
        spelled.append("*" + starred.pop(0))
    elif code.co_kwonlyargcount:
        spelled.append("*")
    spelled += [*names[positional:named], *("**" + name for name in starred)]
    text = f"def {code.co_name}({', '.join(spelled)}): return ({''.join(n + ',' for n in names)})"
    return only_child(compile(text, code.co_filename, "exec"))


class Source:
    """A decorated function. It must be made while the function is being defined."""

    def __init__(self, fn: Any) -> None:
        self.fn: FunctionType = inspect.unwrap(fn)
        if not isinstance(self.fn, FunctionType):
            raise error(f"expected a function, but got {describe(fn)}")
        code = self.fn.__code__
        self.name = self.fn.__name__
        self.loc = _core.Loc(code.co_filename, code.co_firstlineno)
        self.parameters = parameter_names(code)
        strings = any(type(value) is str for value in self.fn.__annotations__.values())
        hidden = strings or parameters.is_postponed(code)
        self._variables = parameters.enclosing_variables(self.fn) if hidden else {}

    def annotation(self, name: str, earlier: Mapping[str, Any] | None = None) -> Any:
        variables = {**self._variables, **(earlier or {})}
        return parameters.evaluate(self.fn.__annotations__.get(name), self.fn, variables)

    def binder(self, defaults: Mapping[str, Any] | None = None) -> Callable[..., tuple[Any, ...]]:
        """Takes the function's arguments, and gives a value for each of its parameters."""
        code = self.fn.__code__
        positional = self.parameters[: code.co_argcount]
        known = {**(defaults or {}), **(self.fn.__kwdefaults__ or {})}
        known |= zip(reversed(positional), reversed(self.fn.__defaults__ or ()), strict=False)
        required = [i for i, name in enumerate(positional) if name not in known]
        optional = tuple(known[name] for name in positional[required[-1] + 1 if required else 0 :])
        binder = FunctionType(_binder_code(code), {}, self.name, optional)
        binder.__kwdefaults__ = known
        return binder

    @property
    def declared(self) -> frozenset[str]:
        return rewrite(self.fn.__code__, frozenset(self._variables)).declared

    def run(self, frame: Frame, values: Sequence[Any]) -> Any:
        rewritten = rewrite(self.fn.__code__, frozenset(self._variables))
        for name, value in zip(self.parameters, values, strict=True):
            frame.bind(name, value)
        try:
            return rewritten.instantiate(self.fn, self._variables)(frame, *values)
        except _core.Error as failure:
            if type(failure) is _core.CompileError and str(failure).startswith("error: "):
                placed = relocated(failure, origin(failure))
                raise placed.with_traceback(failure.__traceback__) from None
            raise
        except (TypeError, AttributeError) as failure:
            raise located(failure).with_traceback(failure.__traceback__) from None
        except RecursionError as failure:
            if macro_call.get() is not None:
                raise  # The outermost function has the room to report it.
            hint = "a recursive macro needs a static condition that ends it"
            raise error("calls nest deeper than Python allows", hint, origin(failure)) from None


class PrimFunc:
    """A traced function, ready to be compiled."""

    def __init__(
        self, program: _core.Program, params: list[Buffer | Expr], outputs: list[int]
    ) -> None:
        self.program = program
        self.params = params
        self.outputs = outputs
        """The positions in `params` of the tensors that `T.empty` made."""

    @property
    def buffer_map(self) -> dict[Buffer, Buffer]:
        return {each: each for each in self.params if isinstance(each, Buffer)}

    def script(self) -> str:
        return str(self.program)

    __str__ = script

    def show(self) -> None:
        print(self)

    def with_attr(self, key: str, value: Any) -> PrimFunc:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hint = "call the result of `tilelang.compile` on it, or make it a @T.macro"
        raise error(f"`{self.program.name}` is not compiled, so it cannot be called", hint)


class FunctionTrace(Trace):
    """Records a whole function, its signature included."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.name, source.loc)
        self.source = source
        self.declarations: list[Buffer | Expr] = []
        self.inputs: dict[str, int] = {}
        """For each run-time parameter, its position in `declarations`."""

    def declare(self, name: str, annotation: Any) -> Buffer | Expr:
        if name in self.inputs:
            raise error(f"`{name}` is given a type twice")
        value: Buffer | Expr
        if isinstance(annotation, Tensor):
            value = annotation.make(name)
            self.builder.add_tensor(value.native, False)
        elif annotation is ptr:
            value = Expr(self.builder.add_pointer(name, self.source.loc))
        elif dtype := dtypes.find_dtype(annotation):
            value = Expr(self.builder.add_scalar(name, dtype, self.source.loc))
        else:
            hint = (
                "annotate it as `T.Tensor(shape, dtype)`, or with a scalar type such as `T.int32`"
            )
            raise error(f"the parameter `{name}` has no usable type", hint, self.source.loc)
        self.inputs[name] = len(self.declarations)
        self.declarations.append(value)
        return value

    def add_output(self, annotation: Tensor) -> Buffer:
        output = annotation.make("")
        self.builder.add_tensor(output.native, True)
        self.declarations.append(output)
        return output

    def finish(self, result: Any) -> PrimFunc:
        """The parameters are the inputs as the signature lists them, then the returned outputs."""
        order = [self.inputs[name] for name in self.source.parameters if name in self.inputs]
        outputs = {id(value): i for i, value in enumerate(self.declarations) if i not in order}
        several = isinstance(result, tuple | list)
        for value in result if several else [] if result is None else [result]:
            if id(value) not in outputs:
                message = f"`{self.source.name}` returns {describe(value)}"
                hint = "a kernel returns the tensors that it made with `T.empty`, each once"
                raise error(message, hint, self.source.loc)
            order.append(outputs.pop(id(value)))
        for position in outputs.values():
            message = f"`{self.source.name}` does not return {self.declarations[position]!r}"
            raise error(f"{message}, which `T.empty` made", at=self.source.loc)
        params = [self.declarations[position] for position in order]
        return PrimFunc(
            self.builder.finish(order), params, list(range(len(self.inputs), len(order)))
        )


def prim_func(fn: Callable[..., Any]) -> PrimFunc:
    """Traces `fn` at once. Each of its parameters is annotated as a tensor or a scalar."""
    source = Source(fn)
    trace = FunctionTrace(source)
    with recording(trace):
        values: dict[str, Any] = {}
        for name in source.parameters:
            deferred = name in source.declared
            values[name] = (
                None if deferred else trace.declare(name, source.annotation(name, values))
            )
        return trace.finish(source.run(Frame(trace), list(values.values())))


class macro:
    """A function that is inlined wherever a kernel calls it."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._source = Source(fn)
        self._bind = self._source.binder()
        self._references = {
            name
            for name, annotation in self._source.fn.__annotations__.items()
            if annotation is Ref or (type(annotation) is str and annotation.endswith("Ref"))
        }
        functools.update_wrapper(self, fn)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trace = current()
        trace.check_unconditional("a macro")
        frame = Frame(trace)
        values = [
            self._refer(name, value) if name in self._references else frame.keep(name, value)
            for name, value in zip(
                self._source.parameters, self._bind(*args, **kwargs), strict=True
            )
        ]
        token = macro_call.set(here())
        try:
            return self._source.run(frame, values)
        finally:
            macro_call.reset(token)

    @staticmethod
    def _refer(name: str, value: Any) -> Any:
        if not isinstance(value, Expr | int | float):
            return value
        if not isinstance(value, Expr) or not value.native.is_load:
            raise error(f"`{name}` is a T.Ref, so it needs a variable or an element, not `{value}`")
        return Variable(value.native)
