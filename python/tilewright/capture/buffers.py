"""Buffers, their regions, and mutable scalars."""

from __future__ import annotations

from typing import Any, NoReturn

from tilewright import _core
from tilewright.capture import dtypes
from tilewright.capture.errors import error, here
from tilewright.capture.trace import builder
from tilewright.capture.values import (
    Expr,
    build,
    cast,
    describe,
    lift,
    lift_all,
    settle_all,
    static_int,
)

_SCOPE_NAMES = {
    _core.Scope.GLOBAL: "global",
    _core.Scope.SHARED: "shared.dyn",
    _core.Scope.FRAGMENT: "local.fragment",
    _core.Scope.LOCAL: "local",
}


class _Tile:
    def _refuse(self, *operands: Any) -> NoReturn:
        raise error(
            f"{self!r} is not a scalar, so it has no arithmetic",
            "index it, as in `for i, j in T.Parallel(m, n): x[i, j] += y[i, j]`",
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __mod__ = __matmul__ = _refuse
    __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __iter__ = _refuse


class Ramp:
    """As the last index of a buffer, it names `lanes` elements, which make one packed value."""

    def __init__(self, base: Any, stride: Any, lanes: int) -> None:
        self.indices = [base + lane * stride for lane in range(static_int(lanes, "`lanes`"))]


def _lanes(index: Any) -> list[tuple[Any, ...]]:
    """The index of each lane, if the last entry is a ramp."""
    *outer, last = index if isinstance(index, tuple | list) and index else (index,)
    return [(*outer, each) for each in last.indices] if isinstance(last, Ramp) else []


class Buffer(_Tile):
    def __init__(self, native: _core.Buffer) -> None:
        self.native = native

    @staticmethod
    def of(part: Any) -> Buffer:
        """The buffer that a region or an element lies in."""
        if isinstance(part, Buffer | Region):
            return part if isinstance(part, Buffer) else part.buffer
        access = part.element and part.element.element() if isinstance(part, Expr) else None
        if not access:
            raise error(f"expected a buffer, a region or an element, but got {describe(part)}")
        return Buffer(access[0])

    @property
    def name(self) -> str:
        return self.native.name

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.dtype(self.native.type)

    @property
    def shape(self) -> tuple[Any, ...]:
        return settle_all(self.native.shape)

    @property
    def strides(self) -> tuple[Any, ...]:
        return settle_all(self.native.strides)

    @property
    def data(self) -> Buffer:
        """What `T.Tensor(shape, dtype, data)` makes an alias of."""
        return self

    def access_ptr(self, access_mask: Any = "r", offset: Any = 0, **hints: Any) -> Pointer:
        return Pointer(self[(0,) * len(self.shape)].native, access_mask in ("r", 1)).advanced(
            offset
        )

    def scope(self) -> str:
        return _SCOPE_NAMES[self.native.scope]

    def __getitem__(self, index: Any) -> Any:
        if lanes := _lanes(index):
            return build(_core.pack, [lift(self[lane]) for lane in lanes])
        entries = index if isinstance(index, tuple | list) else (index,)
        if not any(isinstance(entry, slice) for entry in entries):
            return Expr(builder().element(self.native, lift_all(entries), here()))
        subscripts = [_subscript(entry) for entry in entries]
        return Region(self, builder().region(self.native, subscripts, here()))

    def __setitem__(self, index: Any, value: Any) -> None:
        target = self[index]
        if lanes := _lanes(index):
            packed = builder().bind("lanes", cast(value, target.dtype).native, here())
            for number, lane in enumerate(lanes):
                self[lane] = build(_core.lane_of, packed, number)
        elif isinstance(target, Expr):
            builder().store(target.native, lift(value), here())
        elif isinstance(value, _Tile):
            builder().copy(operand(value), operand(target), True, here())
        else:
            builder().fill(operand(target), lift(value), here())

    def __repr__(self) -> str:
        return f"the buffer `{self.name}`"


def _subscript(entry: Any) -> _core.Subscript:
    if not isinstance(entry, slice):
        return _core.Subscript(lift(entry), None, False)
    if entry.step is not None and lift(entry.step).as_int() != 1:
        raise error("a slice of a buffer cannot have a step")
    low, high = (None if end is None else lift(end) for end in (entry.start, entry.stop))
    return _core.Subscript(low, high, True)


class Region(_Tile):
    def __init__(self, buffer: Buffer, native: _core.Region) -> None:
        self.buffer = buffer
        self.native = native

    @property
    def dtype(self) -> dtypes.dtype:
        return self.buffer.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        return settle_all(self.native.extents)

    def __getitem__(self, index: Any) -> NoReturn:
        raise error(f"{self!r} cannot be indexed again", f"index `{self.buffer.name}` itself")

    def __repr__(self) -> str:
        return f"a region of `{self.buffer.name}`"


class Variable(Expr):
    """An element that a name stands for: using the name reads it, and assigning to it stores."""

    def __init__(self, element: _core.Expr, unnamed: Buffer | None = None) -> None:
        super().__init__(element)
        self.unnamed = unnamed
        """Its own storage, until the first name is bound to it. Later names get its value."""

    def __getitem__(self, index: Any) -> Expr:
        if lift(index).as_int() != 0:
            raise error("a variable has only the element 0")
        return Expr(self.native)

    def __setitem__(self, index: Any, value: Any) -> None:
        builder().store(self[index].native, lift(value), here())


class Pointer:
    """The address of an element, for an instruction or a foreign function to take."""

    def __init__(self, element: _core.Expr, read_only: bool = False) -> None:
        self.element = element
        self.read_only = read_only

    def advanced(self, offset: Any) -> Pointer:
        """So many elements further on, in row-major order."""
        access = self.element.element()
        if access is None or lift(offset).as_int() == 0:
            return self
        buffer, index = Buffer(access[0]), [*map(Expr, access[1])]
        for axis in range(len(index) - 1, 0, -1):
            total = index[axis] + offset
            index[axis], offset = total % buffer.shape[axis], total // buffer.shape[axis]
        index[0] += offset
        return Pointer(buffer[index].native, self.read_only)

    __add__ = advanced

    def __repr__(self) -> str:
        return f"the address of `{self.element}`"


def operand(value: Any) -> _core.Operand:
    """What a tile operation takes: a buffer, a region, or an element as a corner."""
    if isinstance(value, Buffer | Region):
        return _core.Operand(value.native)
    if isinstance(value, Expr) and (element := value.element) is not None:
        return _core.Operand(element)
    raise error(f"expected a buffer, a region or an element, but got {describe(value)}")


def whole_buffer(value: Any) -> Buffer:
    if not isinstance(value, Buffer):
        raise error(f"expected a whole buffer, but got {describe(value)}")
    return value


def element_of(value: Any) -> _core.Expr:
    if not isinstance(value, Expr) or value.element is None:
        raise error(f"expected an element of a buffer, but got {describe(value)}")
    return value.element


def first_element(part: Any) -> _core.Expr:
    """The element itself, the one pointed to, or the first of a buffer or region."""
    if isinstance(part, Buffer):
        part = part[(0,) * len(part.shape)]
    if isinstance(part, Region):
        return part.native.corner
    if not isinstance(part, Expr | Pointer) or part.element is None:
        raise error(f"expected a buffer, a region or an element, but got {describe(part)}")
    return part.element


def consecutive(first: Any, count: int) -> list[Expr]:
    """An element, or the start of a buffer, and those that follow it in its last dimension."""
    if isinstance(first, Buffer):
        first = first[(0,) * len(first.shape)]
    access = element_of(first).element()
    assert access is not None
    *row, column = map(Expr, access[1])
    return [Buffer(access[0])[(*row, column + step)] for step in range(count)]


def view(src: Any, shape: Any = None, dtype: Any = None) -> Buffer:
    """An alias of the same row-major bits, with another shape, another type, or both."""
    native = whole_buffer(src).native
    sizes = native.shape if shape is None else lift_all(shape)
    return Buffer(_core.view(native, dtypes.dtype(dtype or native.type), sizes, here()))
