"""What `kernel.explain()` gives."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, repr=False)
class Explanation:
    """What became of a kernel. It shows as text in a terminal, and as a page in a notebook."""

    text: str
    html: str

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the page, which needs no other file."""
        Path(path).write_text(self.html, encoding="utf-8")

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return self.html
