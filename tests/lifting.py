"""A function traced by itself and lifted whole, to compare its expressions with eager."""

import functools
from collections import defaultdict

import torch
from torch.fx import Interpreter
from torch.fx.experimental.proxy_tensor import make_fx

from compile_paged import lowering
from compile_paged.ir import algebra, expr, scalar
from compile_paged.ir.saturate import saturated
from compile_paged.ir.spec import Nest, Scatter, Store
from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline
from compile_paged.passes.lift import Lifter, digits
from compile_paged.passes.lift.lifter import refs
from compile_paged.passes.memory import Memory
from compile_paged.passes.sizes import Sizes

WIDEST = {"float": torch.float32, "int": torch.int64, "bool": torch.bool}


class Lifted:
    """`fn` returns a list of tensors. With `symbolic`, it may be evaluated at other sizes."""

    def __init__(self, fn, args, symbolic=False):
        self.module = make_fx(fn, tracing_mode="symbolic" if symbolic else "fake")(*args)
        self.graph, self.symbolic = self.module.graph, symbolic
        self.inputs = self.graph.find_nodes(op="placeholder")
        self.results, self.sizes = self.graph.output_node().args[0], Sizes(self.graph)
        self.lifter = Lifter(Memory(self.graph), self.sizes, len(self.graph.nodes), lambda *_: True)

    def at(self, node, index):
        """An element, with its reductions written out. It may load nothing but the arguments."""

        def rule(e):
            if e.op == "closed":
                points = map(expr.const, range(self.lifter.extent(e).attr))
                join = functools.partial(scalar.floating, e.attr.kind.replace("sum", "add"))
                return functools.reduce(join, (visit(self.lifter.open(e, k)) for k in points))
            if e.op == "buffer":
                assert e.attr.base in self.inputs, self.lifter.opaque
                return expr.buffer(self.inputs.index(e.attr.base), e.dtype)
            return None

        visit = scalar.transform(rule)
        return visit(self.lifter.at(node, index, len(self.graph.nodes)))

    def is_opaque(self, node):
        index = digits.fresh(self.sizes.shape(node))
        try:
            element = self.lifter.at(node, index, len(self.graph.nodes))
        except Decline:
            return True
        return any(ref.base not in self.inputs for ref in refs(element))

    @functools.cached_property
    def elements(self):
        """(index, expression, dtype) for each result."""
        indices = (digits.fresh(self.sizes.shape(node)) for node in self.results)
        pairs = zip(self.results, indices, strict=True)
        return [(index, self.at(node, index), nodes.value(node).dtype) for node, index in pairs]

    def tensors(self, args, target="reference"):
        return self.evaluated(self.elements, args, target)

    def evaluated(self, elements, args, target="reference"):
        """Values are stored at full width, so that a rounding which they lack shows."""
        results, stores, symbols = [], defaultdict(list), self._symbols(args)
        for slot, (index, element, dtype) in enumerate(elements, len(args)):
            wide = WIDEST[element.sort]
            assert wide == WIDEST[expr.const(0, dtype).sort], element
            shifts = (e.args[1] for e in expr.walk(element) if e.op in ("shl", "shr"))
            assert all(algebra.within(shift, expr.const(64)) for shift in shifts), element
            shape = [i.extent if i.free else expr.ONE for i in index]
            axes, address = tuple(i for i in index if i.free), algebra.flatten(index, shape)
            store = Store(expr.buffer(slot, wide), wide, address, element, axes[-1:])
            results.append(torch.zeros([scalar.evaluate(n, symbols) for n in shape], dtype=wide))
            if results[-1].numel():
                stores[axes[:-1]].append(store)
        step = saturated(Scatter(tuple(Nest(rows, tuple(own)) for rows, own in stores.items())))
        device = torch.device("cuda" if target == "triton" and torch.cuda.is_available() else "cpu")
        buffers = [x.to(device) for x in (*args, *results)]
        lowering.target(target).build(step, device, 1 << 20)(buffers, symbols or ())
        results = [x.cpu() for x in buffers[len(args) :]]
        narrow = [x.to(dtype) for x, (_, _, dtype) in zip(results, elements, strict=True)]
        for i, (x, y) in enumerate(zip(results, narrow, strict=True)):
            assert ((x == y.to(x.dtype)) | x.isnan()).all(), f"result {i} is no {y.dtype}"
        return narrow

    def _symbols(self, args):
        """The value of each symbol in a call."""
        if not self.symbolic:
            return {}
        run, found = Interpreter(self.module, garbage_collect_values=False), {}
        run.run(*args)
        for node, real in run.env.items():
            example = nodes.value(node)
            pairs = [(example, real)]
            if nodes.is_tensor(node):
                pairs = zip(example.shape, real.shape, strict=True)
            found |= {x.node.expr: n for x, n in pairs if isinstance(x, torch.SymInt)}
        return found


def assert_lifts(fn, *args, steps=0, target="reference"):
    """`steps` is the tolerance, in units of the last place. Returns the expressions."""
    traced = Lifted(fn, args)
    elements = [e for _, e, _ in traced.elements]
    for i, (got, want) in enumerate(zip(traced.tensors(args, target), fn(*args), strict=True)):
        close = steps * torch.finfo(want.dtype).eps if want.is_floating_point() else 0
        torch.testing.assert_close(
            got, want, rtol=close, atol=close, equal_nan=True, msg=lambda m, i=i: f"result {i}: {m}"
        )
    return elements


def changed(a, change):
    a = a.clone()
    change(a)
    return a
