"""Short programs with one part drawn from a grammar: a mask, an order of accesses, some views."""

import contextlib
import random

import torch
import torch.nn.functional as F


def _dice(w):
    return random.Random(w.choose("draw", *range(10_000)))


def _condition(dice, depth):
    if depth and dice.random() < 0.75:
        a, b = (_condition(dice, depth - 1) for _ in "ab")
        return f"{'~' * (dice.random() < 0.2)}({a} {dice.choice('&&&|||^')} {b})"
    if dice.random() < 0.15:
        return "mask"
    keys = ("n // 3", "(n + 1) // 4", "n.clamp(max=9)", "n.clamp(min=5)", "n % 8", "(n - starts)")
    key = dice.choice(("n", "n", "n", "n * 2", "n * 3", "-n", *keys))
    limit = dice.choice(("lens", "own", "starts", "own // 2", "(lens - 2 * starts)", "-own", "7"))
    comparison = dice.choice(("<", "<=", ">", ">=", "<", ">=", "==", "!="))
    return f"({key} + {dice.randrange(-3, 4)} {comparison} {limit})"


def predicate(w):
    """Any condition on positions and lengths, over enough requests to meet its edges."""
    dice, width = _dice(w), w.size("pages", (3, 3, 3, 33), (33, 70))
    dim, integer = w.size("head size", (8,), (64, 128)), w.choose("integers", "long", "int")
    w.prepare(f"batch = 12 + size\nn = torch.arange({8 * width})")
    for name in ("k_cache", "v_cache"):
        w.argument(name, f"torch.randn(80, 8, {dim}).to(dtype)")
    w.argument("table", f"torch.randint(80, (batch, {width}))")
    for name in ("lens", "starts"):
        w.argument(name, f"torch.randint(len(n) + 1, (batch, 1, 1)).{integer}()")
    w.argument("mask", "(torch.rand(batch, 3, len(n)) < 0.8) & (n < lens) & (n >= starts // 2)")
    w.argument("q", f"torch.randn(batch, 3, {dim}).to(dtype)")
    w.line("k = k_cache[table].flatten(1, 2)", "v = v_cache[table].flatten(1, 2)")
    w.line("n = torch.arange(k.shape[1], device=q.device)")
    w.line("own = lens - torch.arange(3, device=q.device)[:, None]")
    w.line(f"keep = {_condition(dice, 2)}")
    w.intrude("input changed", "lens.sub_(1)", "mask.zero_()")
    fill = w.choose("fill", "-torch.inf", "-torch.inf", "-1e4")
    w.line(f"scores = (q @ k.mT / {dim}).masked_fill(~keep, {fill})")
    w.line("return scores.softmax(-1) @ v")
    w.expect["attention"] = 1


def sequence(w):
    """Reads, writes and copies in any order, through views that may or may not overlap."""
    dice, gathered = _dice(w), []
    for name in ("a", "b"):
        w.argument(name, "torch.randn(10, 4, 32).to(dtype)")
    w.argument("table", "torch.randint(6, (2 + size, 3))")
    w.argument("slots", "torch.randperm(6)")
    w.argument("rows", "torch.randn(3, 4, 16).to(dtype)")
    w.argument("q", "torch.randn(2 + size, 2, 16).to(dtype) / 4")
    parts = (":6, :, :16", ":6, :, 16:", "4:, :, :16", "1:7, :, :16", "2:8, :, 8:24", ":6, :, ::2")
    views = [f"{dice.choice('ab')}[{dice.choice(parts)}]" for _ in range(3)]
    w.line("results = []")
    for i in range(dice.randrange(3, 8)):
        x, y = dice.choices(views, k=2)
        here, there = dice.choices(("slots[:3]", "slots[3:]", "slots[1:4]"), k=2)
        k, v = dice.choices(gathered or [f"{x}[table].flatten(1, 2)"], k=2)
        changed = dice.choice(("table", "slots", "rows", "q"))
        line = dice.choice(
            (
                *[f"{x}[{here}] = rows * {i + 1}"] * 3,
                *[f"{x}[{here}] = {y}[{there}]"] * 2,
                *[f"pages{i} = {x}[table].flatten(1, 2)"] * 3,
                *[f"results.append((q @ {k}.mT).softmax(-1) @ {v})"] * 3,
                *(f"{x}[1:4] = {y}[:3].clone()", f"rows = {y}[{there}]", f"{x}.neg_()"),
                *(f"results.append({x} + 1)", f"{changed}.copy_({changed}.flip(0))"),
            )
        )
        gathered += [f"pages{i}"] * line.startswith("pages")
        w.line(line)
        w.intrude("input changed", f"{x}.zero_()")
    w.line("return results")


def _rearrangement(dice, x):
    """A statement that takes `x` to another `x`, though eager may refuse it."""
    axis, other = dice.randrange(-x.ndim, x.ndim), dice.randrange(x.ndim)
    n, lead = x.shape[axis], ":, " * (axis % x.ndim)
    i, j = (dice.randrange(-n - 2, n + 2) for _ in "ij")
    small, step = dice.randrange(-3, 4), dice.choice((1, 1, 2, 3))
    part = f"[{lead}{dice.choice((i, i, ''))}:{dice.choice((j, ''))}:{step}]"
    picks = f"(order[:{step + 2}] % {n})"
    subscripts = (dice.choice((":", ":", f"order[:3] % {m} - {m // 2}", "-1")) for m in x.shape)
    word = dice.choice(("uint8", "int16", "int32", "int64"))
    values = (
        *[f"x{part}", f"x[{', '.join(subscripts)}]"] * 3,
        *(f"x.transpose({axis}, {other})", f"x.select({axis}, {i})", f"x.flip({axis})"),
        *(f"x.flatten({other})", f"x.unflatten({axis}, (2, -1))", f"x.roll({i}, {axis})"),
        *(f"x.unfold({axis}, {step + 1}, {step})", f"x.split({step + 1}, {axis})[{small}]"),
        *(f"F.pad(x, ({small}, 2, {step}, -1), value=7)", f"x.repeat_interleave(2, {axis})"),
        *(
            f"x.tril({small})",
            f"x.triu({small})",
            f"x.tile(2, {step})",
            f"x.narrow({axis}, {i}, 2)",
        ),
        *(f"torch.cat([x{part}, -x, x], {axis})", f"torch.stack([x, ~x, x], {axis})"),
        *(f"torch.cat(x.split({step}, {axis})[::-1], {axis})", f"x.index_select({axis}, {picks})"),
        *["x.expand(2, *x.shape)[:, order[:3] % len(x), ..., order[3:6] % x.shape[-1]]"] * 2,
        *(f"x.gather({axis}, x.long() % {n})", f"x.contiguous().view(torch.{word})"),
    )
    updates = (f"x{part} = 5", f"x{part}.neg_()", f"x[{lead}{i}] = x[{lead}0] + 1", "x[x < 0] = 3")
    if dice.random() < 0.2:
        return f"x = x.clone()\n{dice.choice(updates)}"
    return f"x = {dice.choice(values)}"


def rearranged(w):
    """A write of integers, through which every view, join and subscript is followed."""
    dice, word = _dice(w), w.choose("word", "int32", "int16", "uint8")
    x = torch.zeros(5, 4, 8, dtype=getattr(torch, word))
    w.argument("x", f"torch.randint(-(2**31), 2**31, (5, 4, 8)).to(torch.{word})")
    w.argument("order", "torch.randperm(8)")
    for _ in range(dice.randrange(2, 5)):
        line, scope = _rearrangement(dice, x), {"x": x, "order": torch.arange(8), "F": F}
        with contextlib.suppress(RuntimeError, IndexError):
            exec(line, {"torch": torch}, scope)
            if 1 < scope["x"].numel() < 2000:
                x = scope["x"]
                w.line(line)
    w.argument("cache", f"torch.zeros({len(x) + 3}, 1, 1, *{[*x.shape[1:]]}).to({x.dtype})")
    w.argument("slots", "torch.randperm(len(cache))[3:]")
    w.leak("x")
    w.line("cache[slots] = x[:, None, None]", "return None")
