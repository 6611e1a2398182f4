"""Expressions as Triton source."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch

from compile_paged.ir import algebra
from compile_paged.ir.expr import BOOL, FLOAT, INT, ONE, Expr, const, exact_in, find, var
from compile_paged.ir.operations import Op
from compile_paged.ir.scalar import count, transform
from compile_paged.ir.spec import Store
from compile_paged.lowering import ranges
from compile_paged.lowering.triton import formats
from compile_paged.lowering.triton.scope import I32, Scope, Value, checks_of
from compile_paged.lowering.triton.writer import Axis, shape

_INFIX = {
    **{"add": "+", "mul": "*", "bitand": "&", "bitor": "|", "bitxor": "^", "and": "&", "or": "|"},
    **{"shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "ge": ">=", "eq": "==", "ne": "!="},
}
_FLOAT = {
    **{op: f"tl.{op}({{}})" for op in ("abs", "exp", "exp2", "log", "log2", "floor", "ceil")},
    **{"erf": "tl.erf({})", "log1p": "log1p({})", "expm1": "expm1({})"},
    **{"neg": "{} * -1.0", "sqrt": "tl.sqrt_rn({})", "truediv": "{} / {}", "pow": "power({}, {})"},
    **{"tanh": "tanh({})", "round": "round_even({})", "trunc": "trunc({})"},
    **{"min": "nan_min({}, {})", "max": "nan_max({}, {})"},
}
_FAST = _FLOAT | {
    **{op: f"libdevice.{op}({{}})" for op in ("erf", "log1p", "expm1")},
    "pow": "libdevice.pow({}, {})",
}
_EXACT = _FAST | {
    **{op: f"libdevice.{op}({{}})" for op in ("exp", "exp2", "log", "log2", "tanh")},
    "truediv": "tl.div_rn({}, {})",
}


def value(scope: Scope, e: Expr) -> Value:
    """`e` in the type that `ranges.kind` names, or as the skeleton bound it."""
    if e not in scope.known:
        scope.known[e] = _RULES.get(e.op, _pointwise)(scope, e)
    return scope.known[e]


def integer(scope: Scope, e: Expr, kind: torch.dtype = I32) -> Value:
    return _as(scope, value(scope, e), kind)


def held(scope: Scope, e: Expr, dtype: torch.dtype) -> Value:
    """`e` converted to `dtype`, as memory holds it. A plain copy keeps every bit."""
    hardware = scope.source.hardware
    name = formats.type_name(dtype, hardware)
    if e.dtype == dtype and e not in scope.known and e.op in (Op.LOAD, Op.BITCAST):
        return _raw(scope, e)
    if e.dtype == dtype and e.op == Op.WHERE and e.is_float and dtype.itemsize > 1:
        parts = [value(scope, e.args[0]), *(held(scope, arm, dtype) for arm in e.args[1:])]
        return scope.let("tl.where({}, {}, {})".format(*parts), dtype, *parts)
    if e.dtype == dtype and e.op == Op.CAST and e.is_float:
        e = e.args[0]
    x = value(scope, e)
    if dtype.is_floating_point:
        text = formats.encode(_as(scope, x, FLOAT).text, dtype, hardware)
    else:  # as torch does, a float goes through int64
        text = f"{_as(scope, x, INT) if e.is_float else x}.to({name})"
    return scope.let(text, dtype, x)


def operand(scope: Scope, e: Expr, dtype: torch.dtype, *axes: Axis, zeros: bool = True) -> Value:
    """A whole tile of `e` for a product in `dtype`, with `zeros` wherever a guard fails."""
    hardware = scope.source.hardware
    while e.op == Op.CAST and e.is_float and exact_in(e.args[0], e.dtype):
        e = e.args[0]
    if e.op == Op.LOAD and hardware.converts(e.dtype) and not hardware.interpreted:
        raw = _raw(scope, e)
        if raw.axes == set(axes):
            # NVIDIA's direct conversion to bfloat16 runs at a quarter of the rate of these two.
            via = ".to(tl.float32)" * (dtype == torch.bfloat16)
            text = raw.text if e.dtype == dtype else narrowed(scope, raw.text + via, dtype)
            return scope.let(text, dtype, raw)
    if e.op == Op.CAST and e.dtype == dtype:
        e = e.args[0]
    x = whole(scope, _as(scope, value(scope, e), FLOAT), *axes)
    if zeros and not _vanishes(scope, e, axes) and (mask := scope.mask(axes)):
        x = scope.let(f"zeroed({x}, {mask})", FLOAT, x)
    return scope.let(narrowed(scope, x.text, dtype), dtype, x)


def _vanishes(scope: Scope, e: Expr, axes: Sequence[Axis]) -> bool:
    """Whether `e` is zero wherever a guard fails, because it is a multiple of a masked load."""
    if e.op == Op.CAST:
        return _vanishes(scope, e.args[0], axes)
    if e.op == Op.MUL:
        return any(
            _vanishes(scope, x, axes) and factor.op in (Op.CONST, Op.LOAD)
            for x, factor in (e.args, e.args[::-1])
        )
    return e.op == Op.LOAD and value(scope, e).axes == set(axes)


def narrowed(scope: Scope, x: str, dtype: torch.dtype) -> str:
    """Float32 text as an operand of `dtype`. The interpreter rounds, but multiplies float32."""
    hardware = scope.source.hardware
    if hardware.interpreted:
        return formats.decode(formats.encode(x, dtype, hardware), dtype, hardware)
    return f"{x}.to({formats.type_name(dtype, hardware)})"


def whole(scope: Scope, x: Value, *axes: Axis) -> Value:
    if x.axes.issuperset(axes):
        return x
    return scope.let(f"tl.broadcast_to({x}, {shape([*x.axes, *axes])})", x.kind, x, *axes)


def store(scope: Scope, output: Store, *axes: Axis) -> None:
    target, x = prepare(scope, output, *axes)
    scope.report((target, x), *axes[:1])
    write(scope, target, x)


def prepare(scope: Scope, output: Store, *axes: Axis) -> tuple[Value, Value]:
    """Where a store goes and what it writes."""
    x = held(scope, output.value, output.dtype)
    return whole(scope, address(scope, output.buffer, output.address, output.dtype), *axes), x


def write(scope: Scope, target: Value, x: Value) -> None:
    mask = scope.mask(target.axes, checks_of((target, x)))
    scope.source.emit(f"tl.store({target}, {x}{f', {mask}' if mask else ''})")


def address(scope: Scope, buffer: Expr, offset: Expr, dtype: torch.dtype) -> Value:
    """Terms are added in groups by their axes: that is cheaper, and shows Triton contiguity."""
    groups: dict[frozenset[Axis], algebra.Poly] = {}
    for monomial, factor in algebra.terms(_for_vectors(scope, buffer, offset, dtype)).items():
        axes = frozenset().union(*(value(scope, atom).axes for atom in monomial))
        groups.setdefault(axes, {})[monomial] = factor
    pointer = _base(scope, buffer, dtype)
    for axes in sorted(groups, key=lambda axes: (len(axes), sorted(a.dim for a in axes))):
        part = scope.call(value(scope, algebra.from_terms(groups[axes])), "offset?")
        pointer = scope.let(f"{pointer} + {part}", INT, pointer, part)
        scope.call(pointer, f"{_stem(scope, buffer)}_pointer?")
    return pointer


def _runs(offset: Expr) -> list[Expr]:
    """The terms along which memory is contiguous."""
    return [e for e, n in algebra.strides(offset).items() if n is ONE and e.op in (Op.VAR, Op.MOD)]


def _for_vectors(scope: Scope, buffer: Expr, offset: Expr, dtype: torch.dtype) -> Expr:
    """The same offset. If it runs along columns, Triton is shown that its strides are aligned."""
    source, strides = scope.source, algebra.strides(offset)
    is_tile = len({axis for e in strides for axis in value(scope, e).axes}) == 2
    along = source.columns | source.unbounded if is_tile else source.columns
    if not (lengths := [e.args[-1] for e in _runs(offset) if value(scope, e).axes & along]):
        return offset
    width = max(math.gcd(16 // dtype.itemsize, n.attr if n.op == Op.CONST else 0) for n in lengths)
    source.vectors.update(e.attr for e in find(Op.BUFFER, buffer))
    terms = (algebra.mul(e, _multiple(scope, n, width)) for e, n in strides.items())
    return algebra.add(*terms)


def _multiple(scope: Scope, n: Expr, of: int) -> Expr:
    """A static `n`, which an aligned kernel takes to be a multiple unless it is known not to be."""
    quotient, remainder = algebra.divide(n, of)
    if remainder.op == Op.CONST:
        return n
    scope.source.remainders.add(remainder)
    return algebra.mul(quotient, of) if scope.source.aligned else n


def lay(scope: Scope, v: Expr, axis: Axis, start: str = "", kind: torch.dtype = I32) -> None:
    """Run the var along an axis, guarding the lanes past its extent."""
    text = f"{start} + {axis.lanes}" if start else axis.lanes
    lanes = scope.bind(v, text, axis, kind=kind)
    extent = v.extent
    if axis.dim:  # a mask that is alike over 8 lanes lets accesses be vectors
        scope.source.columns.add(axis)
        extent = _multiple(scope, extent, 8)
    if extent.op != Op.CONST or (extent.attr % axis.length if start else extent.attr < axis.length):
        scope.guard(scope.let(f"{lanes} < {value(scope, extent)}", BOOL, lanes))


def unflatten(scope: Scope, flat: Value, variables: Sequence[Expr]) -> None:
    """Bind the variables to the row-major digits of `flat`."""
    point = var(scope.source.fresh("point"), count(variables))
    scope.known[point] = flat
    digits = algebra.unflatten(point, [v.extent for v in variables])
    for v, digit in zip(variables, digits, strict=True):
        scope.known[v] = value(scope, digit)
        if digit.op != Op.CONST:
            scope.call(scope.known[v], v.attr)


def flattened(output: Store) -> Store:
    """The same store with one column, so that a run of memory is a run of lanes."""
    flat = var("column", count(output.columns))
    digits = algebra.unflatten(flat, [v.extent for v in output.columns])
    rewrite = transform(dict(zip(output.columns, digits, strict=True)).get)
    place, x = rewrite(output.address), rewrite(output.value)
    return replace(output, address=place, value=x, columns=(flat,))


def hoist(scope: Scope, roots: Iterable[Expr]) -> None:
    """Evaluate here the parts of `roots` that depend only on what is already bound."""
    seen: set[Expr] = set()
    pending = list(roots)
    while pending:
        e = pending.pop()
        if e in seen or e.static or (e.op == Op.PICK and e.args[1].op == Op.BUFFER):
            continue
        seen.add(e)
        if all(v in scope.known for v in e.free):
            value(scope, e)
        else:
            pending += e.args


def _as(scope: Scope, x: Value, kind: torch.dtype) -> Value:
    return x if x.kind == kind else scope.let(f"{x}.to(tl.{formats.NAMES[kind][0]})", kind, x)


def _kind(scope: Scope, e: Expr) -> torch.dtype:
    return ranges.kind(e, scope.source.wide)


def _alike(scope: Scope, operands: Sequence[Expr], least: torch.dtype = I32) -> list[Value]:
    values = [value(scope, a) for a in operands]
    if operands[0].is_int and INT in (least, *(x.kind for x in values)):
        return [_as(scope, x, INT) for x in values]
    return values


def _const(scope: Scope, e: Expr) -> Value:
    kind, full = _kind(scope, e), scope.source.full
    if kind == BOOL:
        return scope.let(full([], int(e.attr), "int1"), kind)
    if e.attr == 0 and math.copysign(1, e.attr) < 0:  # tl.full drops the sign
        return scope.let(f"from_bits({full([], -(1 << 31), 'int32')})", kind)
    text = repr(e.attr) if math.isfinite(e.attr) else f"float('{e.attr}')"
    return scope.let(full([], text, formats.NAMES[kind][0]), kind, name="constant?")


def _size(scope: Scope, e: Expr) -> Value:
    name = scope.source.size(e.attr[0])
    return scope.let(f"{name}.to(tl.int64)", INT) if scope.source.wide else Value(name)


def _polynomial(scope: Scope, e: Expr) -> Value:
    """Computed in the type of the result: what overflows on the way wraps back."""
    terms = {m: c for m, c in algebra.terms(e).items() if (0, 0) not in map(algebra.interval, m)}
    kind = _kind(scope, e)
    if not any(terms):
        return _as(scope, value(scope, const(terms.get((), 0))), kind)
    wide = INT if any(abs(c) >> 31 for c in terms.values()) else kind
    parts, inputs = [], []
    for monomial, factor in terms.items():
        atoms = sorted((integer(scope, a, wide) for a in monomial), key=lambda x: len(x.axes))
        text = " * ".join(map(str, [*atoms, factor] if factor != 1 or not atoms else atoms))
        parts.append((sorted(a.dim for x in atoms for a in x.axes), text))
        inputs += atoms
    text = " + ".join(text for _, text in sorted(parts, key=lambda p: (len(p[0]), p[0])))
    return _as(scope, scope.let(text, wide, *inputs), kind)


def _divide(scope: Scope, e: Expr) -> Value:
    (a, d), divisor = _alike(scope, e.args), e.args[1]
    if ranges.interval(e.args[0], scope.source.wide)[0] >= 0:
        text = f"{a} {'//' if e.op == 'div' else '%'} {d}"
    elif divisor.op == Op.CONST and divisor.attr.bit_count() == 1:
        text = f"{a} >> {divisor.attr.bit_length() - 1}" if e.op == Op.DIV else f"{a} & ({d} - 1)"
    else:
        text = f"floor_{e.op}({a}, {d})"
    return _as(scope, scope.let(text, a.kind, a, d), _kind(scope, e))


def _index(scope: Scope, e: Expr) -> Value:
    x, extent = _alike(scope, e.args)
    if e.attr:
        x = scope.let(f"tl.where({x} < 0, {x} + {extent}, {x})", x.kind, x, extent, name="index")
    check = scope.let(f"({x} >= 0) & ({x} < {extent})", BOOL, x, extent, name="in_range")
    x = replace(x, axes=check.axes, checks=(*check.checks, replace(check, checks=())))
    return _as(scope, x, _kind(scope, e))


def _choose(scope: Scope, member: Expr, options: Sequence[Value]) -> Value:
    which = value(scope, member)
    return scope.let(f"pick({which}, ({', '.join(map(str, options))}))", options[0].kind, which)


def _pick(scope: Scope, e: Expr) -> Value:
    return _choose(scope, e.args[0], _alike(scope, e.args[1:]))


def _base(scope: Scope, buffer: Expr, dtype: torch.dtype) -> Value:
    if buffer.op == Op.BUFFER:
        return Value(scope.source.pointer(buffer.attr, dtype), INT)
    return _choose(scope, buffer.args[0], [_base(scope, b, dtype) for b in buffer.args[1:]])


def _stem(scope: Scope, buffer: Expr) -> str:
    return scope.source.stem(find(Op.BUFFER, buffer)[-1].attr)


def _raw(scope: Scope, e: Expr) -> Value:
    if e.op == Op.BITCAST:
        x = held(scope, e.args[0], e.attr)
        name = formats.type_name(e.dtype, scope.source.hardware)
        return scope.let(f"{x}.to({name}, bitcast=True)", e.dtype, x)
    pointer = address(scope, e.args[0], e.args[1], e.dtype)
    mask = scope.mask(pointer.axes, pointer.checks)
    floats = formats.held_as(e.dtype, scope.source.hardware).is_floating_point
    # In a tile of scores with no run in memory, Triton would lay the threads down the rows, and
    # each would work out the address of every key.
    is_grid = len(pointer.axes) == 2 and scope.source.across in pointer.axes
    turn = "tl.trans({})" if is_grid and not _runs(e.args[1]) else "{}"
    masking = f", {turn.format(mask)}, {'0.0' if floats else 0}" if mask else ""
    text = turn.format(f"tl.load({turn.format(pointer)}{masking})")
    return scope.let(text, e.dtype, pointer, name=_stem(scope, e.args[0]))


def _widened(scope: Scope, e: Expr) -> Value:
    """A load, a cast or a bitcast, from the form in which it is held."""
    raw = held(scope, e.args[0], e.dtype) if e.op == Op.CAST else _raw(scope, e)
    if e.is_float:
        return scope.let(formats.decode(raw.text, e.dtype, scope.source.hardware), FLOAT, raw)
    if e.dtype == BOOL:
        return scope.let(f"{raw} != 0", BOOL, raw)
    return _as(scope, raw, _kind(scope, e))


def _where(scope: Scope, e: Expr) -> Value:
    parts = [value(scope, e.args[0]), *_alike(scope, e.args[1:])]
    return scope.let("tl.where({}, {}, {})".format(*parts), parts[1].kind, *parts)


def _pointwise(scope: Scope, e: Expr) -> Value:
    if e.op in (Op.VAR, Op.SLOT):
        raise KeyError(f"{e} is not bound here")
    kind, hardware = _kind(scope, e), scope.source.hardware
    widens = e.op == Op.SHL or (e.op == Op.SHR and not algebra.within(e.args[1], const(32)))
    parts = _alike(scope, e.args, INT if widens else I32)
    if e.op == Op.NOT:
        text = f"~{parts[0]}"
    elif e.op in _INFIX:
        text = f" {_INFIX[e.op]} ".join(map(str, parts))
    elif e.is_int:
        text = f"tl.{e.op}imum({parts[0]}, {parts[1]})"
    else:
        if e.op == Op.POW:
            axes = frozenset().union(*(x.axes for x in parts))
            parts = [whole(scope, x, *axes) for x in parts]
        forms = _FLOAT if hardware.interpreted else _EXACT if scope.source.exact else _FAST
        text = forms[e.op].format(*parts)
        if e.op == Op.TRUEDIV and forms is _FAST and parts[1].axes < parts[0].axes:
            text = f"{parts[0]} * (1.0 / {parts[1]})"
        elif (
            e.op == Op.TRUEDIV
            and forms is _EXACT
            and hardware.at_least(70)
            and _by_rows(scope, *parts)
        ):
            text = f"divide_rows({parts[0]}, {parts[1]})"
    result = scope.let(text, parts[0].kind if e.is_int else kind, *parts)
    return _as(scope, result, kind) if e.is_int else result


def _down(x: Value) -> set[Axis]:
    return {axis for axis in x.axes if not axis.dim}


def _by_rows(scope: Scope, x: Value, divisor: Value) -> bool:
    """Whether a tile is divided by a column. Padding is zeros, which take the slow way."""
    padded = any(guard.axes - _down(guard) for guard in scope.guards)
    return len(x.axes) == 2 and divisor.axes <= _down(x) and not padded


def _reduce(scope: Scope, e: Expr) -> Value:
    """Along the columns of a tile of rows, a block at a time where the axis is long."""
    axis_var, body = e.args
    source, kind = scope.source, _kind(scope, e)
    axis = Axis("column", source.reduction, dim=1)
    if axis_var.extent.op == Op.CONST:
        axis = replace(axis, length=ranges.power_of_two(axis_var.extent.attr, most=axis.length))
    limits = (-math.inf, math.inf) if e.is_float else (torch.iinfo(kind).min, torch.iinfo(kind).max)
    neutral = _as(scope, value(scope, const(limits[e.attr == "min"])), kind)
    rows = frozenset(a for v in e.free for a in scope.known[v].axes)
    counter = INT if source.wide else I32
    hoist(scope, [body])

    def block(inner: Scope, start: str) -> tuple[Value, str | None]:
        lay(inner, axis_var, axis, start, counter if start else I32)
        x = value(inner, body)
        x = whole(inner, _as(inner, x, kind), axis, *rows)
        good = inner.both(x.checks)
        if mask := inner.mask([axis]):
            x = inner.let(f"tl.where({mask}, {x}, {neutral})", kind, x)
        used = inner.mask(x.axes)
        if not good:
            return x, None
        return x, f"{f'{used} & ' if used else ''}~{whole(inner, good, *x.axes)}"

    if algebra.at_most(axis_var.extent, axis.length):
        inner = scope.child()
        x, bad = block(inner, "")
        scope.adopt(inner)
        tile = x.text
    else:
        tile, flags, lengths = source.fresh("best"), source.fresh("bad"), shape([axis, *rows])
        source.emit(f"{tile} = tl.broadcast_to({neutral}, {lengths})")
        source.emit(f"{flags} = tl.full({lengths}, 0, tl.int1)")
        start, stop = source.fresh("start"), integer(scope, axis_var.extent, counter)
        with source.loop(start, 0, stop, axis.length):
            x, bad = block(scope.child(), start)
            source.emit(f"{tile} = nan_{e.attr}({tile}, {x})")
            source.emit(f"{flags} = {flags} | ({bad})" if bad else "")
        bad = bad and flags
    flatten = "{}" if rows else "tl.reshape({}, [])"
    result = scope.let(flatten.format(f"row_{e.attr}({tile})"), kind, *rows)
    if not bad:
        return result
    good = scope.let(flatten.format(f"row_max(({bad}).to(tl.int32))") + " == 0", BOOL, *rows)
    return replace(result, checks=(good,))


_RULES: dict[str, Callable[[Scope, Expr], Value]] = {
    **{"const": _const, "size": _size, "sum": _polynomial, "prod": _polynomial},
    **{"div": _divide, "mod": _divide, "index": _index, "pick": _pick, "where": _where},
    **{"load": _widened, "cast": _widened, "bitcast": _widened, "reduce": _reduce},
}
