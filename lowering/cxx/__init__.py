"""Expressions as C++, for the `cpu` and `cuda` targets."""
