"""The modules of TileLang and TVM that programs import, and what we put in each."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import tilewright
from tilewright import autotuner, language, layout, math, profiler, targets, testing
from tilewright.capture import dtypes, values
from tilewright.capture.buffers import Buffer
from tilewright.capture.errors import error, unsupported
from tilewright.capture.functions import PrimFunc
from tilewright.language import layouts, scalars, storage, tiles

TILELANG_VERSION = "0.1.13"


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _constant(value: Any, dtype: Any = None) -> values.Expr:
    return values.cast(value, dtype) if dtype else values.Expr(values.lift(value))


class _Target(str):
    """A target's name, which also answers as TVM's target object does."""

    @property
    def kind(self) -> SimpleNamespace:
        return SimpleNamespace(name="cuda")

    @property
    def arch(self) -> str:
        return "sm_{}{}".format(*targets.compute_capability(targets.canonical(self)))


def _determine_target(target: Any = "auto", return_object: bool = False) -> _Target:
    return _Target(targets.canonical(target) or targets.default())


def _compute_version(target: Any = None) -> str:
    return "{}.{}".format(*targets.compute_capability(targets.canonical(target)))


def _public(module: ModuleType) -> dict[str, Any]:
    members = vars(module).items()
    return {n: x for n, x in members if not n.startswith("_") and not isinstance(x, ModuleType)}


def _contents() -> dict[str, dict[str, Any]]:
    """Each module's members. A module inside another becomes a member of it too."""
    swizzles = {
        "get_swizzle_layout": layout.get_swizzle_layout,
        "make_mma_swizzle_layout": layout.make_mma_swizzle_layout,
    }
    utilities = {
        "get_tensor_supply": profiler.get_tensor_supply,
        "torch_assert_close": testing.torch_assert_close,
        "map_torch_type": lambda name: dtypes.dtype(name).as_torch(),
        "determine_target": _determine_target,
        "determine_fp8_type": language.fp8.determine_fp8_type,
        "determine_torch_fp8_type": language.fp8.determine_torch_fp8_type,
    }
    cache = dict.fromkeys(("clear_cache", "disable_cache", "enable_cache"), _nothing)
    tir = {name: getattr(scalars, name) for name in scalars.__all__} | {
        "const": _constant,
        "IntImm": scalars.Cast,
        "FloatImm": scalars.Cast,
        "Var": storage.dynamic,
        "Min": scalars.min,
        "Max": scalars.max,
        "PrimExpr": values.Expr,
        "PrimFunc": PrimFunc,
        "Buffer": Buffer,
    }
    return {
        "tilelang": _public(tilewright)
        | cache
        | {
            "__file__": tilewright.__file__,
            "__version__": TILELANG_VERSION,
            "DataType": dtypes.dtype,
            "Layout": layouts.Layout,
            "Fragment": layouts.Fragment,
            "Profiler": profiler.Profiler,
            "set_log_level": _nothing,
        },
        "tilelang.autotuner": _public(autotuner) | {"__all__": autotuner.__all__},
        "tilelang.cache": {},
        "tilelang.carver.arch.driver": {"get_num_sms": lambda *gpu: targets.multiprocessors()},
        "tilelang.contrib.nvcc": {
            "get_target_compute_version": _compute_version,
            "parse_compute_version": lambda text: tuple(map(int, text.split(".")[:2])),
        },
        "tilelang.cuda.intrinsics": swizzles,
        "tilelang.env": {},
        "tilelang.intrinsics": swizzles,
        "tilelang.language": _public(language),
        "tilelang.language.dtypes": {},
        "tilelang.language.fp8": _public(language.fp8),
        "tilelang.layout": _public(layout),
        "tilelang.math": _public(math),
        "tilelang.profiler": _public(profiler),
        "tilelang.testing": _public(testing),
        "tilelang.tileop.base": {"GemmWarpPolicy": tiles.GemmWarpPolicy},
        "tilelang.transform": {"simplify_prim_func": lambda factory: factory},
        "tilelang.utils": utilities,
        "tilelang.utils.tensor": {},
        "tvm": {"DataType": dtypes.dtype},
        "tvm.target": {"Target": _Target},
        "tvm.tir": tir,
        "tvm.tirx": tir,
    }


class _Unsupported(type):
    """A class that stands for a name we lack. It can be imported and derived from, but not used."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return unsupported(cls.__name__)()

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Unsupported(f"{cls.__name__}.{name}", (), {})


class _StandIn(ModuleType):
    """A module that has its own members, those of the packages above it, and every other name."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Importing a name that `tilelang.language` lacks gives a module of that name."""
        return unsupported(self.__name__)()

    def __getattr__(self, name: str) -> Any:
        if self.__name__ == "tilelang.language" and name not in vars(sys.modules["tilelang"]):
            return getattr(language, name)
        if name.startswith("_"):
            raise AttributeError(name)
        package = self.__name__
        while package:
            if name in (members := vars(sys.modules[package])):
                return members[name]
            if package == "tilelang.language" and hasattr(language, name):
                return getattr(language, name)
            package = package.rpartition(".")[0]
        return _Unsupported(f"{self.__name__}.{name}", (), {})

    def __setattr__(self, name: str, value: Any) -> None:
        """Importing the module `tilelang.jit` must not replace the function of that name."""
        if not (isinstance(value, _StandIn) and name in vars(self)):
            super().__setattr__(name, value)


class _Importer:
    """Makes every module under `tilelang` and `tvm` importable."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        ours = name.partition(".")[0] in ("tilelang", "tvm")
        return ModuleSpec(name, self, is_package=True) if ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install() -> None:
    if any(isinstance(finder, _Importer) for finder in sys.meta_path):
        return
    if "tilelang" in sys.modules:
        hint = "call `install_as_tilelang` before importing it"
        raise error("TileLang is already imported", hint)
    sys.meta_path.insert(0, _Importer())
    for name, members in _contents().items():
        vars(import_module(name)).update(members)
    vars(sys.modules["tilelang"])["tvm"] = sys.modules["tilelang.tvm"] = sys.modules["tvm"]
