"""Three ways to compile a program. Each gives (the compiled function, a report that grows)."""

import copy
import operator
from unittest import mock

import torch
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, GraphModule
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from compile_paged import Report, building, compiler, ops
from compile_paged.options import Options
from compile_paged.passes import trace
from compile_paged.passes.normalise import normalise

aten = torch.ops.aten
_CONTEXT = TracingContext(FakeTensorMode(allow_non_fake_inputs=True))


class _Recorder(TorchDispatchMode):
    """Builds the ATen graph of an eager run, with the real tensors as its example values."""

    def __init__(self, args):
        super().__init__()
        self.graph, self.root, self.nodes = Graph(), torch.nn.Module(), {}
        for i, x in enumerate(args):
            self._name(x, self.graph.placeholder(f"arg{i}")).meta["label"] = f"arg{i}"

    def _name(self, x, node):
        # `detach` keeps the present shape, should `squeeze_` or the like change it.
        node.meta["val"] = tree_map_only(torch.Tensor, torch.detach, x)
        self.nodes[id(x)] = node, x
        return node

    def node(self, x):
        if not isinstance(x, torch.Tensor):
            return x
        if id(x) not in self.nodes:
            name = f"constant{len(self.nodes)}"
            self.root.register_buffer(name, x.clone())
            self._name(x, self.graph.get_attr(name))
        return self.nodes[id(x)][0]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        op = aten.lift_fresh_copy.default if op is aten.lift_fresh.default else op
        operands = map_aggregate((args, kwargs or {}), self.node)
        result = op(*args, **kwargs or {})
        node = self._name(result, self.graph.call_function(op, *operands))
        for i, part in enumerate(() if isinstance(result, torch.Tensor) else result):
            self._name(part, self.graph.call_function(operator.getitem, (node, i)))
        return result


def _record(fn, args):
    """The graph as `trace.trace` would give it, and the structure of its results."""
    recorder = _Recorder(args)
    with mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", ops.SDPA), recorder:
        leaves, structure = tree_flatten(fn(*args))
    recorder.graph.output(tuple(map(recorder.node, leaves)))
    normalise(recorder.graph)
    return GraphModule(recorder.root, recorder.graph), structure


def recorded(fn, *, target, **_):
    """Without Dynamo or fake tensors, which cost ten times the passes. It has no guards, so it
    suits only calls that keep their shapes and views, and no shape that depends on data."""
    report, options, compiled = Report(), Options(target), []

    def build(args):
        traced, structure = _record(fn, copy.deepcopy(args))
        with tracing(_CONTEXT), mock.patch.object(trace, "trace", return_value=traced):
            done = compiler.rewrite(traced, args, options)
        report.matches += done.report.matches
        report.misses += done.report.misses
        if done.rewritten is None:
            return fn
        return lambda *args: tree_unflatten(done.rewritten.forward(*args), structure)

    def run(*args):
        if not compiled:
            compiled.append(build(args))
        return compiled[0](*args)

    return run, report


def with_inductor(fn, *, target, **shapes):
    """The whole backend."""
    report, options = Report(), Options(target)

    def record(gm, inputs):
        run, done = building.build(gm, inputs, options)
        report.matches += done.report.matches
        report.misses += done.report.misses
        return run

    return torch.compile(fn, backend=record, **shapes), report


def with_dynamo(fn, **settings):
    """The whole backend, its guards and AOTAutograd included, but Inductor generates no code."""
    from compile_paged import handover  # looks for a GPU, which no later fork could then use

    compiled, report = with_inductor(fn, **settings)
    aot_eager = torch._dynamo.lookup_backend("aot_eager")
    stand_in = mock.patch.object(
        handover.inductor, "compile_fx", lambda gm, inputs, **_: aot_eager(gm, inputs)
    )
    return stand_in(compiled), report


ROUTES = {"recorded": recorded, "dynamo": with_dynamo, "inductor": with_inductor}
