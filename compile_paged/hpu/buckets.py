"""Which sizes of a rewritten graph can be rounded up, so that one static graph serves many calls.

Two can: the width of a block table that only fused ops read, and the length of a block list. The
batch size cannot, since nothing says that the caller's own operations treat rows independently.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from compile_paged.export.expansion import Call, is_fused
from compile_paged.export.sizes import formula, symbols
from compile_paged.ir import scalar, spec
from compile_paged.ir.expr import INT, ZERO, Expr, buffer, const, find, load
from compile_paged.ir.operations import Op
from compile_paged.lowering import hpu
from compile_paged.lowering.aten import steps
from compile_paged.lowering.aten.grid import Grid
from compile_paged.lowering.aten.memory import Memory
from compile_paged.passes import memory as aliasing
from compile_paged.passes import nodes

Values = Mapping[sympy.Symbol, int]
MIN_BUCKET = 4


def bucket(n: int) -> int:
    return max(MIN_BUCKET, 1 << (n - 1).bit_length())


def _arguments_in(call: Call, expressions: Sequence[Expr]) -> set[sympy.Symbol]:
    slots = (e.attr[0] for e in find(Op.SIZE, *expressions))
    return {s for i in slots for s in formula(call.arguments[i]).free_symbols}


def table_widths(graph: Graph) -> list[sympy.Symbol]:
    """The symbols that shape nothing but attention's keys and the index tensors it reads."""
    wanted: set[sympy.Symbol] = set()
    barred: set[sympy.Symbol] = set()
    for node in graph.nodes:
        if is_fused(node):
            call = Call.of(node.args)
            program = call.program
            keys = {s.key for s in program.steps if isinstance(s, spec.Attention)}
            for v in find(Op.VAR, *spec.expressions(program.steps)):
                sizes = [program.sizes[e.attr[0]] for e in find(Op.SIZE, v)]
                (wanted if v in keys else barred).update(_arguments_in(call, sizes))
            barred |= _arguments_in(call, [*spec.expressions(program.outputs + program.scratch)])
            barred.update(*map(symbols, call.tensors[: call.written]))
            barred.update(*(symbols(x) for x in call.arguments if not formula(x).is_Symbol))
            if set(program.targets) != {"hpu"}:
                barred.update(*map(symbols, node.all_input_nodes))
        elif node.op == "placeholder":
            if nodes.is_tensor(node) and nodes.value(node).dtype not in (torch.int32, INT):
                barred |= symbols(node)
        elif not isinstance(nodes.value(node), torch.SymInt):
            barred.update(symbols(node), *map(symbols, node.all_input_nodes))
    return sorted(wanted - barred, key=str)


def with_true_widths(call: Call, widths: Sequence[int]) -> Call:
    """`widths` are the numbers of rounded arguments. Only extents keep the rounded values:
    addresses, bounds and checks read the true ones, from one extra buffer each."""
    program = call.program
    first = len(call.tensors) + len(program.outputs) + len(program.scratch)

    def argument(e: Expr) -> Expr | None:
        if e.op != Op.SIZE:
            return None
        if e.attr[0] in widths:
            return load(buffer(first + widths.index(e.attr[0]), INT), ZERO, INT)
        return const(call.arguments[e.attr[0]])

    def rule(e: Expr) -> Expr | None:
        if e.op == Op.SIZE:
            return scalar.transform(argument)(program.sizes[e.attr[0]])
        return e if e.op == Op.VAR else None

    rewritten = spec.map_expressions(program.steps, scalar.transform(rule))
    return dataclasses.replace(call, program=dataclasses.replace(program, steps=rewritten))


@dataclasses.dataclass(frozen=True)
class Count:
    """The length of a block list, as a function of the graph's inputs alone."""

    step: spec.Attention
    block_size: int
    inputs: tuple[tuple[int, int], ...]  # (buffer slot, the number of the graph's input)
    sizes: tuple[tuple[int, sympy.Expr], ...]  # (size slot, its value)

    def __call__(self, args: Sequence[Any], values: Values) -> int | None:
        """Reads the lengths on the host."""
        sizes = {slot: int(x.xreplace(values)) for slot, x in self.sizes}
        buffers = Memory({slot: args[i] for slot, i in self.inputs}, torch.device("cpu"))
        step = steps.specialised(self.step, sizes)
        live = hpu.live_blocks(step, self.block_size, Grid(buffers, ()))
        return live if live is None else bucket(live)


def counts(graph: Graph) -> dict[tuple[Node, int], Count]:
    """By node and step number. Layers that share their lengths get equal counts."""
    writes = aliasing.Memory(graph).writes
    inputs = {node: i for i, node in enumerate(graph.find_nodes(op="placeholder"))}
    found = {}
    for node in filter(is_fused, graph.nodes):
        call = Call.of(node.args)
        arguments = [nodes.value(x) if isinstance(x, Node) else x for x in call.arguments]
        for number, bounds in enumerate(map(hpu.bounds, call.program.steps)):
            if bounds is None:
                continue
            read = [*spec.expressions(bounds[0])]
            tensors = {
                b.attr: dict(enumerate(call.tensors)).get(b.attr) for b in find(Op.BUFFER, *read)
            }
            if all(t and t in inputs and not writes(t) for t in tensors.values()):
                slots = (e.attr[0] for e in find(Op.SIZE, *read))
                sizes = ((i, scalar.evaluate(call.program.sizes[i], arguments)) for i in slots)
                found[node, number] = Count(
                    *bounds,
                    tuple((slot, inputs[t]) for slot, t in tensors.items()),
                    tuple((i, formula(x)) for i, x in sizes),
                )
    return found
