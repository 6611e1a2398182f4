"""Which target really ran each step. A report names only the one that was chosen."""

import functools

import torch

from compile_paged import lowering

_launched = []


@functools.cache
def _count(name):
    target = lowering.target(name)
    build = target.build

    def counting(step, *settings):
        kernel = build(step, *settings)

        def launch(*args):
            before = len(_launched)
            kernel(*args)
            if len(_launched) == before:  # or else it passed the call to another target
                _launched.append((f"{type(step).__name__.lower()} on {name}", step))

        return launch

    target.build = counting


def watch(target, device):
    """From now on, in this process."""
    first = lowering.resolve(target, torch.device(device))
    for name in {first, "reference", "reference" if device == "cpu" else "triton"}:
        _count(name)


def taken():
    """The kind and target of each distinct step that has run since the last call."""
    names = sorted(name for name, _ in set(_launched))
    _launched.clear()
    return names
