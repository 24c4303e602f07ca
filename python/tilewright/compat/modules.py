"""The modules of TileLang and TVM that programs import, and what we put in each."""

from __future__ import annotations

import sys
import warnings
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import tilewright
from tilewright import autotuner, language, layout, math, profiler, targets, tensors, testing
from tilewright.capture import dtypes, values
from tilewright.capture.errors import error, unsupported
from tilewright.compat import bitblas, emitters, tir
from tilewright.language import layouts, tiles

TILELANG_VERSION = "0.1.13"


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _ignore_postprocessor(callback: Any) -> Any:
    message = "a callback that edits TileLang's generated CUDA is not called: ours is other text"
    warnings.warn(message, stacklevel=2)
    return callback


def _global_function(name: str, allow_missing: bool = False) -> None:
    if not allow_missing:
        raise error(f"TVM's global function `{name}` is not supported")


def _current_device() -> Any:
    import torch

    return torch.device("cpu" if targets.is_on_host() else f"cuda:{tensors.current_gpu()}")


class _Launch:
    """TileLang's view of the `T.Kernel` that is being traced."""

    @classmethod
    def Current(cls) -> _Launch:
        return cls()

    def get_thread_extents(self) -> list[int]:
        return [language.get_thread_extent(dim) for dim in range(3)]

    def get_num_threads(self) -> int:
        x, y, z = self.get_thread_extents()
        return x * y * z

    def __getattr__(self, name: str) -> Any:
        return getattr(language, name)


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
    intrinsics = {name: getattr(emitters, name) for name in emitters.__all__} | {
        "get_swizzle_layout": layout.get_swizzle_layout,
        "make_mma_swizzle_layout": layout.make_mma_swizzle_layout,
    }
    utilities = {
        "get_tensor_supply": profiler.get_tensor_supply,
        "torch_assert_close": testing.torch_assert_close,
        "get_current_device": _current_device,
        "map_torch_type": lambda name: dtypes.dtype(name).as_torch(),
        "determine_target": _determine_target,
        "determine_fp8_type": language.fp8.determine_fp8_type,
        "determine_torch_fp8_type": language.fp8.determine_torch_fp8_type,
    }
    cache = dict.fromkeys(("clear_cache", "disable_cache", "enable_cache"), _nothing)
    return {
        "bitblas.ops": {name: getattr(bitblas, name) for name in bitblas.__all__},
        "tilelang": _public(tilewright)
        | cache
        | {
            "__file__": tilewright.__file__,
            "__version__": TILELANG_VERSION,
            "DataType": dtypes.dtype,
            "Layout": layouts.Layout,
            "Fragment": layouts.Fragment,
            "Profiler": profiler.Profiler,
            "register_cuda_postproc": _ignore_postprocessor,
            "set_log_level": _nothing,
        },
        "tilelang.autotuner": _public(autotuner) | {"__all__": autotuner.__all__},
        "tilelang.autotuner.tuner": {"AutoTuneImpl": autotuner.tuners.Autotuned},
        "tilelang.cache": {},
        "tilelang.carver.arch.driver": {"get_num_sms": lambda *gpu: targets.multiprocessors()},
        "tilelang.contrib.nvcc": {
            "get_target_compute_version": _compute_version,
            "parse_compute_version": lambda text: tuple(map(int, text.split(".")[:2])),
        },
        "tilelang.cuda.intrinsics": intrinsics,
        "tilelang.cuda.intrinsics.macro.wgmma_macro_generator": {
            # Not the class of this name in the package above.
            "TensorCoreIntrinEmitter": _Unsupported(
                "wgmma_macro_generator.TensorCoreIntrinEmitter", (), {}
            )
        },
        "tilelang.env": {},
        "tilelang.intrinsics": intrinsics,
        "tilelang.language": _public(language),
        "tilelang.language.dtypes": {},
        "tilelang.language.fp8": _public(language.fp8),
        "tilelang.language.kernel": {"KernelLaunchFrame": _Launch},
        "tilelang.layout": _public(layout),
        "tilelang.math": _public(math),
        "tilelang.profiler": _public(profiler),
        "tilelang.testing": _public(testing),
        "tilelang.tileop.base": {"GemmWarpPolicy": tiles.GemmWarpPolicy},
        "tilelang.transform": {"simplify_prim_func": lambda factory: factory},
        "tilelang.utils": utilities,
        "tilelang.utils.tensor": {},
        "tvm": {"DataType": dtypes.dtype},
        "tvm.ir": {"Op": tir.OPERATIONS, "PrimExpr": values.Expr},
        "tvm.target": {"Target": _Target},
        "tvm.tir": tir.MEMBERS,
        "tvm.tir.op": {},
        "tvm.tirx": tir.MEMBERS,
        "tvm.tirx.op": {},
        "tvm_ffi": {"get_global_func": _global_function},
    }


class _Unsupported(type):
    """A class that stands for a name we lack. It can be imported and derived from, but not used."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return unsupported(cls.__name__)()

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Unsupported(f"{cls.__name__}.{name}", (), {})


class _StandIn(dtypes.KeepsTypes):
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
    """Makes every module of TileLang, TVM and BitBLAS importable."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        ours = name.partition(".")[0] in ("bitblas", "tilelang", "tvm", "tvm_ffi")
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
