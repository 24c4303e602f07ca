"""Which of the 8-bit float types NVIDIA's GPUs use for each format."""

from __future__ import annotations

from typing import Any

from tilewright.capture.dtypes import dtype


def determine_fp8_type(fp8_format: str = "e4m3", fmt: str | None = None) -> dtype:
    return dtype(f"float8_{fmt or fp8_format}")


def determine_torch_fp8_type(fp8_format: str = "e4m3", fmt: str | None = None) -> Any:
    return determine_fp8_type(fp8_format, fmt).as_torch()
