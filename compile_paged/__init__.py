"""A `torch.compile` backend for paged attention, cache writes, MLA and sparse indexers."""

from typing import TYPE_CHECKING

from compile_paged.backend import register as _register
from compile_paged.batching import continuous_batching
from compile_paged.export.mlir import export_mlir
from compile_paged.hpu.graphs import hpu_graph
from compile_paged.report.records import GraphBreak, Match, Miss, NotFusedError, Report, VerifyError

if TYPE_CHECKING:
    from compile_paged.explaining import assert_fuses, explain

__all__ = [
    "GraphBreak",
    "Match",
    "Miss",
    "NotFusedError",
    "Report",
    "VerifyError",
    "assert_fuses",
    "continuous_batching",
    "explain",
    "export_mlir",
    "hpu_graph",
]

_register()


def __getattr__(name: str) -> object:
    """These two bring in the passes, which are slow to import."""
    if name not in ("assert_fuses", "explain"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from compile_paged import explaining

    return getattr(explaining, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
