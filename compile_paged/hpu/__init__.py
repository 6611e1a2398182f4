"""Gaudi above the kernels: buckets of shapes, static recipes, `hpu_backend` and HPU Graphs."""
