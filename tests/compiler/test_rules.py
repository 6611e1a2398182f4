"""Each rule of the algebra at its edge: a case that it takes, and a near miss that it must not."""

import functools
import itertools
import math
import operator

import pytest
import torch

from compile_paged.ir import algebra, expr, scalar, spec, unify
from compile_paged.ir.algebra import FAR, MOST_ELEMENTS, add, div, mod, mul, sub
from compile_paged.ir.expr import FALSE, FLOAT, INT, ZERO, Axis, const, make, size, var
from compile_paged.ir.operations import Op
from compile_paged.ir.saturate import saturated, without_overflow
from compile_paged.ir.scalar import F0, F1, floating, where
from compile_paged.lowering.reference.grid import Grid
from compile_paged.passes.lift import digits, factors, integers, pieces

BF16, F16, I32, E4M3 = torch.bfloat16, torch.float16, torch.int32, torch.float8_e4m3fn
LOW, TOP = -(2**63), 2**63 - 1
POINT = var("point", size(0))
FLAG = expr.load(expr.buffer(9, torch.bool), POINT, torch.bool)


def loaded(dtype, slot=0, at=POINT):
    return expr.load(expr.buffer(slot, dtype), at, dtype)


def computed(e, *tensors, over=(POINT,)):
    """`e` as a target computes it."""
    sizes = [len(x) for x in tensors[:1]]
    return Grid(tensors, sizes, torch.device("cpu")).over(*over)(e)


RANGES = [(-9, -4), (-5, 0), (-4, 3), (-1, 8), (0, 0), (0, 7), (1, 1), (2, 5), (3, 16)]


@pytest.mark.parametrize("op", [op for op in Op if op.definition.fold and op.definition.range])
def test_the_range_of_an_operation_holds_its_values(op):
    least = {Op.DIV: 1, Op.MOD: 1, Op.SHL: 0, Op.SHR: 0}.get(op, -math.inf)
    for first, second in itertools.product(RANGES, (r for r in RANGES if r[0] >= least)):
        args = [FLAG] * (op == Op.WHERE) + [size("a", *first), size("b", *second)]
        points = [(0, 1)] * (op == Op.WHERE) + [range(a, b + 1) for a, b in (first, second)]
        values = [op.definition.fold(*x) for x in itertools.product(*points)]
        low, high = algebra.interval(make(op, INT, tuple(args)))
        assert low <= min(values) and max(values) <= high, (first, second)
        if op not in (Op.MOD, Op.BITAND, Op.BITOR, Op.BITXOR):
            assert (low, high) == (min(values), max(values)), (first, second)


N, WORD, LONG = size("n"), loaded(I32), loaded(INT)
BYTE, INDEX = loaded(torch.uint8), var("i", N)


@pytest.mark.parametrize(
    ("e", "interval", "span"),
    [
        (var("i", const(5)), (0, 4), (0, 4)),
        (INDEX, (0, math.inf), (0, MOST_ELEMENTS - 1)),
        (algebra.index(LONG, const(7), True), (0, 6), (0, 6)),
        (mul(INDEX, N), (0, math.inf), (0, MOST_ELEMENTS)),
        (mul(INDEX, var("j", N)), (0, math.inf), (0, (MOST_ELEMENTS - 1) ** 2)),
        (mul(BYTE, N), (0, math.inf), (0, 255 * MOST_ELEMENTS)),
        (size("limit", LOW, TOP), (LOW, TOP), (LOW, TOP)),
        (size("offset", None), (-math.inf, math.inf), (-MOST_ELEMENTS, MOST_ELEMENTS)),
        (LONG, (-math.inf, math.inf), (LOW, TOP)),
        (sub(3, mul(BYTE, 2)), (-507, 3), (-507, 3)),
        (div(sub(BYTE, 9), size("d", 1)), (-9, 246), (-9, 246)),
        (make(Op.DIV, INT, (const(-3), size("d", 4))), (-1, -1), (-1, -1)),
        (make(Op.DIV, INT, (const(9), size("d", 4))), (0, 2), (0, 2)),
        (make(Op.BITOR, INT, (LONG, BYTE)), (-math.inf, math.inf), (LOW, TOP)),
        (make(Op.BITAND, INT, (LONG, BYTE)), (0, 255), (0, 255)),
        (make(Op.SHL, INT, (const(1), BYTE)), (1, 2**63), (1, 2**63)),
        (scalar.pick(mod(BYTE, 3), [const(4), const(-2), const(9)]), (-2, 9), (-2, 9)),
        (scalar.reduce("max", POINT, sub(BYTE, 1)), (-1, 254), (-1, 254)),
    ],
    ids=str,
)
def test_ranges(e, interval, span):
    assert (algebra.interval(e), algebra.span(e)) == (interval, span)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, I32, INT], ids=str)
def test_a_cast_goes_only_where_both_ends_fit(dtype):
    low, top = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    for ends, fits in (((low, top), True), ((low - 1, top), False), ((low, top + 1), False)):
        e = size("x", *ends)
        assert (scalar.cast(e, dtype) is e) == algebra.fits(e, dtype) == fits
    assert [scalar.wrapped(x, dtype) for x in (low - 1, low, top, top + 1)] == [top, low, top, low]
    assert scalar.evaluate(scalar.cast(size(0, None, 2**70), dtype), [top + 2]) == low + 1


def test_large_terms_are_told_from_those_that_may_be_added():
    def up_to(n, name="x"):
        return size(name, 0, n)

    assert algebra.magnitude(add(mul(size("x", -9, 2), -3), up_to(4, "y"), -5)) == 36
    assert not algebra.far_terms(up_to(FAR)) and algebra.far_terms(size("x", -FAR - 1, 0))
    assert algebra.far_terms(add(mul(up_to(FAR), 2), BYTE, TOP)) == {(up_to(FAR),): 2}
    safe = [add(WORD, 2**61), add(LONG, FAR // 4), mul(LONG, 2**16), sub(LONG, WORD)]
    unsafe = [add(WORD, 2**62), add(LONG, FAR), mul(LONG, 2**17), mul(LONG, BYTE), sub(LONG, FAR)]
    assert all(map(algebra.saturates, safe)) and not any(map(algebra.saturates, unsafe))
    near = sub(size("x", 2**62, TOP), size("y", 2**62, TOP))  # it fits, but not once regrouped
    assert scalar.cast(near, INT).op == Op.CAST


ENDS = [LOW, LOW + 1, -FAR * 3, -FAR // 9, -5, -1, 0, 1, 5, FAR // 9, FAR * 3, TOP - 1, TOP]


@pytest.mark.parametrize("factor", [1, -1, 16, -4096])
def test_the_sign_of_a_sum_survives_saturation(factor):
    def valid(p):
        (nest,) = saturated(spec.Scatter((spec.Nest((), (), scalar.compare("ge", p, ZERO)),))).nests
        return computed(nest.valid, torch.tensor(ENDS)).tolist()

    for c in (-9, 9, FAR // 4, -FAR // 4):
        p = add(mul(LONG, factor), c)
        assert valid(p) == [x * factor + c >= 0 for x in ENDS]
        assert valid(algebra.minimum(p, 3)) == valid(algebra.maximum(p, -3)) == valid(p)
        assert valid(div(p, 7)) == valid(where(scalar.compare("ne", LONG, const(2)), p, ZERO))
        assert valid(div(p, 7)) == valid(p)


def test_only_wide_sums_and_rare_tests_are_taken_not_to_overflow():
    total, less = add(WORD, 1), functools.partial(scalar.compare_as_given, "lt")
    assert without_overflow(scalar.cast(total, I32)) is total
    assert without_overflow(less(const(2**30), LONG)) is FALSE
    assert without_overflow(less(LONG, const(-(2**30)))) is FALSE
    kept = [scalar.cast(total, t) for t in (torch.int16, FLOAT)] + [scalar.cast(loaded(FLOAT), I32)]
    kept += [less(LONG, const(2**30)), less(const(2**20), LONG), less(LONG, WORD)]
    assert list(map(without_overflow, kept)) == kept
    assert not integers.margin(less(add(INDEX, TOP), LONG))


def test_divisors_are_joined_only_while_their_product_fits():
    big, x = 2**33, torch.tensor(ENDS)
    for e, want in (
        (div(div(LONG, big), big), x // big // big),
        (add(mul(mod(div(LONG, big), big), big), mod(LONG, big)), x // big % big * big + x % big),
        (div(sub(mod(LONG, 7), 3), TOP), (x % 7 - 3) // TOP),
        (mod(sub(div(LONG, 4), 1), TOP), (x // 4 - 1) % TOP),
    ):
        assert torch.equal(computed(e, x), want), e


@pytest.mark.parametrize("op", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_a_comparison_is_decided_only_if_all_values_agree(op):
    for first, second in itertools.product([(0, 3), (3, 5), (4, 4), (4, 6), (3, 3)], repeat=2):
        pairs = list(itertools.product(*(range(a, b + 1) for a, b in (first, second))))
        a, b = (const(r[0]) if r[0] == r[1] else size(i, *r) for i, r in enumerate((first, second)))
        for compare in (scalar.compare, scalar.compare_as_given):
            for e, test in (
                (compare(op, a, b), bool),
                (scalar.negate(compare(op, a, b)), operator.not_),
            ):
                got = [bool(scalar.evaluate(e, pair)) for pair in pairs]
                assert got == [test(getattr(operator, op)(*pair)) for pair in pairs], e


@pytest.mark.parametrize("op", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_extreme_integers_are_compared_without_a_difference(op):
    x, y = torch.cartesian_prod(torch.tensor(ENDS), torch.tensor(ENDS)).T.contiguous()
    other, relation = loaded(INT, 1), getattr(operator, op)
    compared = integers.compare(op, LONG, other)
    cases = [(compared, relation(x, y))]
    cases += [(scalar.substitute(compared, {other: const(c)}), relation(x, c)) for c in ENDS]
    cases += [(scalar.substitute(compared, {other: loaded(INT, 2)}), relation(x, -y))]
    cases += [(integers.compare(op, const(c), LONG), relation(c, x)) for c in ENDS]
    for e, want in cases:
        (nest,) = saturated(spec.Scatter((spec.Nest((), (), e),))).nests
        assert torch.equal(computed(nest.valid, x, y, -y).expand_as(want), want), e


def test_a_choice_of_constants_is_compared_arm_by_arm():
    chosen = where(FLAG, const(1.0), const(math.nan))
    assert scalar.compare("lt", chosen, const(2.0)) is FLAG
    assert scalar.compare("lt", const(2.0), chosen) is FALSE
    assert scalar.compare("ne", chosen, F1) is scalar.negate(FLAG)


@pytest.mark.parametrize("op", scalar.BIT_OPS)
def test_bit_operations_with_a_constant(op):
    values, shifts = torch.tensor(ENDS), (0, 1, 31, 62, 63)
    masks = (0, 1, 2, 6, 7, 8, -1, -2, -8, 2**62 - 1, 2**62, TOP)
    for c in shifts if op in (Op.SHL, Op.SHR) else masks:
        e = scalar.cast(scalar.bitwise(op, LONG, const(c)), INT)
        assert torch.equal(computed(e, values).expand(len(ENDS)), op.definition.fold(values, c)), c
        e = scalar.bitwise(op, const(c), mod(LONG, 4))
        assert torch.equal(computed(e, values).expand(len(ENDS)), op.definition.fold(c, values % 4))


FLOATS = [FLOAT, F16, BF16, E4M3, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
INTEGERS = [torch.uint8, torch.int8, torch.int16, I32, INT]


def test_a_type_holds_another_only_if_every_value_survives():
    bits = torch.randint(256, (4096, 8)).to(torch.uint8)
    for narrow, wide in itertools.product([*FLOATS, *INTEGERS, torch.bool], repeat=2):
        values = bits.view(narrow).flatten()[:4096] if narrow != torch.bool else bits[:, 0] > 127
        before, after = values.double(), values.to(wide).double()
        survives = bool(((before == after) | (before.isnan() & after.isnan())).all())
        assert expr.holds(wide, narrow) == survives, (narrow, wide)


@pytest.mark.parametrize(
    ("e", "types"),
    [
        (const(0.5), {FLOAT, F16, BF16, E4M3}),
        (const(257.0), {FLOAT, F16}),
        (const(2.0**20), {FLOAT, BF16}),
        (const(math.nan), {FLOAT, F16, BF16, E4M3}),
        (scalar.cast(BYTE, FLOAT), {FLOAT, F16, BF16}),
        (scalar.cast(loaded(torch.int16), FLOAT), {FLOAT}),
        (scalar.cast(loaded(FLOAT), F16), {FLOAT, F16}),
        (scalar.cast(loaded(F16), BF16), {FLOAT, BF16}),
        (where(FLAG, loaded(F16), loaded(BF16)), {FLOAT}),
        (where(FLAG, const(257.0), loaded(E4M3)), {FLOAT, F16}),
        (where(FLAG, loaded(E4M3), loaded(BF16)), {FLOAT, BF16}),
        (floating(Op.MAX, loaded(BF16), const(257.0)), {FLOAT}),
        (floating(Op.MIN, loaded(BF16), F1), {FLOAT, BF16}),
        (floating(Op.NEG, floating(Op.ABS, loaded(F16))), {FLOAT, F16}),
        (floating(Op.ADD, loaded(F16), loaded(F16)), {FLOAT}),
        (scalar.reduce("max", POINT, loaded(F16)), {FLOAT, F16}),
    ],
)
def test_the_types_that_a_value_is_exact_in(e, types):
    assert {t for t in (FLOAT, F16, BF16, E4M3) if expr.exact_in(e, t)} == types


def test_float_identities_keep_every_bit():
    values = torch.tensor([-0.0, 0.0, 3.0, -0.25, torch.inf, torch.nan])
    binary = [op for op in Op if op.definition.signature.endswith("float float -> float")]
    for op, c in itertools.product(set(binary) - {Op.WHERE}, (0.0, -0.0, 1.0, -1.0, 2.0)):
        for order in (1, -1):
            got = computed(floating(op, *(loaded(FLOAT), const(c))[::order]), values)
            want = op.definition.meaning(*(values, torch.tensor(c))[::order])
            torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
            if op not in (Op.MIN, Op.MAX):
                assert torch.equal(got.nan_to_num().signbit(), want.nan_to_num().signbit())
    assert floating(Op.NEG, loaded(torch.float8_e8m0fnu)).dtype == FLOAT  # which has no sign


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_a_float_constant_is_truncated_unless_that_is_unspecified(dtype):
    for value in (2.9, -2.9, 127.9, -0.0):
        assert scalar.cast(const(value), dtype).attr == torch.tensor(value).to(dtype)
    assert all(scalar.cast(const(x), dtype).op == Op.CAST for x in (1e30, -1e30, math.nan))


def test_bits_are_those_of_the_stated_type():
    half, wide = torch.randn(8).half(), torch.randn(8)
    choice, chosen = scalar.compare("lt", loaded(F16), F0), half < 0
    for e, source, dtype, want in [
        (loaded(F16), FLOAT, I32, half.float()),
        (
            scalar.bitcast(floating(Op.ABS, loaded(F16)), F16, BF16),
            FLOAT,
            I32,
            half.abs().view(BF16).float(),
        ),
        (
            scalar.bitcast(floating(Op.ABS, loaded(F16)), F16, BF16),
            BF16,
            torch.int16,
            half.abs().view(BF16),
        ),
        (
            where(choice, loaded(F16), loaded(FLOAT, 1)),
            FLOAT,
            I32,
            half.float().where(chosen, wide),
        ),
        (where(choice, F0, loaded(F16)), F16, torch.int16, half.masked_fill(chosen, 0)),
        (where(choice, const(-0.0), loaded(F16)), F16, torch.int16, half.masked_fill(chosen, -0.0)),
    ]:
        got = computed(scalar.bitcast(e, source, dtype), half, wide)
        assert torch.equal(got, want.view(dtype).long()), e


def test_a_pick_is_arithmetic_only_if_every_option_agrees():
    member = var("member", const(7))
    for gaps in itertools.product((1, 5, 9), repeat=6):
        options = list(itertools.accumulate(gaps, initial=3))
        e = scalar.pick(member, list(map(const, options)))
        assert computed(e, over=[member]).tolist() == options


def test_a_reduction_binds_its_variable():
    row = var("row", const(3))
    e = scalar.reduce("min", POINT, loaded(FLOAT, at=add(POINT, row)))
    assert e.free == {row} and not e.static
    moved = scalar.substitute(e, {row: ZERO})
    assert computed(moved, torch.tensor([3.0, 1.0, 2.0]), over=()) == 1
    assert scalar.reduce("max", row, LONG) is LONG


def test_an_address_is_taken_apart_into_strides():
    address = add(mul(INDEX, N, 6), mul(INDEX, 4), mul(WORD, N, 2), mul(N, 8))
    want = {INDEX: add(mul(N, 6), 4), WORD: mul(N, 2), expr.ONE: mul(N, 8)}
    assert algebra.strides(address) == want
    assert algebra.common_stride([address]) is const(2)
    assert algebra.common_stride([mul(INDEX, N, N, 6), mul(INDEX, N, 9)]) is mul(N, 3)
    assert algebra.positive([const(1), add(N, 1)]) and not algebra.positive([const(1), N])
    assert algebra.quotient(ZERO, ZERO) is None


def test_specs_are_joined_only_if_each_can_be_recovered():
    def read(name="a", dtype=F16, stride=4, offset=0, page=16, wraps=True, **other):
        row = var("r", const(other.get("rows", 5)), Axis.ROW)
        column = var("c", const(other.get("columns", 4)), Axis.COLUMN)
        entry = expr.load(expr.buffer("table", I32), div(row, page // 8), I32)
        address = add(mul(algebra.index(entry, const(9), wraps), stride), column, offset)
        value = expr.load(expr.buffer(name, dtype), address, dtype)
        value = floating(other.get("op", Op.MUL), value, const(other.get("scale", 2.0)))
        return spec.Nest(
            (row,), (spec.Store(expr.buffer(0, F16), other.get("stored", F16), row, value),)
        )

    alike = [read(), read("b"), read(stride=12), read(offset=6), read(rows=7), read(offset=-9)]
    unlike = [read(dtype=BF16), read(page=32), read(wraps=False), read(columns=5), read(name=1)]
    unlike += [read(op=Op.ADD), read(scale=3.0), read(stored=BF16), read(stride=1)]
    assert len(set(map(unify.outline, alike))) == 1
    assert len(set(map(unify.outline, [alike[0], *unlike]))) == len(unlike) + 1
    choices = {}

    def choose(options):
        name = len(choices)
        e = expr.buffer(("option", name), F16) if options[0].op == Op.BUFFER else size(name, None)
        choices[e] = options
        return e

    joined = unify.unify(alike, choose, lambda variables: choose([v.extent for v in variables]))
    for i, own in enumerate(alike):
        back = scalar.transform({e: options[i] for e, options in choices.items()}.get)
        assert spec.map_expressions(joined, back) == own


def test_an_index_space_is_cut_without_gaps_or_overlaps():
    def lift(index):
        (i,) = index
        seams = scalar.compare("lt", mod(i, 6), const(2)), scalar.compare("ge", mod(i, 6), const(5))
        return [div(i, 6), *seams, div(i, 5)]

    points, parts = [], digits.cut(digits.fresh([const(24)]), lift)
    for (i,) in parts:
        assert {e.op for e in lift((i,))[1:3]} == {Op.CONST}
        points += computed(i, over=digits.variables(i)).flatten().tolist()
    assert sorted(points) == list(range(24)) and len(parts) == 3
    v = var("v", const(12))
    assert not digits.splits([div(v, 5), div(v, 12), div(add(mul(v, 2), 1), 5)], [v])
    assert [
        x.extent.attr
        for x in digits.variables(digits.splits([make(Op.DIV, INT, (mul(v, 2), const(8)))], [v])[v])
    ] == [3, 4]
    tests = [make(Op.GE, torch.bool, (sub(v, n), ZERO)) for n in (0, 1, 11, 12)]
    assert digits.seams([*tests, scalar.compare("lt", mul(v, 2), const(7))], v) == [1, 11]


def test_a_choice_between_pieces_gives_the_chosen_one():
    entry, shifted = (loaded(INT, 2, add(POINT, i)) for i in range(2))
    places = [POINT, add(POINT, 1), mul(POINT, 2), div(POINT, 2), div(POINT, 3), mod(POINT, 3)]
    places += [
        add(mul(algebra.index(x, const(n), True), k), 1)
        for x, n, k in ((entry, 4, 2), (shifted, 4, 2), (shifted, 5, 2), (entry, 4, 3))
    ]
    x, y, z = loaded(FLOAT), loaded(FLOAT, at=add(POINT, 1)), loaded(FLOAT, 1)
    options = [*(loaded(FLOAT, at=at) for at in places), z]
    for a in (x, y, z):
        kept = scalar.compare("gt", a, F0)
        options += [where(kept, a, F1), where(kept, a, F0), where(kept, a, z), scalar.cast(a, F16)]
        options += [floating(op, a, b) for op in (Op.MUL, Op.ADD) for b in (z, const(3.0))]
        options += [scalar.cast(floating(Op.MUL, a, z), F16), scalar.cast(a, BF16)]
    tensors = torch.randn(16), torch.randn(16), torch.tensor([3, -1, 0, -4, 2, 1, -2, 3])
    grid, first = (
        Grid(tensors, [7], torch.device("cpu")).over(POINT),
        scalar.compare("lt", POINT, const(3)),
    )
    for a, b in itertools.product(options, repeat=2):
        chosen = pieces.choice(first, a, b)
        assert torch.equal(grid(chosen), grid(a).where(grid(first), grid(b))), (a, b)
        assert len(expr.find(Op.LOAD, chosen)) == 1 or not {a, b} <= {x, y}


def test_factors_multiply_to_what_they_came_from():
    a, b, c = (loaded(FLOAT, i, POINT if i == 0 else ZERO) for i in range(3))
    times, over = (functools.partial(floating, op) for op in (Op.MUL, Op.TRUEDIV))
    whole = scalar.cast(scalar.cast(times(a, b), I32), FLOAT)
    tensors = torch.randn(6) * 9, torch.tensor([1.7]), torch.tensor([-2.3])
    for e in (
        over(times(a, const(3.0)), times(b, floating(Op.NEG, c))),
        over(b, over(c, a)),
        times(over(F1, a), floating(Op.NEG, times(a, a))),
        times(floating(Op.ADD, a, b), c),
        times(whole, c),
        scalar.cast(times(a, b), torch.float8_e5m2),
        scalar.cast(times(a, b), BF16),
    ):
        inner, outer = factors.hoist([e], [POINT])
        assert all(f.free for f in inner) and not any(f.free for f in outer)
        got = computed(factors.product(inner + outer), *tensors)
        torch.testing.assert_close(got, computed(e, *tensors))
    code = scalar.cast(BYTE, FLOAT)
    assert factors.hoist([scalar.cast(times(code, b), BF16)], [POINT]) == ([code], [b])
    product = scalar.cast(times(times(code, code), b), BF16)
    assert factors.hoist([product], [POINT]) == ([product], [])


def test_only_roundings_to_sixteen_bits_are_dropped():
    x, other = expr.slot("x"), scalar.cast(loaded(FLOAT), BF16)
    plain = floating(Op.MUL, x, other)
    for dropped in (scalar.cast(plain, F16), scalar.cast(floating(Op.ADD, plain, F0), BF16)):
        assert factors.without_roundings(dropped, [x]) is plain
    whole = scalar.cast(scalar.cast(x, I32), BF16)
    for kept in (scalar.cast(x, E4M3), whole, floating(Op.ADD, x, F1), floating(Op.MAX, x, F0)):
        assert factors.without_roundings(kept, [x]) is kept is factors.unrounded(kept)


@pytest.mark.parametrize(
    ("types", "common"),
    [((F16, BF16), FLOAT), ((E4M3, F16), F16), ((E4M3, E4M3), E4M3), ((BF16, FLOAT), FLOAT)],
)
def test_operands_are_narrowed_only_exactly(types, common):
    assert factors.operand_type([loaded(t) for t in types]) == common


def test_a_slot_is_checked_by_its_page_only_if_its_arithmetic_is_modest():
    offset, pool = var("offset", const(16)), const(2**24)

    def is_exact(e):
        return not expr.find(Op.CAST, integers.subscript(scalar.cast(e, I32), pool, True))

    assert all(map(is_exact, [add(mul(WORD, 2**16), offset), sub(WORD, 1), add(WORD, 2**30)]))
    wrapping = [add(mul(WORD, 2**16 + 1), offset), mul(WORD, 2), add(WORD, 2**30 + 1), add(LONG, 1)]
    wrapping += [sub(WORD, 2**30 + 1), add(mul(WORD, loaded(I32, 1)), offset), mul(offset, 2**28)]
    assert not any(map(is_exact, [*wrapping, add(mul(INDEX, 4097), N), mul(INDEX, INDEX)]))
    assert is_exact(mul(INDEX, 4096))
    assert integers.is_length(mul(N, 4096)) and not integers.is_length(size("limit", LOW, TOP))
    assert not any(map(integers.is_length, [mul(N, 4097), INDEX, const(3), add(N, 2**31)]))
