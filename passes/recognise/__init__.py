"""One recogniser for each kind, over lifted expressions."""
