"""Tensors as scalar expressions of their indices. Importing the rule modules fills the table."""

from compile_paged.passes.lift import decomposed, gathers, joins, pointwise, reductions, views
from compile_paged.passes.lift.lifter import Lifter

__all__ = ["Lifter", "decomposed", "gathers", "joins", "pointwise", "reductions", "views"]
