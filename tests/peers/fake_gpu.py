"""Runs host code as if on a Hopper card, on tensors without memory, and notes what it builds."""

import contextlib
import dataclasses
import sys
from types import SimpleNamespace

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.overrides import TorchFunctionMode

import sites
import tilewright
import tilewright.language as T
from tilewright import shapes
from tilewright.capture.functions import FunctionTrace, Source
from tilewright.capture.trace import recording
from tilewright.compat import devices
from tilewright.decorator import JITFunction

HOPPER = SimpleNamespace(
    major=9,
    minor=0,
    multi_processor_count=132,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
    shared_memory_per_multiprocessor=228 << 10,
    L2_cache_size=50 << 20,
    total_memory=80 << 30,
    warp_size=32,
)


@dataclasses.dataclass
class Build:
    """A function that the host code asked to have compiled."""

    sites: list
    function: object = None
    failure: Exception | None = None
    options: dict = dataclasses.field(default_factory=dict)


class World:
    """While it is installed, `tilelang.jit` traces, and its kernels only allocate their outputs."""

    def __init__(self):
        self.builds = []
        self.wanted = lambda site: True
        self._traces = {}

    def install(self):
        tilewright.install_as_tilelang()
        sites.make_importable()
        _imitate_hopper()
        world = self

        class Function(JITFunction):
            def __call__(self, *args, **kwargs):
                return world._kernel(self.func, args, kwargs, self.options)

        def jit(func=None, **options):
            return Function(func, options) if func else lambda func: Function(func, options)

        vars(sys.modules["tilelang"])["jit"] = jit
        vars(sys.modules["tilelang.language"])["prim_func"] = self._prim_func

    def _prim_func(self, fn):
        """Where the trace fails or is not wanted, a function with the signature alone stands in."""
        inside = sites.in_code(fn.__code__)
        if inside and not any(map(self.wanted, inside)):
            return _signature_of(fn)
        with sites.watching() as entered:
            try:
                function = T.prim_func(fn)
                build = Build(entered, function)
            except Exception as failure:
                function = _signature_of(fn)
                last = inside.index(entered[-1]) + 1 if entered and entered[-1] in inside else 0
                build = Build(entered + inside[last:], failure=failure)
        self._traces[function] = build
        return function

    def _kernel(self, factory, args, kwargs, options):
        self._traces.clear()
        try:
            function = factory(*args, **kwargs)
        except Exception as failure:
            for build in self._traces.values():
                self.builds.append(Build(build.sites, failure=build.failure or failure))
            if not self._traces:
                self.builds.append(Build(sites.in_code(factory.__code__), failure=failure))
            raise
        if build := self._traces.pop(function, None):
            build.options = options
            self.builds.append(build)
        out_idx = options.get("out_idx")
        out_idx = [] if out_idx is None else [out_idx] if isinstance(out_idx, int) else out_idx
        out_idx = [index % len(function.params) for index in out_idx]

        def kernel(*arguments):
            made = shapes.empty_outputs(
                function.params, out_idx, arguments, "cuda", function.program.loc
            )
            return made[0] if len(made) == 1 else made or None

        return kernel

    @staticmethod
    @contextlib.contextmanager
    def running(board):
        HOPPER.name = f"NVIDIA {board}"
        with FakeTensorMode(allow_non_fake_inputs=True), _MadeUpValues():
            yield


_READS = torch.Tensor.item, torch.Tensor.__bool__, torch.Tensor.__float__, torch.Tensor.__int__


class _MadeUpValues(TorchFunctionMode):
    """Answers what host code asks about the memory of a fake tensor, and keeps real ones real."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        if tensors and not any(isinstance(x, FakeTensor) for x in tensors):
            with unset_fake_temporarily():
                return func(*args, **kwargs)
        if func is torch.Tensor.data_ptr:
            start = args[0].untyped_storage()._cdata << 40
            return start + args[0].storage_offset() * args[0].element_size()
        if func in _READS and args[0].constant is None:
            return func(torch.tensor(0 if args[0].dtype in (torch.int32, torch.int64) else 1.0))
        return func(*args, **kwargs)


def _signature_of(fn):
    source = Source(fn)
    trace, values = FunctionTrace(source), {}
    with recording(trace):
        for name in source.parameters:
            values[name] = trace.declare(name, source.annotation(name, values))
        with T.Kernel(1):
            pass
        return trace.finish(None)


def _imitate_hopper():
    stream = devices._Stream()
    devices._answer(
        torch.cuda,
        {
            "is_available": True,
            "is_current_stream_capturing": False,
            "current_device": 0,
            "current_stream": stream,
            "synchronize": None,
            "get_device_capability": (HOPPER.major, HOPPER.minor),
            "get_device_properties": HOPPER,
        },
    )
    devices._answer(
        torch.accelerator,
        {
            "current_accelerator": torch.device("cuda"),
            "current_device_index": 0,
            "device_index": contextlib.nullcontext(),
        },
    )
    torch.cuda.get_device_name = lambda *device: HOPPER.name
    torch.cuda.device = type("device", (devices._Stream,), {})
    generator = SimpleNamespace(initial_seed=lambda: 0, get_offset=lambda: 0, set_offset=int)
    torch.cuda.default_generators = (generator,)
