"""Specs as ATen operations whose shapes never depend on data, for a graph compiler to take.

This is not a target: `hpu` and the MLIR export are built on it. Sizes may be ints or SymInts.
"""
