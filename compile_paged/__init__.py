"""A `torch.compile` backend for paged attention, cache writes, MLA and sparse indexers."""

from compile_paged.backend import register as _register
from compile_paged.explaining import explain
from compile_paged.report import Match, Miss, Report

__all__ = ["Match", "Miss", "Report", "explain"]

_register()
