"""Other projects' spellings of what we offer. None of them exists until it is asked for."""

from __future__ import annotations


def install_as_tilelang(map_devices: bool = False) -> None:
    """Makes `import tilelang` and `import tvm` mean Tilewright, for the rest of this process.

    With `map_devices`, torch's `cuda` and `npu` devices also become the target's device. If that is
    the CPU, that target runs what the source compiles for `cuda`.
    """
    from tilewright import targets
    from tilewright.compat import modules

    modules.install()
    if map_devices:
        from tilewright.compat import devices

        targets.map_gpu = targets.is_on_host()
        devices.map_devices(targets.torch_device())
