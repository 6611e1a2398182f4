"""Built kernels on disk, shared by threads and processes, and checked before each use."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from compile_paged.torch_compat import cache_dir


@functools.cache
def source_hash() -> str:
    """Of all our Python, for the key of whatever it made."""
    root = Path(__file__).parents[1]
    folders = (root, root / "passes", root / "lowering")
    files = sorted({f for folder in folders for f in folder.rglob("*.py")})
    return hashlib.sha256(b"".join(f.read_bytes() for f in files)).hexdigest()


def built(key: object, suffix: str, build: Callable[[Path], object]) -> Path:
    """An intact file that `build` wrote, now or earlier, for a key with the same `repr`.

    `build` writes the path that it is given, and may keep other suffixes of that path beside it.
    A file's digest is recorded last, so one that is unfinished or damaged is built again: to map
    a truncated library would kill the process.
    """
    if not _intact(path := _path(key, suffix)):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not _intact(path):
                unfinished = path.with_suffix(".part")
                build(unfinished)
                unfinished.replace(path)
                path.with_suffix(".sha256").write_bytes(_digest(path))
    return path


def found(key: object, suffix: str) -> Path | None:
    """The same, but only if it was written earlier."""
    return path if _intact(path := _path(key, suffix)) else None


def _path(key: object, suffix: str) -> Path:
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    return Path(cache_dir(), "compile_paged", name + suffix)


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _intact(path: Path) -> bool:
    try:
        return path.with_suffix(".sha256").read_bytes() == _digest(path)
    except FileNotFoundError:
        return False
