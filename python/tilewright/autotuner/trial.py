"""Runs a configuration on copies of its inputs, and judges the results."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tilewright import targets
from tilewright.autotuner.settings import Settings
from tilewright.capture.buffers import Buffer
from tilewright.capture.values import Expr, is_dynamic
from tilewright.compiler import JITKernel
from tilewright.profiler import as_list, get_tensor_supply
from tilewright.testing import torch_assert_close

Params = Sequence[Buffer | Expr]

_KEPT_RESULTS = 4


def has_dynamic_shape(params: Params) -> bool:
    return any(is_dynamic(size) for p in params if isinstance(p, Buffer) for size in p.shape)


def _signature(params: Params) -> str:
    return repr(
        [(p.dtype, p.shape, p.strides) if isinstance(p, Buffer) else p.dtype for p in params]
    )


def copies(arguments: Sequence[Any], positions: Collection[int] | None = None) -> list[Any]:
    """Copies those at `positions`, or all. Strides, alignment and overlaps stay as they were."""
    chosen = [x for i, x in enumerate(arguments) if positions is None or i in positions]
    storages = {s.data_ptr(): s for s in (_storage(x) for x in chosen) if s is not None}
    storages = {address: storage.clone() for address, storage in storages.items()}

    def copy(x: Any) -> Any:
        if (storage := _storage(x)) is None:
            return x.copy() if hasattr(x, "__dlpack__") else x
        if storage.data_ptr() not in storages:
            return x
        place = x.storage_offset(), x.shape, x.stride()
        return x.new_empty(0).set_(storages[storage.data_ptr()], *place)

    return [copy(x) for x in arguments]


def _storage(argument: Any) -> Any:
    return argument.untyped_storage() if hasattr(argument, "untyped_storage") else None


@dataclasses.dataclass
class Sample:
    """Inputs that suit one signature, and what is known of the right results for them."""

    inputs: Sequence[Any]
    expected: tuple[list[Any], list[Any]] | None = None
    """What the reference returns, and its inputs afterwards."""
    camps: list[tuple[list[Any], list[JITKernel]]] = dataclasses.field(default_factory=list)
    """Results, each with the kernels that gave it."""
    votes: int = 0


class Trials:
    def __init__(self, settings: Settings, given: Callable[[Params], Sequence[Any] | None]) -> None:
        self._settings = settings
        self._given = given
        self._samples: dict[str, Sample] = {}

    def sample(self, params: Params, target: str | None = None) -> Sample | None:
        """Nothing if no one has given inputs and their shapes are not known."""
        if (sample := self._samples.get(_signature(params))) is None:
            if (inputs := self._given(params)) is None:
                if has_dynamic_shape(params):
                    return None
                inputs = self._random(params, targets.torch_device(target))
            sample = self._samples[_signature(params)] = Sample(inputs)
        return sample

    def _random(self, params: Params, device: str) -> list[Any]:
        import torch

        supply = get_tensor_supply(self._settings.supply_type, device)
        with torch.random.fork_rng([] if device == "cpu" else [torch.cuda.current_device()]):
            return [supply(param) for param in params]

    def expect(self, sample: Sample) -> None:
        """Runs the reference. Its failure is no configuration's, so it is not caught."""
        reference = self._settings.ref_prog
        if reference and self._settings.checks_against_reference and sample.expected is None:
            inputs = copies(sample.inputs)
            sample.expected = as_list(reference(*inputs)), inputs

    def check(self, kernel: JITKernel, sample: Sample, inputs: list[Any], returned: Any) -> None:
        """Raises if the reference disagrees. Without one, notes which kernels agree."""
        outputs, written = as_list(returned), [inputs[i] for i in kernel.written_inputs]
        if sample.expected is None:
            if not self._settings.skip_check:
                self._vote(kernel, sample, outputs + written)
            return
        expected, updated = sample.expected
        if not expected and not outputs:
            expected = [updated[i] for i in kernel.written_inputs]
        if self._settings.manual_check_prog:
            self._settings.manual_check_prog(outputs or written, expected)
        else:
            self._compare(outputs or written, expected, "the reference")

    def _compare(self, results: list[Any], expected: list[Any], other: str) -> None:
        if len(results) != len(expected):
            raise AssertionError(f"it has {len(results)} results, but {other} has {len(expected)}")
        s = self._settings
        for result, wanted in zip(results, expected, strict=True):
            if result is None or wanted is None:
                continue
            tensors = _comparable(result), _comparable(wanted)
            tolerances = s.rtol, s.atol, s.max_mismatched_ratio
            torch_assert_close(*tensors, *tolerances, base_name="it", ref_name=other)

    def _vote(self, kernel: JITKernel, sample: Sample, results: list[Any]) -> None:
        sample.votes += 1
        for others, kernels in sample.camps:
            try:
                self._compare(results, others, "another")
            except (AssertionError, RuntimeError):
                continue
            kernels.append(kernel)
            return
        # Only a few results are kept, since each may be large.
        lonely = [camp for camp in sample.camps if len(camp[1]) == 1]
        if len(sample.camps) >= _KEPT_RESULTS and lonely:
            sample.camps = [camp for camp in sample.camps if camp is not lonely[0]]
        if len(sample.camps) < _KEPT_RESULTS:
            sample.camps.append((copies(results), [kernel]))

    @staticmethod
    def outvoted(kernel: JITKernel, sample: Sample) -> int:
        """How many others agree on a different result, if they are the majority; otherwise 0.

        Where no majority agrees, the results are taken to depend on the configuration.
        """
        for _, kernels in sample.camps:
            if 2 * len(kernels) > sample.votes and kernel not in kernels:
                return len(kernels)
        return 0


def _comparable(value: Any) -> Any:
    """torch cannot convert packed 4-bit floats, so their bytes are compared."""
    import torch

    tensor = torch.as_tensor(value, device=getattr(value, "device", "cpu"))
    return tensor.view(torch.uint8) if str(tensor.dtype).endswith("_x2") else tensor
