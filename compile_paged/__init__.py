"""A `torch.compile` backend for paged attention, cache writes, MLA and sparse indexers."""

from compile_paged.backend import register as _register
from compile_paged.explaining import assert_fuses, explain
from compile_paged.report import GraphBreak, Match, Miss, NotFusedError, Report, VerifyError

__all__ = [
    "GraphBreak",
    "Match",
    "Miss",
    "NotFusedError",
    "Report",
    "VerifyError",
    "assert_fuses",
    "explain",
]

_register()
