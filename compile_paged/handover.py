"""Give a graph to the compiler that takes care of everything we did not fuse."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from compile_paged import inductor
from compile_paged.options import Options


def runner(
    gm: GraphModule,
    inputs: Sequence[Any],
    device: torch.device,
    options: Options,
    *,
    rewritten: bool,
    optimise: bool,
) -> Callable[..., Any]:
    """Without `optimise`, the graph runs op by op."""
    if not rewritten:
        return inductor.compile_original(gm, inputs, options.inductor) if optimise else gm.forward
    if optimise:
        return inductor.compile_rewritten(gm, inputs, options.inductor)
    return inductor.without_autocast(gm.forward)
