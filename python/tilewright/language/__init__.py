"""The tile language: `import tilewright.language as T`."""

from __future__ import annotations

import re as _re
import sys as _sys
from typing import Any as _Any

from tilewright.capture import dtypes as _dtypes
from tilewright.capture import errors as _errors
from tilewright.capture.buffers import Ramp as Ramp
from tilewright.capture.dtypes import dtype as dtype
from tilewright.capture.functions import macro as macro
from tilewright.capture.functions import prim_func as prim_func
from tilewright.capture.parameters import Ref as Ref
from tilewright.capture.parameters import StridedTensor as StridedTensor
from tilewright.capture.parameters import Tensor as Tensor
from tilewright.capture.parameters import ptr as ptr
from tilewright.language import ascend as _ascend
from tilewright.language import fp8 as fp8
from tilewright.language.asynchrony import *
from tilewright.language.atomics import *
from tilewright.language.foreign import *
from tilewright.language.hints import *
from tilewright.language.layouts import *
from tilewright.language.loops import *
from tilewright.language.random import *
from tilewright.language.reductions import *
from tilewright.language.scalars import *
from tilewright.language.statements import *
from tilewright.language.storage import *
from tilewright.language.threads import *
from tilewright.language.tiles import *
from tilewright.language.warps import *

Buffer = SharedBuffer = FragmentBuffer = LocalBuffer = Tensor
globals().update(_ascend.NAMES)


_sys.modules[__name__].__class__ = _dtypes.KeepsTypes


def __getattr__(name: str) -> _Any:
    """An element type. One that we lack fails only in use, since programs list the types."""
    if found := _dtypes.find_dtype(name):
        return found
    if _re.fullmatch(r"(float|int|uint)\d\w*", name):
        return _errors.unsupported(f"T.{name}")
    raise _errors.CompileAttributeError(_errors.here().describe(f"`T.{name}` is not supported"))
