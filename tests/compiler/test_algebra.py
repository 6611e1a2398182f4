"""The simplifying constructors against brute force.

Each random expression is built twice: by the constructors, and as plain NumPy arithmetic at a few
hundred points. A separate interpreter then evaluates what the constructors made.
"""

import functools
import itertools
import operator
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch

from compile_paged.ir import algebra, codec, expr, scalar, spec
from compile_paged.ir.expr import Expr, const

POINTS, ROUNDS = 300, 200
RELATIONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
PLAIN = {
    **RELATIONS,
    **{"div": np.floor_divide, "mod": np.mod, "min": np.minimum, "max": np.maximum},
    **{"bitand": np.bitwise_and, "bitor": np.bitwise_or, "bitxor": np.bitwise_xor},
    **{"shl": np.left_shift, "shr": np.right_shift, "not": np.logical_not, "where": np.where},
    "prod": lambda *xs: functools.reduce(np.multiply, xs),
    "and": lambda *xs: functools.reduce(np.logical_and, xs),
    "or": lambda *xs: functools.reduce(np.logical_or, xs),
    "pick": lambda member, *options: np.choose(member, options, mode="clip"),
}


class Twin(NamedTuple):
    e: Expr
    values: np.ndarray


def wrap(values, dtype):
    return torch.from_numpy(np.array(values)).to(dtype).long().numpy()


def plus(a, b):
    return Twin(algebra.add(a.e, b.e), a.values + b.values)


def minus(a, b):
    return Twin(algebra.sub(a.e, b.e), a.values - b.values)


def times(a, b):
    return Twin(algebra.mul(a.e, b.e), a.values * b.values)


def divide(a, d):
    return tuple(map(Twin, algebra.divide(a.e, d.e), np.divmod(a.values, d.values)))


def number(value):
    return Twin(const(value), np.full(POINTS, value))


class World:
    """Sizes, variables and loaded integers, with a value for each at every point."""

    def __init__(self, seed):
        self.seed, self.random, self.numpy = seed, random.Random(seed), np.random.default_rng(seed)
        self.values = {}
        self.sizes = [self.size("s", 1, None), self.size("t", 2, None), self.size("u", 1, 4)]
        self.vars = [self.var(name, self.positive()) for name in "ijk"]
        self.loads = [
            self.leaf(expr.load(expr.buffer(name, dtype), expr.ZERO, dtype), low, high)
            for name, dtype, low, high in (
                ("long", torch.int64, -9, 9),
                ("int", torch.int32, -40, 40),
                ("byte", torch.uint8, 0, 255),
            )
        ]
        self.others = [self.size("z", 0, None), self.size("w", None, None)]

    def leaf(self, e, low, high):
        """Half of the points lie at an end of the range, where proofs go wrong."""
        ends = np.where(self.numpy.random(POINTS) < 0.5, low, high)
        inside = self.numpy.integers(low, high, POINTS, endpoint=True)
        self.values[e] = np.where(self.numpy.random(POINTS) < 0.5, ends, inside)
        return Twin(e, self.values[e])

    def size(self, name, least, most):
        return self.leaf(expr.size(name, least, most), -5 if least is None else least, most or 7)

    def var(self, name, extent):
        return self.leaf(expr.var(name, extent.e), 0, extent.values - 1)

    def positive(self):
        """A static extent or divisor."""
        a, b = self.random.choices(self.sizes, k=2)
        n = number(self.random.choice([1, 2, 3, 4, 6, 8, 12, 16]))
        rounded_up = divide(plus(a, number(3)), number(4))[0]
        choices = [n, n, n, n, a, a, times(a, n), times(a, b), plus(a, n), plus(a, b), rounded_up]
        return self.random.choice([*choices, minus(times(a, number(2)), number(1))])

    def divisor(self):
        kind = self.random.random()
        if kind < 0.5:
            return self.extent(self.random.choice(self.vars))
        if kind < 0.6:
            return times(*map(self.extent, self.random.sample(self.vars, 2)))
        return plus(self.random.choice(self.vars), number(1)) if kind < 0.65 else self.positive()

    def extent(self, variable):
        return Twin(variable.e.extent, self.evaluate(variable.e.extent))

    def integer(self, depth=3):
        choose = self.random.choice
        if depth == 0:
            constant = number(self.random.randint(-9, 9))
            return choose([*self.vars * 3, *self.sizes, *self.loads, *self.others, constant])
        a, b = self.integer(depth - 1), self.integer(self.random.randrange(depth))
        low = choose(self.vars)
        match self.random.randrange(14):
            case 0:
                return plus(a, b)
            case 1:
                return minus(a, b)
            case 2:
                return times(a, choose([number(-1), self.integer(0), self.positive()]))
            case 3 | 4:
                return plus(times(a, self.extent(low)), low)
            case 5 | 6 | 7:
                return choose(divide(a, self.divisor()))
            case 8:
                return Twin(algebra.minimum(a.e, b.e), np.minimum(a.values, b.values))
            case 9:
                return Twin(algebra.maximum(a.e, b.e), np.maximum(a.values, b.values))
            case 10:
                c = self.condition(depth - 1)
                return Twin(scalar.where(c.e, a.e, b.e), np.where(c.values, a.values, b.values))
            case 11:
                op = choose(list(scalar.BIT_OPS))
                b = number(choose([0, 1, 3, 6, 7])) if op in ("shl", "shr") else b
                return Twin(scalar.bitwise(op, a.e, b.e), PLAIN[op](a.values, b.values))
            case 12:
                dtype = choose([torch.int8, torch.uint8, torch.int32, torch.int64])
                return Twin(scalar.cast(a.e, dtype), wrap(a.values, dtype))
        return self.near_rejoin(a)

    def near_rejoin(self, x):
        """Digits of `x` put back together, rightly or with one thing changed."""
        d, other = self.divisor(), self.divisor()
        high, low = divide(x, d)
        high = self.random.choice([high, divide(high, other)[1], plus(high, number(1))])
        high = times(high, self.random.choice([d, d, d, other]))
        factor = self.random.choice([number(1), number(-3), self.positive()])
        return plus(times(high, factor), times(low, self.random.choice([factor, number(1)])))

    def condition(self, depth=2):
        if depth == 0 or self.random.random() < 0.5:
            a, b = self.integer(depth), self.integer(self.random.randint(0, depth))
            op = self.random.choice(list(RELATIONS))
            return Twin(scalar.compare(op, a.e, b.e), RELATIONS[op](a.values, b.values))
        a, b, c = (self.condition(depth - 1) for _ in range(3))
        return self.random.choice(
            [
                Twin(scalar.all_of(a.e, b.e), a.values & b.values),
                Twin(scalar.any_of(a.e, b.e), a.values | b.values),
                Twin(scalar.negate(a.e), ~a.values),
                Twin(scalar.where(a.e, b.e, c.e), np.where(a.values, b.values, c.values)),
            ]
        )

    def evaluate(self, root, overrides=()):
        """Also leaves in `rejected` the points at which an `index` node is out of range."""
        known = self.values | dict(overrides)
        self.rejected = np.zeros(POINTS, bool)
        for e in expr.walk(root):
            if e in known or e.op == "buffer":
                continue
            args = [known[a] for a in e.args]
            if e.op == "const":
                known[e] = np.full(POINTS, e.attr)
            elif e.op == "sum":
                known[e] = sum(map(operator.mul, args, e.attr[0]), e.attr[1])
            elif e.op == "cast":
                known[e] = wrap(args[0], e.dtype)
            elif e.op == "index":
                known[e] = np.where((args[0] < 0) & e.attr, args[0] + args[1], args[0])
                self.rejected |= (known[e] < 0) | (known[e] >= args[1])
            else:
                known[e] = PLAIN[e.op](*args)
        return known[root]

    def check(self, twin):
        assert np.array_equal(self.evaluate(twin.e), twin.values), f"seed {self.seed}: {twin.e}"


def worlds():
    return map(World, range(ROUNDS))


def test_integers_keep_their_values():
    for world in worlds():
        for depth in (1, 2, 2, 3, 3, 4):
            world.check(world.integer(depth))


def test_conditions_keep_their_values():
    for world in worlds():
        for depth in (0, 1, 1, 2, 2):
            world.check(world.condition(depth))


def test_ranges_hold_at_every_point():
    for world in worlds():
        for depth in (1, 2, 2, 3):
            x, bound = world.integer(depth), world.divisor()
            low, high = algebra.interval(x.e)
            where = f"seed {world.seed}: {x.e}"
            assert low <= x.values.min() and x.values.max() <= high, where
            # Claims that are false by one are those that an unsound proof lets through.
            for y in (x, minus(bound, x), minus(x, bound), minus(world.integer(1), x)):
                assert not algebra.nonnegative(algebra.sub(y.e, int(y.values.min()) + 1)), where
                assert not algebra.at_most(y.e, int(y.values.max()) - 1), where
            if algebra.within(x.e, bound.e):
                assert ((x.values >= 0) & (x.values < bound.values)).all(), where


def test_polynomials_have_one_form():
    for world in worlds():
        a, b, c = (world.random.choice(world.vars + world.sizes + world.loads) for _ in range(3))
        d = world.positive()
        assert times(plus(a, d), plus(b, c)).e is plus(times(plus(c, b), d), times(a, plus(b, c))).e
        assert minus(plus(a, times(b, d)), times(d, b)).e is a.e


def test_splitting_a_polynomial_loses_nothing():
    for world in worlds():
        x, d, v = world.integer(2), world.positive(), world.vars[0]
        q, r = map(world.evaluate, algebra.split(x.e, d.e))
        assert np.array_equal(q * d.values + r, x.values), world.seed
        slope, rest = map(world.evaluate, algebra.coefficient(x.e, v.e))
        assert np.array_equal(slope * v.values + rest, x.values), world.seed
        inside, outside = algebra.partition(x.e, [v.e])
        assert v.e not in outside.free
        world.check(Twin(algebra.add(inside, outside), x.values))
        if (exact := algebra.quotient(times(x, d).e, d.e)) is not None:
            world.check(Twin(exact, x.values))


def test_reshapes_leave_no_div_or_mod():
    s, t = expr.size("s", 1), expr.size("t", 2)
    for extents in itertools.product([const(3), const(16), s, t, algebra.mul(s, 4)], repeat=3):
        digits = tuple(map(expr.var, "ijk", extents))
        assert algebra.unflatten(algebra.flatten(digits, extents), extents) == digits
        flat = expr.var("n", algebra.mul(*extents))
        assert algebra.flatten(algebra.unflatten(flat, extents), extents) is flat


@pytest.mark.parametrize("wraps", [False, True])
def test_index_rejects_what_eager_rejects(wraps):
    for world in worlds():
        low = world.random.choice(world.vars)
        page = world.extent(low)
        slot = plus(times(world.integer(1), page), low)
        for x, extent in (
            (world.integer(1), world.divisor()),
            (world.integer(2), world.positive()),
            (number(world.random.randint(-5, 5)), world.positive()),
            (slot, times(page, world.positive())),
        ):
            want = np.where((x.values < 0) & wraps, x.values + extent.values, x.values)
            bad = (want < 0) | (want >= extent.values)
            got = world.evaluate(algebra.index(x.e, extent.e, wraps))
            assert np.array_equal(world.rejected, bad), world.seed
            assert np.array_equal(got[~bad], want[~bad]), world.seed


def test_substitution_commutes_with_evaluation():
    for world in worlds():
        for x in (world.integer(3), world.integer(2), world.condition(2)):
            old = world.random.choice(world.vars)
            new = divide(world.integer(1), world.extent(old))[1]
            want = world.evaluate(x.e, {old.e: new.values})
            world.check(Twin(scalar.substitute(x.e, {old.e: new.e}), want))


def test_static_expressions_evaluate_from_sizes():
    for world in worlds():
        a, b = world.positive(), world.positive()
        x = plus(divide(minus(a, times(b, b)), world.positive())[world.seed % 2], a)
        smaller = Twin(algebra.minimum(x.e, b.e), np.minimum(x.values, b.values))
        sizes = {s.e.attr[0]: int(s.values[0]) for s in world.sizes}
        assert scalar.evaluate(smaller.e, sizes) == smaller.values[0], world.seed


def test_pick_selects_its_member():
    for world in worlds():
        member, start, step = world.var("member", number(3)), world.positive(), world.positive()
        last = world.random.choice([plus(start, times(step, number(2))), world.positive()])
        options = [start, plus(start, step), last]
        want = np.choose(member.values, [option.values for option in options])
        world.check(Twin(scalar.pick(member.e, [option.e for option in options]), want))


FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


@pytest.mark.parametrize("source", FLOATS + INTEGERS, ids=str)
def test_a_dropped_cast_changes_no_value(source):
    bits = torch.randint(256, (4096, 8), generator=torch.Generator().manual_seed(0))
    values = bits.to(torch.uint8).view(source).flatten()
    leaf = expr.load(expr.buffer("x", source), expr.ZERO, source)

    def evaluate(e):
        return values if e is leaf else evaluate(e.args[0]).to(e.dtype)

    for first, second in itertools.product(FLOATS + INTEGERS, FLOATS):
        if source.is_floating_point and not first.is_floating_point:
            continue  # out of range, the conversion is undefined
        got = evaluate(scalar.cast(scalar.cast(leaf, first), second))
        want = values.to(first).to(second)
        torch.testing.assert_close(
            got.double(), want.double(), rtol=0, atol=0, equal_nan=True, msg=f"{first}, {second}"
        )


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, torch.bool], ids=str)
def test_constants_convert_as_tensors_do(dtype):
    for value in (0, 1, -1, 127, 300, -129, 2049, 2**24 + 1, 2**40, 0.0, 0.1, 2.5, 99.9):
        e = scalar.cast(const(value), dtype)
        got = torch.tensor(e.attr) if e.op == "const" else torch.tensor(value).to(e.dtype)
        want = torch.tensor(value).to(dtype)
        torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=0, equal_nan=True)


def test_float_comparisons_are_not_negated_across_nan():
    x = expr.slot("x")
    for op in ("lt", "le", "gt", "ge"):
        assert scalar.negate(scalar.compare(op, x, scalar.F0)).op == "not"
    assert scalar.compare("eq", x, x) is not expr.TRUE


def test_codec_gives_back_the_same_nodes():
    floats = [const(x) for x in (-0.0, 0.1, float("inf"), float("-inf"), float("nan"))]
    for world in worlds():
        rows = tuple(v.e for v in world.vars)
        address = algebra.index(world.integer().e, world.positive().e, world.seed % 2 == 0)
        value = scalar.floating("mul", expr.slot("x"), floats[world.seed % len(floats)])
        value = scalar.bitcast(value, torch.float32, torch.int32)
        store = spec.Store(expr.buffer(0, torch.int32), torch.int32, address, value, rows[2:])
        nest = spec.Nest(rows[:2], (store,), valid=world.condition().e)
        array = spec.Array(torch.bfloat16, (world.positive().e,), (expr.ONE,))
        program = spec.Program((spec.Scatter((nest,)),), outputs=(array,), targets=("cpu",))
        assert codec.decode(codec.encode(program)) == program, world.seed
