"""Integer index arithmetic: polynomials with range-aware div, mod, min, max and checked indices."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import torch

from compile_paged.ir.expr import BOOL, INT, ONE, ZERO, Expr, const, make, size
from compile_paged.ir.operations import Interval, Op

Monomial = tuple[Expr, ...]
Poly = dict[Monomial, int]
MOST_ELEMENTS = 2**40  # of one tensor, and so the most that an extent or a stride can be
FAR = 2**58  # beyond any position, and yet several such numbers can be added
_SMALL = {n: const(n) for n in range(-8, 9)}


def lift(x: Expr | int) -> Expr:
    return x if isinstance(x, Expr) else _SMALL.get(x) or const(x)


# Polynomials


def terms(e: Expr) -> Poly:
    """`e` as coefficients of products of atoms; the constant is under `()`."""
    if e.op == Op.CONST:
        return {(): e.attr} if e.attr else {}
    if e.op != Op.SUM:
        return {_factors(e): 1}
    coefficients, constant = e.attr
    poly = {_factors(t): c for t, c in zip(e.args, coefficients, strict=True)}
    return poly | {(): constant} if constant else poly


def _factors(e: Expr) -> Monomial:
    return e.args if e.op == Op.PROD else (e,)


def _sorted(atoms: Iterable[Expr]) -> Monomial:
    return tuple(sorted(atoms, key=lambda a: a.order))


def from_terms(poly: Poly) -> Expr:
    constant = poly.get((), 0)
    parts = [
        (m[0] if len(m) == 1 else make(Op.PROD, INT, m), c) for m, c in poly.items() if m and c
    ]
    if not parts:
        return lift(constant)
    if len(parts) == 1 and parts[0][1] == 1 and not constant:
        return parts[0][0]
    parts.sort(key=lambda part: part[0].order)
    return make(Op.SUM, INT, tuple(t for t, _ in parts), (tuple(c for _, c in parts), constant))


def _plus(a: Poly, b: Poly, sign: int = 1) -> Poly:
    out = dict(a)
    for m, c in b.items():
        if total := out.get(m, 0) + sign * c:
            out[m] = total
        else:
            out.pop(m, None)
    return out


def _times(a: Poly, b: Poly) -> Poly:
    out: Poly = {}
    for m, c in a.items():
        for n, d in b.items():
            key = _sorted(m + n) if m and n else m or n
            out[key] = out.get(key, 0) + c * d
    return {m: c for m, c in out.items() if c}


def add(*parts: Expr | int) -> Expr:
    poly: Poly = {}
    for part in parts:
        poly = _plus(poly, terms(lift(part)))
    return from_terms(_rejoin(poly))


def mul(*parts: Expr | int) -> Expr:
    poly: Poly = {(): 1}
    for part in parts:
        poly = _times(poly, terms(lift(part)))
    return from_terms(poly)


def sub(a: Expr | int, b: Expr | int) -> Expr:
    return add(a, mul(b, -1))


def dot(indices: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
    return add(*(mul(i, s) for i, s in zip(indices, strides, strict=True)))


def _rejoin(poly: Poly) -> Poly:
    """d*(x // d) + x % d = x, and d*(x // d % b) + x % d = x % (d*b)."""
    remainders = [(m, a) for m in poly for a in m if a.op == Op.MOD]
    if len(poly) < 2:
        return poly
    for monomial, low in remainders:
        x, d = low.args
        rest = list(monomial)
        rest.remove(low)
        cofactor, high = {tuple(rest): poly[monomial]}, div(x, d)
        joins = [(high, None), *((a, a.args[1]) for _, a in remainders if a.args[0] is high)]
        for upper, base in joins:
            partner = _times(_times(cofactor, terms(d)), terms(upper))
            is_there = any(partner) and all(poly.get(m) == c for m, c in partner.items() if m)
            if is_there and (base is None or _is_small(mul(d, base))):
                whole = x if base is None else mod(x, mul(d, base))
                rest_of = _plus(_plus(poly, partner, -1), {monomial: poly[monomial]}, -1)
                return _rejoin(_plus(rest_of, _times(cofactor, terms(whole))))
    return poly


def coefficient(e: Expr, atom: Expr) -> tuple[Expr, Expr]:
    """(a, b) with e = a*atom + b. Either may still hold `atom` inside another atom."""
    slope: Poly = {}
    rest: Poly = {}
    for m, c in terms(e).items():
        if atom in m:
            slope[m[: m.index(atom)] + m[m.index(atom) + 1 :]] = c
        else:
            rest[m] = c
    return from_terms(slope), from_terms(rest)


def partition(e: Expr, variables: Iterable[Expr]) -> tuple[Expr, Expr]:
    """The terms of `e` that depend on `variables`, and the others."""
    chosen = frozenset(variables)
    inside = {m: c for m, c in terms(e).items() if any(a.free & chosen for a in m)}
    return from_terms(inside), from_terms(_plus(terms(e), inside, -1))


def strides(address: Expr) -> dict[Expr, Expr]:
    """Each varying term of an address, with its static coefficient."""
    found: dict[Expr, Expr] = {}
    for monomial, c in terms(address).items():
        varying = mul(*(a for a in monomial if not a.static))
        stride = mul(c, *(a for a in monomial if a.static))
        found[varying] = add(found.get(varying, ZERO), stride)
    return found


def common_stride(addresses: Sequence[Expr]) -> Expr:
    """The greatest static factor of every term."""
    monomials = [(m, c) for address in addresses for m, c in terms(address).items()]
    shared = None
    for m, _ in monomials:
        atoms = Counter(a for a in m if a.static)
        shared = atoms if shared is None else shared & atoms
    return mul(math.gcd(*(c for _, c in monomials)), *(shared or Counter()).elements())


def _without(m: Monomial, n: Monomial) -> Monomial | None:
    left = Counter(m)
    left.subtract(n)
    return None if any(c < 0 for c in left.values()) else _sorted(left.elements())


def split(e: Expr, d: Expr) -> tuple[Expr, Expr]:
    """(q, r) with e = d*q + r, where q takes every term that is plainly a multiple of d."""
    divisor, rest = terms(d), terms(e)
    if not divisor:
        return ZERO, e
    lead = max(divisor, key=len)
    q: Poly = {}
    for m in sorted(rest, key=len, reverse=True):
        factor = _without(m, lead)
        if m in rest and factor is not None and rest[m] % divisor[lead] == 0:
            step = {factor: rest[m] // divisor[lead]}
            product = _times(step, divisor)
            if all(n in rest for n in product):
                q, rest = _plus(q, step), _plus(rest, product, -1)
    return from_terms(q), from_terms(rest)


def quotient(e: Expr, d: Expr) -> Expr | None:
    """e / d, if d divides it as a polynomial."""
    q, r = split(e, d)
    return q if r is ZERO and d is not ZERO else None


# Ranges


def interval(e: Expr) -> Interval:
    """The least and the greatest value of an integer or boolean expression; may be infinite."""
    if "interval" not in e.memo:
        unknown = (-math.inf, math.inf) if e.dtype == INT else _limits(e.dtype)
        e.memo["interval"] = _range(e, interval) or unknown
    return e.memo["interval"]  # type: ignore[no-any-return]


def _range(e: Expr, of: Callable[[Expr], Interval]) -> Interval | None:
    rule = e.op.definition.range
    return rule(e.attr, *map(of, e.args)) if rule else None


def _limits(dtype: torch.dtype) -> Interval:
    return (0, 1) if dtype == BOOL else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def span(e: Expr) -> Interval:
    """`interval`, made finite by the width of int64 and by how large a tensor can be."""
    if "span" not in e.memo:
        low, high = _range(e, span) or _limits(e.dtype)
        if _counts_elements(e):
            low, high = max(low, -MOST_ELEMENTS), min(high, MOST_ELEMENTS)
        e.memo["span"] = low, high
    return e.memo["span"]  # type: ignore[no-any-return]


def _counts_elements(e: Expr) -> bool:
    """Whether it is an extent, a position, or a position times extents."""
    if e.op == Op.PROD:
        return sum(not a.static for a in e.args) < 2 and all(map(_counts_elements, e.args))
    return e.op in (Op.VAR, Op.INDEX) or (e.op == Op.SIZE and e.attr[2] is None)


def magnitude(e: Expr) -> float:
    """A bound on the absolute value of `e`, and of the sum of any of its terms."""
    if e.op != Op.SUM:
        return max(map(abs, span(e)))
    parts = (abs(c) * magnitude(x) for x, c in zip(e.args, e.attr[0], strict=True))
    return sum(parts, abs(e.attr[1]))  # type: ignore[no-any-return]


def fits(e: Expr, dtype: torch.dtype) -> bool:
    """True only if `dtype` is proved to hold every value of `e`."""
    (low, high), (least, most) = span(e), _limits(dtype)
    return least <= low and high <= most


def far_terms(e: Expr) -> Poly:
    """The terms that may be larger than any position."""
    return {m: c for m, c in terms(e).items() if m and magnitude(from_terms({m: c})) > FAR}


def saturates(e: Expr) -> bool:
    """Whether the sign of `e` can be computed in int64, if need be with its far terms clamped."""
    far = far_terms(e)
    if not far:
        return magnitude(e) <= 2**62
    is_plain = all(len(m) == 1 and abs(c) <= 2**16 for m, c in far.items())
    return is_plain and magnitude(from_terms(_plus(terms(e), far, -1))) < FAR // 2


def _limit(e: Expr, upper: bool) -> Expr | None:
    """A static bound on `e`, in terms of sizes where that is tighter than a number."""
    if e.static:
        return e
    key = "upper" if upper else "lower"
    if key not in e.memo:
        found, number = _symbolic_limit(e, upper), interval(e)[upper]
        e.memo[key] = found or (None if math.isinf(number) else const(int(number)))
    return e.memo[key]  # type: ignore[no-any-return]


def _symbolic_limit(e: Expr, upper: bool) -> Expr | None:
    if e.op in (Op.SUM, Op.PROD):
        parts = []
        for m, c in terms(e).items():
            if len(m) > 1 and any(interval(a)[0] < 0 for a in m):
                return None
            limits = [_limit(a, upper == (c > 0)) for a in m]
            if any(x is None for x in limits):
                return None
            parts.append(mul(c, *filter(None, limits)))
        return add(*parts)
    if e.op in (Op.VAR, Op.INDEX, Op.MOD) and upper and e.args[-1].static:
        return sub(e.args[-1], 1)
    if e.op == Op.DIV and e.args[1].static and (top := _limit(e.args[0], upper)):
        return div(top, e.args[1])
    if e.op in (Op.MIN, Op.MAX):
        known = [x for a in e.args if (x := _limit(a, upper))]
        if len(known) == 2:
            return (minimum if e.op == Op.MIN else maximum)(*known)
        return known[0] if known and upper == (e.op == Op.MIN) else None
    return None


def nonnegative(e: Expr) -> bool:
    """True only if e >= 0 is proved."""
    if "nonnegative" not in e.memo:
        low, high = interval(e)
        e.memo["nonnegative"] = low >= 0 or (high >= 0 and _prove(_limit(e, upper=False)))
    return e.memo["nonnegative"]  # type: ignore[no-any-return]


def _prove(e: Expr | None, depth: int = 3) -> bool:
    if e is None:
        return False
    poly = terms(e)
    # With each size written as its least value plus a rest, s*t - t is plainly not negative.
    shifted = add(*(mul(c, *map(_from_least, m)) for m, c in poly.items()))
    if interval(shifted)[0] >= 0:
        return True
    for m, c in poly.items():
        if depth and len(m) == 1 and m[0].op in (Op.MIN, Op.MAX):
            cases = (_prove(add(e, mul(c, sub(a, m[0]))), depth - 1) for a in m[0].args)
            return any(cases) if (m[0].op == Op.MAX) == (c > 0) else all(cases)
    return False


def _from_least(atom: Expr) -> Expr:
    least = interval(atom)[0]
    if least <= 0:
        return atom
    return add(size(("above", atom)), int(least))


def at_most(a: Expr | int, b: Expr | int) -> bool:
    return nonnegative(sub(b, a))


def positive(extents: Iterable[Expr]) -> bool:
    """True only if none of these can be zero."""
    return all(at_most(1, n) for n in extents)


def within(e: Expr, extent: Expr) -> bool:
    return nonnegative(e) and at_most(add(e, 1), extent)


# Division


def _common_factor(e: Expr, d: Expr) -> tuple[Expr, Expr, Expr, Expr] | None:
    """(g, a, b, d / g) with e = g*a + b and 0 <= b < g, for some factor g of d."""
    divisor = terms(d)
    content = math.gcd(*divisor.values())
    shared = Counter(next(iter(divisor), ()))
    for m in divisor:
        shared &= Counter(m)
    factors = {
        (math.gcd(c, content), _sorted((Counter(m) & shared).elements())): None
        for m, c in terms(e).items()
        if m
    }
    for c, atoms in sorted(factors, key=lambda f: (len(f[1]), f[0]), reverse=True):
        g = from_terms({atoms: c})
        if g is not ONE and (rest := quotient(d, g)) and nonnegative(g):
            a, b = _carry(*split(e, g), g)
            if within(b, g):
                return g, a, b, rest
    return None


def _carry(q: Expr, r: Expr, d: Expr) -> tuple[Expr, Expr]:
    """Move whole multiples of d out of r's constant."""
    constant = terms(r).get((), 0)
    if d.op == Op.CONST:
        steps = constant // d.attr
    else:
        steps = -1 if r.op == Op.CONST and constant < 0 and nonnegative(add(r, d)) else 0
    return (add(q, steps), sub(r, mul(d, steps))) if steps else (q, r)


def _is_small(divisor: Expr) -> bool:
    """Whether a product of two divisors is safe from overflow."""
    return magnitude(divisor) <= FAR


def _divide(e: Expr, d: Expr) -> tuple[Expr, Expr]:
    if d is ONE:
        return e, ZERO
    if d is ZERO:  # an axis of no elements: nothing is ever evaluated here
        return ZERO, ZERO
    if not d.static or (d.op == Op.CONST and d.attr > FAR and not within(e, d)):
        return make(Op.DIV, INT, (e, d)), make(Op.MOD, INT, (e, d))
    q, r = split(e, d)
    if within(r, d):
        return q, r
    q, r = _carry(q, r, d)
    if within(r, d):
        return q, r
    if found := _common_factor(r, d):
        g, a, b, rest = found
        high, low = divide(a, rest)
        return add(q, high), from_terms(_plus(_times(terms(low), terms(g)), terms(b)))
    if r.op == Op.MOD and (outer := quotient(r.args[1], d)):
        high, low = divide(r.args[0], d)
        return add(q, mod(high, outer)), low
    if r.op == Op.DIV and _is_small(both := mul(r.args[1], d)):
        high = div(r.args[0], both)
    else:
        high = make(Op.DIV, INT, (r, d))
    return from_terms(_plus(terms(q), terms(high))), make(Op.MOD, INT, (r, d))


def divide(e: Expr | int, d: Expr | int) -> tuple[Expr, Expr]:
    """(e // d, e % d) for a positive d."""
    e, d = lift(e), lift(d)
    known = e.memo.setdefault("divide", {})
    if d not in known:
        known[d] = _divide(e, d)
    return known[d]  # type: ignore[no-any-return]


def div(e: Expr | int, d: Expr | int) -> Expr:
    return divide(e, d)[0]


def mod(e: Expr | int, d: Expr | int) -> Expr:
    return divide(e, d)[1]


def unflatten(flat: Expr, extents: Sequence[Expr]) -> tuple[Expr, ...]:
    """The row-major digits of `flat`, which is known to be in range."""
    digits = []
    for extent in reversed(extents[1:]):
        flat, digit = divide(flat, extent)
        digits.append(digit)
    return (flat, *reversed(digits)) if extents else ()


def flatten(digits: Sequence[Expr], extents: Sequence[Expr]) -> Expr:
    flat = ZERO
    for digit, extent in zip(digits, extents, strict=True):
        flat = add(mul(flat, extent), digit)
    return flat


# Order


def minimum(a: Expr | int, b: Expr | int) -> Expr:
    a, b = lift(a), lift(b)
    return a if at_most(a, b) else b if at_most(b, a) else make(Op.MIN, INT, _sorted((a, b)))


def maximum(a: Expr | int, b: Expr | int) -> Expr:
    a, b = lift(a), lift(b)
    return b if at_most(a, b) else a if at_most(b, a) else make(Op.MAX, INT, _sorted((a, b)))


def index(e: Expr, extent: Expr, wraps: bool) -> Expr:
    """A subscript that eager checks. Slot g*a + b with 0 <= b < g is checked by its page, a."""
    if within(e, extent):
        return e
    if wraps and e.static and within(add(e, extent), extent):
        return add(e, extent)
    if not e.static and extent.static and (found := _common_factor(e, extent)):
        g, a, b, pages = found
        return add(mul(index(a, pages, wraps), g), b)
    return make(Op.INDEX, INT, (e, extent), wraps and not nonnegative(e))
