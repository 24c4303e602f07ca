"""Quantised layers for torch, for inference. Importing this imports torch."""

from __future__ import annotations

import collections
import fnmatch
from collections.abc import Callable, Iterable
from typing import Any

import torch

from tilewright import ops
from tilewright.capture.errors import argument_error
from tilewright.ops.dispatch import call, type_name

__all__ = ["Linear", "swap_linears"]

_PARTS = ("codes", "scales", "extra")
_TAG_BYTES = 48
_FOUR_BITS = ("int4", "mxfp4", "nvfp4")


class Linear(torch.nn.Module):  # type: ignore[misc]
    """As `torch.nn.Linear`, with its weight in a format of `ops.prepare_weight`.

    `load_state_dict` takes its own state, or that of a float layer, which it quantises.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        format: str = "fp8_block",
        group: int | None = None,
    ) -> None:
        self._become(torch.nn.Linear(in_features, out_features, bias, device, dtype), format, group)

    @classmethod
    def from_float(
        cls, layer: Any, format: str = "fp8_block", *, group: int | None = None
    ) -> Linear:
        """A quantised copy of a `torch.nn.Linear`."""
        made: Linear = cls.__new__(cls)
        made._become(layer, format, group)
        return made

    def _become(self, layer: Any, format: str, group: int | None) -> None:
        super().__init__()
        self.out_features, self.in_features = layer.weight.shape
        self.format, self.group, self.training = format, group, layer.training
        self._dtype = layer.weight.dtype
        self._adopt(layer.weight)
        bias = layer.bias
        self.bias = None if bias is None else torch.nn.Parameter(bias.detach().clone(), False)

    def _adopt(self, weight: Any) -> None:
        """The parts are held as bytes, which no cast changes and every file format takes."""
        state = ops.prepare_weight(weight, self.format, group=self.group).state_dict()
        self._version_of_parts = state["version"]
        self._types = {name: state[name].dtype for name in _PARTS}
        tag = torch.tensor(list(self._tag(self._types["scales"])), dtype=torch.uint8)
        self.register_buffer("tag", tag.to(weight.device))
        for name in _PARTS:
            self.register_buffer(name, state[name].view(torch.uint8))

    def _tag(self, of_scales: Any) -> bytes:
        words = self._version_of_parts, self.format, self.in_features, type_name(of_scales)
        return " ".join(map(str, words)).encode().ljust(_TAG_BYTES)

    @property
    def weight(self) -> _Outline:
        return _Outline((self.out_features, self.in_features), self._dtype, self.codes.device)

    def forward(self, input: Any) -> Any:
        dtype, kind = input.dtype, input.device.type
        if torch.is_autocast_enabled(kind):
            dtype = torch.get_autocast_dtype(kind)
        codes, scales, extra = (getattr(self, name).view(self._types[name]) for name in _PARTS)
        if self.format in _FOUR_BITS and not input.dtype == scales.dtype == torch.float16:
            input = input.bfloat16()
        weight = codes, scales, extra, self.format, self.in_features
        options = type_name(dtype), None, None, self.bias, None
        return call("linear", input, None, None, *weight, *options)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, format={self.format!r}"

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=self.codes.device)).dtype

        def sparing_bytes(tensor: Any) -> Any:
            made = fn(tensor)
            return tensor.to(made.device) if tensor.dtype == torch.uint8 != made.dtype else made

        return super()._apply(sparing_bytes, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (floats := state.pop(prefix + "weight", None)) is not None:
            if floats.shape != self.weight.shape:
                raise argument_error(
                    f"`{prefix}weight` must be of {self.weight.shape}, not {floats.shape}"
                )
            self._adopt(floats.to(floats.device if self.codes.is_meta else self.codes.device))
            state.update({prefix + name: getattr(self, name) for name in ("tag", *_PARTS)})
        elif prefix + "tag" in state:
            given, own = bytes(state[prefix + "tag"].tolist()), self._types["scales"]
            types = [torch.float16, torch.bfloat16] if self.format == "int4" else [own]
            known = {self._tag(each): each for each in types}
            if given not in known:
                tags = given.strip(), self._tag(own).strip()
                raise argument_error(
                    f"`{prefix}tag` is {tags[0]!r}, but this layer's is {tags[1]!r}"
                )
            self._types["scales"] = known[given]
        super()._load_from_state_dict(state, prefix, *rest)


class _Outline:
    """What models ask of a layer's weight. It also keeps torch's fused paths from using it."""

    _REFUSAL = "a quantised layer has no float weight: call it, or `skip` it when swapping"
    requires_grad = False

    def __init__(self, shape: tuple[int, int], dtype: Any, device: Any) -> None:
        vars(self).update(shape=torch.Size(shape), dtype=dtype, device=device)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(self._REFUSAL)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(self._REFUSAL)

    @classmethod
    def __torch_function__(cls, *arguments: Any) -> Any:
        raise argument_error(cls._REFUSAL)


def swap_linears(
    model: Any, format: str = "fp8_block", *, group: int | None = None, skip: Iterable[str] = ()
) -> list[str]:
    """Replaces the model's `torch.nn.Linear` layers by quantised ones, and gives their names.

    It leaves those that a pattern of `skip` matches, such as `"*.gate"`; those of a subclass or
    with hooks; and those whose weight another kind of layer shares, as an embedding may.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not (matches := fnmatch.filter(modules, pattern)):
            raise argument_error(f"no module's name matches {pattern!r}, which is to be skipped")
        skipped |= {id(inner) for name in matches for inner in modules[name].modules()}
    if type(model) is torch.nn.Linear:
        raise argument_error("a lone layer cannot be replaced in place: use `Linear.from_float`")

    kinds_of_owners = collections.defaultdict(set)
    for module in modules.values():
        for parameter in module.parameters(recurse=False):
            kinds_of_owners[id(parameter)].add(type(module))

    def is_plain(module: Any) -> bool:
        is_hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
        owners = kinds_of_owners[id(getattr(module, "weight", None))]
        return type(module) is torch.nn.Linear and owners == {torch.nn.Linear} and not is_hooked

    chosen = {name: m for name, m in modules.items() if id(m) not in skipped and is_plain(m)}
    # All are made first, so that an error leaves the model as it was.
    made = {m: Linear.from_float(m, format, group=group) for m in dict.fromkeys(chosen.values())}
    for name, module in chosen.items():
        parent, _, own = name.rpartition(".")
        setattr(modules[parent], own, made[module])
    return list(chosen)
