"""The fixed parts of the kernels, as Triton functions. A generated kernel imports what it calls."""
