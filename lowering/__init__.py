"""Targets that turn specs into kernels. Nothing here knows an FX pattern."""
