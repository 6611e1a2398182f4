"""A softmax that is taken chunk by chunk, with a running maximum, as one op.

A chunk needs the earlier ones only to shift its sums. So all chunks are attended side by side, each
to its own maximum, and one more step gives every result that the loop computed from those.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from torch.fx import Node

from compile_paged.ir import algebra, scalar, spec, unify
from compile_paged.ir.expr import FLOAT, ONE, ZERO, Expr, buffer, find, load
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import MIXED, PEAK, Array, Attention, Nest, Scatter, Step, Store
from compile_paged.passes.fusion import Fusion, Result, Scene, Scratch, named
from compile_paged.passes.lift import digits
from compile_paged.passes.lift.lifter import refs
from compile_paged.passes.memory import Ref
from compile_paged.passes.rewrite import batching
from compile_paged.passes.rewrite.schedule import Schedule

MIN_CHUNKS = 3  # two attentions that do not wait for each other are reported as two


def join(scene: Scene, schedule: Schedule, fusions: Sequence[Fusion]) -> None:
    loops: dict[Hashable, list[Fusion]] = defaultdict(list)
    for fusion in fusions:
        if fusion.kind == "attention" and _can_be_split(fusion):
            loops[_queries(fusion)].append(fusion)
    for chunks in loops.values():
        made = {node for chunk in chunks for node in chunk.replaces}
        read = (ref.base for chunk in chunks for ref in refs(*spec.expressions(chunk.steps)))
        is_running = not made.isdisjoint(read)
        by_cache = defaultdict(list)
        for chunk in chunks:
            by_cache[batching.key_sources(_steps(chunk)[0])].append(chunk)
        for alike in by_cache.values():
            for chunk in alike if is_running or len(alike) >= MIN_CHUNKS else ():
                chunk.first_chunk = alike[0]
        for op in _merged(schedule, chunks) if is_running else ():
            op.steps = _Partials(scene, op).steps()


def _steps(fusion: Fusion) -> list[Attention]:
    return [step for step in fusion.steps if isinstance(step, Attention)]


def _results(step: Attention) -> list[Store]:
    return [store for store in step.outputs if isinstance(store.buffer.attr, Result)]


def _can_be_split(fusion: Fusion) -> bool:
    steps = _steps(fusion)
    terms = (t for step in steps for s in _results(step) for t in algebra.strides(s.address))
    is_plain = len(steps) == len(fusion.steps) and not any(step.runs for step in steps)
    return is_plain and all(t is ONE or t.op == Op.VAR for t in terms)


def _queries(fusion: Fusion) -> Hashable:
    """The first element of each query, which does not depend on how the axes are named."""
    queries = [dot.q for dot in _steps(fusion)[0].dots]
    origin = scalar.transform(dict.fromkeys(digits.variables(*queries), ZERO).get)
    return frozenset(map(origin, find(Op.LOAD, *queries)))


def _waits_for(chunk: Fusion) -> set[Node]:
    """The tensors that its loop over keys reads, and any that it reads as another dtype."""
    loops = tuple(dataclasses.replace(step, outputs=()) for step in _steps(chunk))
    loads = find(Op.LOAD, *spec.expressions(chunk.steps))
    views = (x for x in loads if x.dtype != x.args[0].dtype)
    return {ref.base for ref in refs(*spec.expressions(loops), *views)}


def _merged(schedule: Schedule, chunks: Sequence[Fusion]) -> list[Fusion]:
    ops = [chunks[0]]
    for chunk in chunks[1:]:
        last, op = ops[-1], batching.combined([ops[-1], chunk])
        fits = _waits_for(chunk).isdisjoint(last.replaces) and len(op.parts) <= batching.MAX_MEMBERS
        if fits and schedule.merge(op, [last, chunk], inner=last.replaces):
            ops[-1] = op
        else:
            ops.append(chunk)
    return [op for op in ops if op.parts]


def _slots(step: Attention) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
    """What the kernel keeps for a row, each with its columns."""
    if step.feature is not None:
        yield MIXED, (step.feature,)
    for slot in (PEAK, *map(spec.sum_slot, range(len(step.sums)))):
        yield slot, ()


class _Partials:
    """The steps of an op whose parts leave their sums in one scratch buffer."""

    def __init__(self, scene: Scene, op: Fusion) -> None:
        self.scene, self.op = scene, op
        self.places: dict[tuple[Fusion, Attention, Expr], Expr] = {}
        size = ZERO
        for part, step in [(x, step) for x in op.parts for step in _steps(x)]:
            for slot, columns in _slots(step):
                axes = (*step.batch, *step.rows, *columns)
                place = algebra.flatten(axes, [v.extent for v in axes])
                self.places[part, step, slot] = algebra.add(size, place)
                size = algebra.add(size, scalar.count(axes))
        self.buffer = buffer(Scratch("partials", op, Array(FLOAT, (size,), (ONE,))), FLOAT)
        self.makers = {node: part for part in op.parts for node in part.replaces}
        self.finished = scalar.transform(self._rule)

    def steps(self) -> tuple[Step, ...]:
        alike = defaultdict(list)
        for part in self.op.parts:
            for turn, step in enumerate(_steps(part)):
                kept = [store for store in step.outputs if store not in _results(step)]
                kept += (
                    Store(self.buffer, FLOAT, self.places[part, step, slot], slot, columns)
                    for slot, columns in _slots(step)
                )
                bare = dataclasses.replace(step, outputs=tuple(kept))
                alike[turn, unify.outline(bare)].append(bare)
        groups = (alike[key] for key in sorted(alike, key=lambda key: key[0]))
        nests = batching.share_rows(list(map(self._nest, self.op.replaces)), by_scale=False)
        return *(batching.side_by_side(g, self.op.bindings) for g in groups), Scatter(tuple(nests))

    def _nest(self, node: Node) -> Nest:
        index = digits.fresh(self.scene.sizes.shape(node))
        axes = digits.variables(*index)
        first = _steps(self.makers[node])[0]
        count = sum(len(s.columns) for s in _results(first) if s.buffer.attr.node is node)
        rows, columns = axes[: len(axes) - count], axes[len(axes) - count :]
        store = self.scene.result(Result(node), index, ZERO, *columns)
        store = dataclasses.replace(store, value=self._element(node, store.address))
        return named(Nest(tuple(rows), (store,)), rows, columns)

    def _rule(self, e: Expr) -> Expr | None:
        ref = e.args[0].attr if e.op == Op.LOAD else None
        if isinstance(ref, Ref) and ref.base in self.makers:
            return self._element(ref.base, e.args[1])
        return None

    def _element(self, node: Node, address: Expr) -> Expr:
        """What a part would have stored there. A later step does some of the rows again."""
        part, found = self.makers[node], scalar.F0
        for step in _steps(part):
            (store,) = (s for s in _results(step) if s.buffer.attr.node is node)
            slots = {
                slot: load(self.buffer, self.places[part, step, slot], FLOAT)
                for slot, _ in _slots(step)
            }
            point = {
                v: algebra.mod(algebra.div(address, stride), v.extent)
                for v, stride in algebra.strides(store.address).items()
                if v is not ONE
            }
            point |= {step.feature: ZERO} if step.feature and step.feature.extent is ONE else {}
            value, valid = (
                self.finished(scalar.substitute(scalar.substitute(x, slots), point))
                for x in (store.value, step.valid)
            )
            value = scalar.cast(value, store.dtype)
            found = scalar.where(valid, value, found)
        return found
