"""Gaudi above the kernels: buckets of shapes, static recipes and HPU Graphs."""
