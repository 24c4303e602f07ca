"""Calls of TileOPs' operators that together reach its kernels.

Most are the workloads that the package itself lists. Each is made again with every implementation
that would serve it but that the package does not prefer.
"""

import contextlib
import functools
import importlib
import pkgutil
from operator import add
from typing import NamedTuple

import torch
from tileops import manifest
from tileops._kernels.elementwise._broadcast import BroadcastPlan, register_broadcast_plan
from tileops._kernels.elementwise._op_body import register_op_func
from tileops._ops import _signature_codegen
from tileops._ops.op_base import Op
from tileops._utils import forget_device_properties
from tileops.manifest import primitives

import tileops_extra


def _run_directly(boundary, op, inputs, writes, execution):
    written, *_ = boundary._effect(op, inputs, writes)
    result = op._execute(inputs, writes, written, execution)
    return tuple(result) if isinstance(result, list) else result


# On fake tensors, an operator would go through torch's dispatcher, which only finds shapes.
_signature_codegen._CompileBoundary.call = _run_directly
# Nor do such tensors hold values, which for page tables and indices take minutes to make up.
primitives.GENERATORS.update(dict.fromkeys(primitives.RANDOM_GENERATORS, lambda *arguments: []))
primitives.PREDICATES.update(dict.fromkeys(primitives.PREDICATES, lambda *arguments: True))


class Call(NamedTuple):
    operator: str
    row: dict
    types: dict
    implementation: str = ""
    board: str = "H100"
    """Some choices are made only for the card on which they were measured."""

    def __str__(self):
        words = [self.operator, self.row["label"], *self.types.values(), self.implementation]
        return " ".join(filter(None, [*words, self.board]))


def everything():
    for board in ("H100", "H200"):
        for operator, entry in manifest.load_manifest().items():
            for row in entry["workloads"]:
                for types in row.get("dtype_cases", [{}]):
                    yield Call(operator, row, types, board=board)
    yield from extra()


def extra():
    for operator, label, changes, dtype in tileops_extra.VARIATIONS:
        row = next(row for row in manifest.load_workloads(operator) if row["label"] == label)
        types = dict.fromkeys(row.get("dtype_cases", [{}])[0], dtype)
        yield Call(operator, {**row, **changes, "label": f"{label} with {changes}"}, types)
    for name, args, config in tileops_extra.FACTORIES:
        yield Call(name, {"args": args, "config": config, "label": f"{args} {config}"}, {})


@functools.cache
def _plan(operator):
    entry = manifest.load_manifest()[operator]
    kind = getattr(importlib.import_module(f"tileops.{entry['family']}"), operator)
    return kind, manifest.entry_plan(operator, entry, manifest.load_adts())


def make(call, world):
    """What the call builds, the other implementations that would serve it, and why it failed."""
    world.builds, failure = [], None
    with _preferring(call.implementation) as others:
        try:
            _make(call, world)
        except Exception as raised:
            failure = raised
    return world.builds, others, failure


def _make(call, world):
    if "." in call.operator:
        factory = pkgutil.resolve_name(f"tileops._kernels.{call.operator}")
        # The element-wise factories take their operation and their operands' strides by name.
        register_op_func("add", add)
        register_broadcast_plan(BroadcastPlan((4096,), (1,), (1,)))
        with world.running(call.board):
            made = factory(*call.row["args"])
            if call.row["config"] is not None:
                made(*call.row["config"])
        return

    kind, plan = _plan(call.operator)
    instance = manifest.instantiate(plan, call.row, call.types)
    tensors = {name: spec and _on_host(spec) for name, spec in instance.specs.items()}
    forget_device_properties()
    with world.running(call.board):
        for name, spec in instance.specs.items():
            if spec and not spec.cpu:
                tensors[name] = torch.empty(spec.shape, dtype=_dtype(spec), device="cuda")
        args, kwargs = plan.sig.forward_arguments(tuple(tensors[name] for name in plan.sig.inputs))
        kind(**instance.arguments(tensors))(*args, **kwargs)


def _dtype(spec):
    return getattr(torch, spec.dtype)


def _on_host(spec):
    return torch.tensor(spec.values, dtype=_dtype(spec)).view(spec.shape) if spec.cpu else None


@contextlib.contextmanager
def _preferring(implementation):
    others, usual = [], Op.key_for

    def key_for(op, interface, request):
        kinds = op._installed_kernel_types
        serving = [
            key
            for key in op._keys_by_interface[interface]
            if not (kinds[key].unavailable(request) or kinds[key].refusal(request))
        ]
        chosen = implementation if implementation in serving else usual(op, interface, request)
        others.extend(key for key in serving if key != chosen)
        return chosen

    Op.key_for = key_for
    try:
        yield others
    finally:
        Op.key_for = usual
