"""The tile language: `import tilewright.language as T`."""

from __future__ import annotations

from typing import Any as _Any

from tilewright.capture import dtypes as _dtypes
from tilewright.capture.dtypes import dtype as dtype
from tilewright.capture.errors import unsupported as _unsupported
from tilewright.capture.functions import macro as macro
from tilewright.capture.functions import prim_func as prim_func
from tilewright.capture.parameters import Ref as Ref
from tilewright.capture.parameters import StridedTensor as StridedTensor
from tilewright.capture.parameters import Tensor as Tensor
from tilewright.language import fp8 as fp8
from tilewright.language.hints import *
from tilewright.language.loops import *
from tilewright.language.scalars import *
from tilewright.language.storage import *
from tilewright.language.threads import *
from tilewright.language.tiles import *

Buffer = SharedBuffer = FragmentBuffer = LocalBuffer = Tensor


def __getattr__(name: str) -> _Any:
    """An element type; or a name that we lack, which may be imported but fails when it is used."""
    if name.startswith("__") and name.endswith("__"):
        raise AttributeError(name)
    return _dtypes.find_dtype(name) or _unsupported(f"T.{name}")
