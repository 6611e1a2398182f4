"""Expressions and specs as text for people."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from compile_paged.ir.expr import Expr

_INFIX = {
    **{"add": "+", "mul": "*", "truediv": "/", "pow": "**", "div": "//", "mod": "%", "prod": "*"},
    **{"lt": "<", "le": "<=", "ge": ">=", "eq": "==", "ne": "!=", "and": "and", "or": "or"},
    **{"bitand": "&", "bitor": "|", "bitxor": "^", "shl": "<<", "shr": ">>"},
}


def formula(e: Expr, buffers: Sequence[str] = (), sizes: Sequence[str] = ()) -> str:
    """`buffers` and `sizes` name the slots of a spec."""

    def named(name: Any, names: Sequence[str], prefix: str) -> str:
        if isinstance(name, int):
            return names[name] if name < len(names) else f"{prefix}{name}"
        return str(name)

    def operand(e: Expr) -> str:
        return f"({show(e)})" if e.op in _INFIX or e.op == "sum" else show(e)

    def side(e: Expr, sign: int) -> list[str]:
        pairs = zip(e.args, e.attr[0], strict=True)
        parts = [(show(t) if t.op == "prod" else operand(t), c * sign) for t, c in pairs]
        text = [t if c == 1 else f"{c}*{t}" for t, c in parts if c > 0]
        return [*text, str(e.attr[1] * sign)] if e.attr[1] * sign > 0 else text

    def show(e: Expr) -> str:
        dtype = str(e.dtype).removeprefix("torch.")
        if e.op == "const":
            return f"{e.attr:g}" if e.is_float else str(e.attr)
        if e.op in ("var", "slot"):
            return str(e.attr)
        if e.op == "size":
            return named(e.attr[0], sizes, "size")
        if e.op == "buffer":
            return named(e.attr, buffers, "buffer")
        if e.op == "load":
            view = "" if e.dtype == e.args[0].dtype else f".{dtype}"
            return f"{show(e.args[0])}{view}[{show(e.args[1])}]"
        if e.op == "sum":
            return " - ".join([" + ".join(side(e, 1)) or "0", *side(e, -1)])
        if e.op in ("ge", "eq", "ne") and e.args[0].op == "sum" and e.args[1].attr == 0:
            left, right = (" + ".join(side(e.args[0], sign)) or "0" for sign in (1, -1))
            return f"{left} {_INFIX[e.op]} {right}"
        if e.op in _INFIX:
            return f" {_INFIX[e.op]} ".join(map(operand, e.args))
        if e.op == "index":
            return f"{'wrap' if e.attr else 'check'}({show(e.args[0])}, {show(e.args[1])})"
        if e.op == "reduce":
            return f"{e.attr}({show(e.args[1])} for {show(e.args[0])} < {show(e.args[0].extent)})"
        name = {"cast": dtype, "bitcast": f"as_{dtype}", "closed": str(e.attr)}.get(e.op, e.op)
        return f"{name}({', '.join(map(show, e.args))})"

    return show(e)


def describe(spec: Any, buffers: Sequence[str] = (), sizes: Sequence[str] = ()) -> str:
    """A spec with one field to a line."""

    def inline(x: Any) -> str:
        if isinstance(x, tuple):
            return ", ".join(map(inline, x))
        if not isinstance(x, Expr):
            return str(x).removeprefix("torch.")
        text = formula(x, buffers, sizes)
        return f"{text} < {inline(x.extent)}" if x.op == "var" else text

    def lines(x: Any, indent: str) -> list[str]:
        out = [f"{indent}{type(x).__name__}"]
        for field in dataclasses.fields(x):
            value = getattr(x, field.name)
            if value is None or value == () or value is field.default:
                continue
            items = value if isinstance(value, tuple) else (value,)
            if dataclasses.is_dataclass(items[0]):
                out.append(f"{indent}  {field.name}:")
                out += [line for item in items for line in lines(item, indent + "    ")]
            else:
                out.append(f"{indent}  {field.name}: {inline(value)}")
        return out

    return "\n".join(lines(spec, ""))
