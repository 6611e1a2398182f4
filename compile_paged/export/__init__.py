"""Rewritten graphs for compilers other than Inductor, which cannot call our kernels."""
