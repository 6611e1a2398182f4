"""Fusions as op calls: buffers and sizes are numbered, and equal layers get equal steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from compile_paged.ir import scalar, spec, unify
from compile_paged.ir.expr import Expr, buffer, find, size
from compile_paged.ir.operations import Op
from compile_paged.ir.saturate import saturated
from compile_paged.ir.spec import Array, Program, Scatter, Step, Store
from compile_paged.passes.fusion import Fusion, Result, Scene, Scratch
from compile_paged.passes.memory import Ref
from compile_paged.passes.rewrite.batching import parameter


@dataclass(eq=False)
class OpCall:
    """`inputs` has the `written` tensors first. A `Scratch` among them comes from another call."""

    steps: tuple[Step, ...]
    inputs: list[Node | Scratch]
    written: int
    results: list[Result | Scratch]
    scratch: list[Scratch]
    bindings: dict[object, Expr]
    symbols: list[Any] = field(default_factory=list)
    program: Program = field(default_factory=lambda: Program(()))


def _names(*expressions: Expr) -> list[Any]:
    names = (e.attr for e in find(Op.BUFFER, *expressions))
    return list(dict.fromkeys(n.base if isinstance(n, Ref) else n for n in names))


def _numbered(scene: Scene, steps: tuple[Step, ...], bindings: dict[object, Expr]) -> OpCall:
    stored = _names(*(store.buffer for store in spec.parts(steps, Store)))
    written = [n for n in stored if isinstance(n, Node)]
    inputs = written + [n for n in _names(*spec.expressions(steps)) if n not in stored]
    scratch = [n for n in stored if isinstance(n, Scratch) and n.key is not None]
    results = [n for n in stored if n not in written and n not in scratch]
    slots = {name: i for i, name in enumerate([*inputs, *results, *scratch])}

    def rule(e: Expr) -> Expr | None:
        if e.op == Op.BUFFER:
            return buffer(slots[e.attr.base if isinstance(e.attr, Ref) else e.attr], e.dtype)
        return scene.sizes.settled(e)

    steps = tuple(map(saturated, spec.map_expressions(steps, scalar.transform(rule))))
    return OpCall(steps, inputs, len(written), results, scratch, dict(bindings))


def _share(calls: Sequence[OpCall]) -> None:
    """Whatever differs between calls of one outline becomes a size, so that they share a kernel."""

    def choose(options: Sequence[Expr]) -> Expr:
        name = ("shared", len(names))
        names.append(name)
        for call, option in zip(calls, options, strict=True):
            call.bindings[name] = option
        return size(name, parameter({}, options[0], options).attr[1])

    def extent(variables: Sequence[Expr]) -> Expr:
        return choose([v.extent for v in variables])

    names: list[object] = []
    steps = unify.unify([call.steps for call in calls], choose, extent)
    for call in calls:
        call.steps = steps


def _finish(scene: Scene, call: OpCall) -> None:
    def array(name: Result | Scratch) -> Array:
        if isinstance(name, Scratch):
            return name.array
        shape, strides = (
            tuple(map(scene.sizes.of, x)) for x in (name.example.shape, name.example.stride())
        )
        return Array(name.example.dtype, shape, strides)

    def argument(e: Expr) -> Expr | None:
        if e.op != Op.SIZE:
            return None
        if e.attr[0] in call.bindings:
            return in_arguments(call.bindings[e.attr[0]])
        if (fixed := scene.sizes.settled(e)) is not None:
            return fixed
        if e.attr[0] not in call.symbols:
            call.symbols.append(e.attr[0])
        return size(call.symbols.index(e.attr[0]), *e.attr[1:])

    in_arguments = scalar.transform(argument)
    tensors = [(i, x) for i, x in enumerate(call.inputs) if isinstance(x, Node)]
    updated = tuple(i for i, x in tensors if not scene.replaced.issuperset(scene.memory.writes(x)))
    computed = [(i, x) for i, x in tensors if x.op != "placeholder" or i in updated]
    used = find(Op.SIZE, *spec.expressions(call.steps))
    slots = {e: size(i, *e.attr[1:]) for i, e in enumerate(used)}
    call.program = Program(
        spec.substituted(call.steps, slots),
        tuple(map(in_arguments, used)),
        spec.map_expressions(tuple(map(array, call.results)), in_arguments),
        spec.map_expressions(tuple(map(array, call.scratch)), in_arguments),
        tuple((i, tuple(map(in_arguments, scene.sizes.strides(x)))) for i, x in computed),
        updated,
    )


def plan(scene: Scene, fusions: Sequence[Fusion]) -> dict[Fusion | Scratch, OpCall]:
    """A call for each fusion, and for each scratch buffer that several may read."""
    calls: dict[Fusion | Scratch, OpCall] = {
        f: _numbered(scene, f.steps, f.bindings) for f in fusions
    }
    for name in [n for call in calls.values() for n in call.inputs if isinstance(n, Scratch)]:
        if name not in calls:
            assert isinstance(name.key, Scatter)
            calls[name] = _numbered(scene, (name.key,), {})
    alike = defaultdict(list)
    for call in calls.values():
        alike[unify.outline(call.steps)].append(call)
    for group in alike.values():
        if len({call.steps for call in group}) > 1:
            _share(group)
    for call in calls.values():
        _finish(scene, call)
    return calls
