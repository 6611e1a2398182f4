"""A `torch.compile` backend for paged attention, cache writes, MLA and sparse indexers."""
