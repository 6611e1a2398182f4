"""Seeded mixtures of simple parts: masks as boolean formulas, and statements in any order."""

import random

import harness
import pytest
import quick
import torch

from compile_paged.ir import spec
from compile_paged.lowering.reference import steps

ROUNDS = range(16)  # of 12 programs each

EDGES = ("lens", "starts", "lens - rows", "starts + rows", "7", "lens // 2", "4 * (starts // 4)")
POSITIONS = ("keys", "keys", "keys // 4", "2 * keys - 9", "19 - keys", "keys.clamp(max=11)")
POSITIONS += ("keys.clamp(min=6)", "keys % 3", "(keys - starts).abs()", "keys.where(keys < 9, 0)")
FLAGS = ("flag", "rows > 0", "keys % 2 == 0", "seen")


def formula(draw, depth):
    if depth == 0 or draw.random() < 0.15:
        if draw.random() < 0.35:
            return f"({draw.choice(FLAGS)})"
        order = draw.choice(["<", "<=", ">", ">=", "<", ">=", "==", "!="])
        return f"({draw.choice(POSITIONS)} {order} {draw.choice(EDGES)})"
    forms = ["({} & {})", "({} | {})"] * 3 + ["(~{})", "({} ^ {})", "torch.where({}, {}, {})"]
    return draw.choice(forms).format(*(formula(draw, depth - 1) for _ in range(3)))


@pytest.mark.parametrize("seed", ROUNDS)
def test_a_mask_of_any_formula(seed):
    draw = random.Random(seed)
    q, cache = torch.randn(6, 3, 16) / 2, torch.randn(30, 4, 16)
    lens, starts = torch.tensor([[20, 1, 9, 0, 14, 5], [3, 0, 9, 12, 17, -2]]).view(2, 6, 1, 1)
    flag, seen = torch.tensor([1, 0, 0, 1, 0, 1]).view(6, 1, 1) > 0, torch.rand(6, 1, 20) < 0.5
    for _ in range(12):
        text = formula(draw, draw.choice([1, 2, 2, 3]))

        def fn(q, cache, table, lens, starts, flag, seen, text=text):
            keys, rows = torch.arange(20), torch.arange(3)[:, None]
            live, pages = eval(text, globals(), locals()), cache[table].flatten(1, 2)
            return torch.where(live, q @ pages.mT, -torch.inf).softmax(-1) @ pages

        print(text)
        given = [x.clone() for x in (torch.randperm(30).view(6, 5), lens, starts, flag, seen)]
        is_fused = quick.kinds(fn, q, cache, *given) == ["attention"]
        assert is_fused or fn(q, cache, *given).isnan().all(), "only a mask that is never true"


STATEMENTS = (
    "{a}[{i}] = {x}",
    "{a}[{i}] = {x} * 2",
    "{a}[{i}, 1] = {x}[:, 0]",
    "{a}[{i}] = {b}[{j}]",
    "{a}[{i}] = {b}[{j}]",
    "{a}[2:5] = {b}[{j}]",
    "{x} = {b}[{j}]",
    "{x} = {b}[{j}]",
    "{x}.mul_(2)",
    "{x} = {x} + 1",
    "{i}.copy_({j}.flip(0))",
    "{a}.neg_()",
    "old = {a}[table]",
    "old = {a}[table]; {a}[{i}] = {x}",
    "results.append(attend({x}, old))",
    "results.append(attend({x}, old))",
    "results.append(attend({x}, {a}[table]))",
    "{x} = attend({x}, {a}[table])",
)


def attend(q, pages):
    keys = pages.flatten(1, 2)
    return (q @ keys.mT / 8).softmax(-1) @ keys


@pytest.fixture
def nests_in_any_order(monkeypatch):
    """`reference` makes all of a step's reads first, which no kernel does."""
    whole = steps._scatter

    def scatter(step, grid):
        for nest in reversed(step.nests):
            whole(spec.Scatter((nest,)), grid)

    monkeypatch.setattr(steps, "_scatter", scatter)


@pytest.mark.parametrize("seed", ROUNDS)
def test_statements_take_effect_in_order(seed, nests_in_any_order):
    draw, kinds = random.Random(seed), set()
    choices = {"a": "kv", "b": "kv", "i": "st", "j": "st", "x": "xy"}
    for _ in range(12):
        lines = [
            line.format(**{name: draw.choice(x) for name, x in choices.items()})
            for line in draw.choices(STATEMENTS, k=draw.randint(2, 6))
        ]
        text = "; ".join(["old = k[table]", *lines, "results.append(attend(y, old))"])

        def fn(k, v, s, t, x, y, table, text=text):
            names = {"results": []} | locals()
            exec(text, globals(), names)
            return names["results"]

        print(text)
        caches, new = ([torch.randn(n, 4, 16) for _ in range(2)] for n in (7, 3))
        slots = [torch.randperm(7)[:3].clone() for _ in range(2)]
        kinds.update(
            harness.kinds(quick.check(fn, *caches, *slots, *new, torch.randint(7, (3, 4))))
        )
    assert {"attention", "cache_write"} <= kinds
