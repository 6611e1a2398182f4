"""Small paged attentions for the tests of reports. `# here` marks the line that a report names."""

import inspect
import math

import torch

PAGE, HEADS, DIM = 16, 4, 32


def batch(dtype=torch.float32, dim=DIM):
    q = torch.randn(3, HEADS, 1, dim, dtype=dtype)
    k_cache, v_cache = (torch.randn(20, PAGE, HEADS, dim, dtype=dtype) for _ in range(2))
    return q, k_cache, v_cache, torch.randperm(20)[:15].view(3, 5), torch.tensor([70, 9, 33])


def pages(cache, table):
    return cache[table].flatten(1, 2).transpose(1, 2)


def masked(scores, lens):
    dead = torch.arange(scores.shape[-1]) >= lens[:, None, None, None]
    return scores.masked_fill(dead, -math.inf)


def attend(q, k_cache, v_cache, table, lens):
    scores = masked(q @ pages(k_cache, table).mT / math.sqrt(DIM), lens)
    return scores.softmax(-1) @ pages(v_cache, table)  # here


def sorted_scores(q, k_cache, v_cache, table, lens):
    scores = masked(q @ pages(k_cache, table).mT, lens)
    scores = scores.sort(-1).values  # here
    return scores.softmax(-1) @ pages(v_cache, table)


def step(q, k_cache, v_cache, table, lens):
    """The queries stand in for the new keys and values."""
    slots = table.gather(1, (lens[:, None] - 1) // PAGE)[:, 0], (lens - 1) % PAGE
    k_cache[slots] = q[:, :, 0]  # here
    v_cache[slots] = -q[:, :, 0]
    return attend(q, k_cache, v_cache, table, lens)


class Layers(torch.nn.Module):
    def __init__(self, count):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(DIM, DIM) for _ in range(count))
        for layer in self.layers:
            layer.register_buffer("k_cache", torch.randn(20, PAGE, HEADS, DIM))
            layer.register_buffer("v_cache", torch.randn(20, PAGE, HEADS, DIM))

    def forward(self, x, table, lens):
        for layer in self.layers:
            x = x + step(layer(x), layer.k_cache, layer.v_cache, table, lens)
        return x

    @staticmethod
    def inputs():
        q, _, _, table, lens = batch()
        return q, table, lens


def marked_line(fn):
    lines, first = inspect.getsourcelines(fn)
    (offset,) = (i for i, line in enumerate(lines) if line.rstrip().endswith("# here"))
    return f"{inspect.getfile(fn)}:{first + offset}"
