"""Send a compilation's artefacts to the log, to `TORCH_TRACE` and to `dump_dir`."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from compile_paged.compiler import Compilation
from compile_paged.debug import page
from compile_paged.debug.artefacts import Artefacts
from compile_paged.report import notices
from compile_paged.report.notices import log
from compile_paged.torch_compat import TracingContext, trace_structured

Folder = str | os.PathLike[str]
Printer = Callable[[torch.fx.GraphModule], str | None]


def publish(done: Compilation, dump_dir: Folder | None, as_mlir: Printer) -> None:
    log.info("%s", done.report.summary())
    is_traced = notices.is_traced()
    if not (dump_dir or is_traced or log.isEnabledFor(logging.DEBUG)):
        return
    artefacts = Artefacts(done)
    log.debug("%s", done.report)
    for kernel in artefacts.kernels.values():
        log.debug("%s on %s:\n%s", kernel.name, kernel.target, kernel.formula())
    if is_traced:
        _trace(artefacts)
    if dump_dir:
        log.info("dumped to %s", _dump(artefacts, dump_dir, as_mlir))


def _trace(artefacts: Artefacts) -> None:
    for path, text in artefacts.files().items():
        stem, suffix = path.replace("/", "_").rsplit(".", 1)
        encoding = "json" if suffix == "json" else "string"
        metadata = {"name": f"compile_paged_{stem}", "encoding": encoding}
        trace_structured("artifact", metadata.copy, payload_fn=text)


@contextlib.contextmanager
def _writing(dump_dir: Folder) -> Iterator[Path]:
    try:
        yield Path(dump_dir).expanduser()
    except OSError as error:
        raise OSError(
            f"backend 'paged' cannot write to {os.fspath(dump_dir)!r} "
            f"(option 'dump_dir', or PAGED_DUMP_DIR): {error.strerror}"
        ) from error


def require_writable(dump_dir: Folder) -> None:
    with _writing(dump_dir) as root:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()


def _function(done: Compilation) -> str:
    """The outermost function that computes something, and is no decorator's wrapper."""
    stacks = (node.meta.get("stack_trace") for node in reversed(done.original.graph.nodes))
    frames = re.findall(r'File "(.*)", line (\d+)', next(filter(None, stacks), ""))
    codes = TracingContext.get_traced_code() or []
    callers = [
        code
        for file, line in frames
        for code in codes
        if code.co_filename == file and any(n == int(line) for *_, n in code.co_lines())
    ]
    own = [code for code in callers if not code.co_flags & inspect.CO_VARARGS]
    return next((code.co_qualname for code in own or codes), "graph").rpartition("<locals>.")[2]


def _dump(artefacts: Artefacts, dump_dir: Folder, as_mlir: Printer) -> Path:
    function = _function(artefacts.done)
    texts = {path: text() for path, text in artefacts.files().items()}
    if artefacts.done.rewritten and (mlir := as_mlir(artefacts.done.rewritten)):
        texts["5_mlir.mlir"] = mlir
    texts["index.html"] = page.render(artefacts, function, list(texts))
    with _writing(dump_dir) as root:
        folder = _claim(root, re.sub(r"[^A-Za-z0-9]+", "_", function).strip("_")[:60])
        for path, text in texts.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(text, encoding="utf-8", errors="backslashreplace")
    return folder


def _claim(root: Path, function: str) -> Path:
    """A new folder. `mkdir` is atomic, so no two compilations get the same one."""
    is_ranked = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = f"rank{torch.distributed.get_rank()}_" if is_ranked else ""
    for number in itertools.count(sum(1 for _ in root.glob(f"{rank}[0-9]*"))):
        folder = root / f"{rank}{number:03}_{function}"
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
