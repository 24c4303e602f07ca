"""Element types."""

from __future__ import annotations

from functools import cache
from types import ModuleType
from typing import Any

from tilewright import _core
from tilewright.capture import values
from tilewright.capture.errors import error

ALIASES = {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "uint": "uint32",
    "handle": "uint64",
    "ptr": "int64",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "tf32": "tfloat32",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "float4_e2m1fn_x2": "float4_e2m1fnx2",
}
_TORCH_STORAGE = {
    "tfloat32": "float32",
    "int4": "int8",
    "uint4": "uint8",
    "float4_e2m1fn": "float4_e2m1fn_x2",
    "float4_e2m1fnx2": "float4_e2m1fn_x2",
}


class dtype(str):
    """A type, which is also the string of its name. Calling it casts.

    It is made from a name, from a torch or numpy type, or from Python's `int`, `float` or `bool`.
    """

    bits: int
    lanes: int
    name: str

    def __new__(cls, spelling: Any) -> dtype:
        if (found := find_dtype(spelling)) is None:
            raise error(f"{spelling!r} is not a supported element type")
        return found

    def __call__(self, *value: Any) -> values.Expr:
        if len(value) == self.lanes > 1:
            lanes = [values.cast(each, self.scalar).native for each in value]
            return values.build(_core.pack, lanes)
        if len(value) != 1:
            raise error(f"`T.{self}` casts one value, but was given {len(value)}")
        return values.cast(value[0], self)

    def __eq__(self, other: object) -> bool:
        return find_dtype(other) is self

    def __ne__(self, other: object) -> bool:
        return find_dtype(other) is not self

    __hash__ = str.__hash__

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return dtype, (str(self),)

    @property
    def bytes(self) -> int:
        return (self.bits * self.lanes + 7) // 8

    itemsize = bytes

    @property
    def scalar(self) -> dtype:
        """The type of one lane."""
        return dtype(self.removesuffix(f"x{self.lanes}"))

    @property
    def is_integer(self) -> bool:
        return self.startswith(("int", "uint"))

    def as_torch(self) -> Any:
        import torch

        name = _TORCH_STORAGE.get(str(self), self)
        return (
            getattr(torch, name, torch.uint8) if name.startswith("float4") else getattr(torch, name)
        )


def find_dtype(spelling: object) -> dtype | None:
    if isinstance(spelling, dtype):
        return spelling
    if isinstance(spelling, type):
        return _named(spelling.__name__)
    if isinstance(spelling, str) or type(spelling).__module__.startswith(("torch", "numpy")):
        return _named(str(spelling).removeprefix("torch."))
    return None


_canonical: dict[str, dtype] = {}


@cache
def _named(name: str) -> dtype | None:
    if (description := _core.describe_type(ALIASES.get(name, name))) is None:
        return None
    made = str.__new__(dtype, description[0])
    made.name, made.bits, made.lanes = description
    return _canonical.setdefault(description[0], made)


class KeepsTypes(ModuleType):
    """TileLang for Ascend lacks the types, so its programs assign `T.float16 = "float16"`."""

    def __setattr__(self, name: str, value: Any) -> None:
        if not (isinstance(value, str) and value == name and find_dtype(name)):
            super().__setattr__(name, value)
