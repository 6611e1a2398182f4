"""Triton trusts its disk cache, where a crash or a full disk can leave a file cut short."""

from __future__ import annotations

import functools
import struct
from pathlib import Path
from types import ModuleType


def is_whole(elf: bytes) -> bool:
    """A loader is given no length, and would read past the end. The tables come last."""
    if len(elf) < 64:
        return False
    segments_at, sections_at, *sizes = struct.unpack_from("<QQ6x4H", elf, 32)
    ends: list[int] = [segments_at + sizes[0] * sizes[1], sections_at + sizes[2] * sizes[3]]
    return len(elf) >= max(ends)


@functools.cache
def check_launchers() -> None:
    """Triton builds a launcher again if it cannot be imported, but half of one gives SIGBUS."""
    from triton.runtime import build

    load = build._load_module_from_path

    def checked(name: str, path: str) -> ModuleType:
        if not is_whole(Path(path).read_bytes()):
            raise ImportError(f"{path} is cut short")
        return load(name, path)  # type: ignore[no-any-return]

    build._load_module_from_path = checked
