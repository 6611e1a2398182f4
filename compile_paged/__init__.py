"""A `torch.compile` backend for paged attention, cache writes, MLA and sparse indexers."""

from compile_paged.backend import register as _register
from compile_paged.batching import continuous_batching
from compile_paged.explaining import assert_fuses, explain
from compile_paged.export.mlir import export_mlir
from compile_paged.hpu.graphs import hpu_graph
from compile_paged.report.records import GraphBreak, Match, Miss, NotFusedError, Report, VerifyError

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
