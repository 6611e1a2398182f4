"""The backend's options, checked before anything is compiled."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from compile_paged import lowering
from compile_paged.torch_compat import list_mode_options, list_options


@dataclass(frozen=True)
class Options:
    target: str = "auto"
    strict: bool = False
    verify: bool = False
    dump_dir: str | os.PathLike[str] | None = None
    workspace_mib: int = 256
    inductor: dict[str, Any] = field(default_factory=dict)


_OWN = [f.name for f in fields(Options) if f.name != "inductor"]


def parse(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    if not isinstance(options, Mapping | None):
        raise TypeError(f"options must be a dict, not {options!r}")
    own: dict[str, Any] = {"dump_dir": os.environ.get("PAGED_DUMP_DIR") or None}
    inductor = dict(list_mode_options(mode)) if mode else {}
    theirs = list_options() if options else []
    for given, value in (options or {}).items():
        key = str(given).replace("-", "_")
        if key not in _OWN and key not in theirs:
            (nearest,) = difflib.get_close_matches(key, _OWN + theirs, n=1, cutoff=0)
            raise ValueError(
                f"unknown option {given!r} for backend 'paged'; the nearest is {nearest!r}"
            )
        (own if key in _OWN else inductor)[key] = value
    result = Options(**own, inductor=inductor)
    if result.target not in (targets := ["auto", *lowering.NAMES]):
        raise ValueError(f"unknown target {result.target!r}; choose from {', '.join(targets)}")
    for name in ("strict", "verify"):
        if not isinstance(getattr(result, name), bool):
            raise TypeError(f"option {name!r} must be True or False, not {getattr(result, name)!r}")
    if not isinstance(result.dump_dir, (str, os.PathLike, type(None))):
        raise TypeError(f"option 'dump_dir' must be a path, not {result.dump_dir!r}")
    if type(result.workspace_mib) is not int or result.workspace_mib < 1:
        raise ValueError(
            f"option 'workspace_mib' must be a positive integer, not {result.workspace_mib!r}"
        )
    return result
