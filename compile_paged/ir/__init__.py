"""Expressions and specs: the only things that `passes` and `lowering` share."""
