"""Run the original graph after the fused one, and compare them at every fused op.

The original takes over each op's inputs and results as it goes. So every region is compared on
the same bits, and roundings do not add up from layer to layer.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter, Node

from compile_paged import ops
from compile_paged.compiler import Compilation
from compile_paged.passes import memory, module, nodes
from compile_paged.passes.decline import source_of
from compile_paged.passes.fusion import Fusion, Result
from compile_paged.report.flow import Sweep
from compile_paged.report.names import is_view
from compile_paged.report.reads import Inputs
from compile_paged.report.records import VerifyError, code_at, short
from compile_paged.torch_compat import storage_id, tree_leaves, tree_map_only

HALVES = (torch.float16, torch.bfloat16)
TOLERANCE = {torch.bfloat16: 4e-2, torch.float16: 1e-2, torch.float32: 1e-3}
_HUGE = 1e4  # a fill in a result, or garbage in a cache: no guide to the size of errors
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_Written = tuple[Fusion, Node]  # an op, and a storage that it writes
_ARITHMETIC = {"sdpa", "mul", "div", "add", "sub", *nodes.PRODUCTS}


@dataclasses.dataclass
class _Record:
    """What the fused ops read, returned and wrote."""

    inputs: dict[Node, Tensor] = dataclasses.field(default_factory=dict)
    results: dict[Result, Tensor] = dataclasses.field(default_factory=dict)
    # For each storage, the places and the new values of the bytes that changed.
    changes: dict[_Written, tuple[Tensor, Tensor]] = dataclasses.field(default_factory=dict)


def runner(done: Compilation) -> Callable[..., Any]:
    written = done.changed()

    def run(*args: Any) -> Any:
        record, shadows = _Record(), _shadows(args, written)
        device = ops.device_of(args)
        if device.type == "meta":
            return _Fused(done, record).module(*args)
        # Both runs draw the same random numbers.
        with torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type):
            result = _Fused(done, record).run(*args)
        torch.autograd.graph.increment_version([args[i] for i in written])
        _Original(done, record).run(*shadows)
        return result

    return module.without_autocast(run, done.needs_grad)


def _bytes(tensor: Tensor) -> Tensor:
    """All of its storage."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _laid_out(like: Tensor, data: Tensor) -> Tensor:
    """The view that `like` is, of the storage of `data`."""
    layout = like.storage_offset(), like.shape, like.stride()
    return like.new_empty(0).set_(data.untyped_storage(), *layout)  # type: ignore[arg-type]


def _shadows(args: tuple[Any, ...], written: list[int]) -> list[Any]:
    """The arguments, with a copy of each storage that is written."""
    changed = {storage_id(args[i]): args[i] for i in written}
    copies = {key: _bytes(x).clone() for key, x in changed.items()}
    keys = (storage_id(x) if isinstance(x, Tensor) and copies else None for x in args)
    pairs = zip(args, keys, strict=True)
    return [_laid_out(x, copies[key]) if key in copies else x for x, key in pairs]


class _Run(Interpreter):
    def __init__(self, module: Any, done: Compilation, record: _Record) -> None:
        super().__init__(module)
        assert done.plan is not None
        self.calls, self.scene, self.record = done.plan.calls, done.plan.scene, record
        self.extra_traceback = False

    def run_node(self, node: Node) -> Any:
        """Uninitialised memory would differ between the runs."""
        value = super().run_node(node)
        return value.zero_() if nodes.name(node) in _UNINITIALISED else value


class _Fused(_Run):
    def __init__(self, done: Compilation, record: _Record) -> None:
        super().__init__(done.rewritten, done, record)

    def run_node(self, node: Node) -> Any:
        if "fusion" not in node.meta or node.target is ops.PURE["mask_bounds"]:
            return super().run_node(node)
        fusion, storage = node.meta["fusion"], self.scene.memory.storage
        call, args = self.calls[fusion], self.fetch_args_kwargs_from_env(node)[0]
        given = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
        targets = {}
        for i, (name, x) in enumerate(zip(call.inputs, given, strict=True)):
            if isinstance(name, Node) and i < call.written:
                targets[storage[name]] = _bytes(x)
            elif isinstance(name, Node) and not self.scene.memory.writes(name):
                self.record.inputs[name] = x
        before = {name: data.clone() for name, data in targets.items()}
        results = super().run_node(node)
        for name, data in targets.items():
            (places,) = (data != before.pop(name)).nonzero(as_tuple=True)
            self.record.changes[fusion, name] = places, data[places]
        for result, x in zip(call.results, results or (), strict=True):
            if isinstance(result, Result):
                self.record.results[result] = _laid_out(x, _bytes(x).clone())
        return results


class _Original(_Run):
    """Each region also runs in float32 with garbage zeroed, which is what a kernel comes near."""

    def __init__(self, done: Compilation, record: _Record) -> None:
        super().__init__(done.traced, done, record)
        self.owner: dict[Node, tuple[Fusion, Fusion]] = {}  # the op, and the match within it
        self.regions: set[Node] = set()
        self.pending: dict[_Written, list[Node]] = defaultdict(list)  # the writes yet to be made
        for fusion in done.fusions:
            for part in fusion.parts or [fusion]:
                self.owner.update(dict.fromkeys(part.replaces, (fusion, part)))
                if not self.calls[fusion].written:
                    self.regions.update(part.region, part.replaces)
            for write in filter(memory.changes_data, fusion.replaces):
                self.pending[fusion, self.scene.memory.storage[write]].append(write)
        sweep = Sweep(Inputs.of(done.original, self.scene.memory), ends=set())
        flows = sweep.flows.items()
        self.cached = {n for n, f in flows if f.reads and not (f.products or f.is_weight)}
        self.precise: dict[Node, Any] = {}
        self.expected: dict[_Written, tuple[Tensor, list[tuple[Node, Tensor]]]] = {}

    def run_node(self, node: Node) -> Any:
        if node in self.owner and memory.changes_data(node):
            return self._write(node)
        if node in self.regions or is_view(node):
            self._run_precisely(node)
        value = super().run_node(node)
        if node in self.owner:
            value = self._check(node, value)
        for last in self.user_to_last_uses.get(node, ()):
            self.precise.pop(last, None)
        return self.record.inputs.get(node, value)

    def _run_precisely(self, node: Node) -> None:
        name = nodes.name(node)
        starts = (
            name in _ARITHMETIC and nodes.is_tensor(node) and nodes.value(node).is_floating_point()
        )
        if not starts and not any(x in self.precise for x in node.all_input_nodes):
            return
        factors = nodes.operands(node)[1:3] if name == "sdpa" else nodes.operands(node)[-2:]

        def fetch(x: Any) -> Any:
            if not isinstance(x, Node):
                return torch.float32 if x in HALVES else x
            value = self.precise.get(x, self.env[x])
            if not isinstance(value, Tensor):
                return value
            if value.dtype in HALVES:
                value = value.float()
            elif x not in self.precise and x in nodes.written(node):
                value = value.clone()
            is_factor = name in ("sdpa", "mul", *nodes.PRODUCTS) and x in factors
            if is_factor and x in self.cached and value.dtype == torch.float32:
                value = value.where(value.abs() < _HUGE, 0.0)
            return value

        args, kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), fetch)
        self.precise[node] = node.target(*args, **kwargs)  # type: ignore[operator]

    def _check(self, node: Node, eager: Any) -> Any:
        if Result(node) in self.record.results:
            ours = self.record.results[Result(node)]
            self._compare(node, ours, eager, self.precise.pop(node, eager))
            return ours
        given, precise = nodes.arguments(node), self.precise.pop(node, eager)
        values, columns = (self.record.results[Result(node, i)] for i in range(2))
        # Ties are unspecified: the chosen columns must differ, and score as eager's best do.
        dim, logits = given["dim"], self.env[given["self"]]
        best, ranks = values.sort(dim, descending=True)
        self._compare(node, best, *(x[0].sort(dim, descending=True)[0] for x in (eager, precise)))
        if ((columns < 0) | (columns >= logits.shape[dim])).any():
            raise self._error(node, "it chose a column that does not exist")
        if (columns.sort(dim)[0].diff(dim=dim) == 0).any():
            raise self._error(node, "it chose a column twice")
        both = logits, self.precise.get(given["self"], logits)
        self._compare(node, values, *(x.gather(dim, columns) for x in both))
        return (best, columns.gather(dim, ranks)) if given["sorted"] else (values, columns)

    def _compare(self, node: Node, ours: Tensor, eager: Tensor, precise: Tensor) -> None:
        part = self.owner[node][1]
        if part.kind == "cache_gather" or not ours.is_floating_point():
            wrong = _differs(ours, eager)
        else:
            dtypes = {nodes.value(n).dtype for n in (*part.region, node) if nodes.is_tensor(n)}
            if torch.get_float32_matmul_precision() != "highest":
                dtypes.add(torch.float16)  # TF32 has its precision
            tolerance = max(TOLERANCE[t] for t in dtypes & TOLERANCE.keys() | {torch.float32})
            floor = float(nodes.name(node) in ("amax", "max", "logsumexp"))  # these are exponents
            agrees = [_close(ours, x, tolerance, floor) for x in (eager, precise)]
            is_garbage = eager.isnan() & precise.isnan()
            wrong = ~(agrees[0] | agrees[1] | is_garbage)
        if wrong.any():
            raise self._error(node, _first(wrong, ours, eager))

    def _write(self, node: Node) -> Any:
        """A launch's writes to one storage are compared once the last of them is made."""
        key = self.owner[node][0], self.scene.memory.storage[node]
        data = _bytes(self.env[nodes.written(node)[0]])
        if key not in self.expected:
            places, values = self.record.changes.pop(key)
            self.expected[key] = data.index_put((places,), values), []
        ours, made = self.expected[key]
        contested = self._contested(node)
        target = super().run_node(node)
        _copy_where(contested, _laid_out(target, ours), target)
        made.append((node, target))
        self.pending[key].remove(node)
        if self.pending[key]:
            return target
        del self.expected[key]
        for write, view in made if not torch.equal(data, ours) else ():
            theirs = _laid_out(view, ours)
            if (wrong := _differs(theirs, view)).any():
                raise self._error(write, f"in the written tensor, {_first(wrong, theirs, view)}")
            _copy_where(~wrong, theirs, view)  # NaNs may differ in their bits
        if not torch.equal(data, ours):
            raise self._error(node, "it changed memory outside the tensor that it writes")
        return target

    def _contested(self, write: Node) -> Tensor:
        """The elements that an indexed write names twice, whose new value is unspecified."""
        given = tree_map_only(Node, self.env.__getitem__, nodes.arguments(write))
        target, name = given["self"], nodes.name(write)
        if name not in ("index_put", "_index_put_impl", "index_copy", "scatter"):
            return target.new_zeros((), dtype=torch.bool)
        counts = target.new_zeros(target.shape, dtype=torch.int32)
        if name == "scatter":
            counts.scatter_add_(given["dim"], given["index"], counts.new_ones(given["index"].shape))
        elif name == "index_copy":
            counts.index_add_(given["dim"], given["index"], counts.new_ones(given["source"].shape))
        else:
            torch.ops.aten.index_put_(counts, given["indices"], counts.new_ones(()), True)
        return counts > 1

    def _error(self, node: Node, detail: str) -> VerifyError:
        fusion, part = self.owner[node]
        source, target = source_of(part.anchor), self.calls[fusion].program.targets[0]
        return VerifyError(
            f"{short(source)}: fused {part.kind} on target {target!r} differs from the original: "
            f"{detail}\n    {code_at(source)}"
        )


def _differs(a: Tensor, b: Tensor) -> Tensor:
    bits = _BITS[a.element_size()]
    return (a.view(bits) != b.view(bits)) & ~(a.isnan() & b.isnan())


def _copy_where(condition: Tensor, source: Tensor, target: Tensor) -> None:
    if condition.any():
        source, target = (x.view(_BITS[x.element_size()]) for x in (source, target))
        target.copy_(source.where(condition, target))


def _close(ours: Tensor, theirs: Tensor, tolerance: float, floor: float) -> Tensor:
    """Relative to each element, plus the tensor's typical size, since sums cancel."""
    ours, theirs = ours.float(), theirs.float()
    typical = theirs.abs()[theirs.abs() < _HUGE].square().mean().sqrt().nan_to_num().item()
    return ours.isclose(theirs, tolerance, tolerance * max(typical, floor), equal_nan=True)


def _first(wrong: Tensor, ours: Tensor, eager: Tensor) -> str:
    at = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements differ; the first, at {list(at)}, "
        f"is {ours[at].item():.6g} where eager gives {eager[at].item():.6g}"
    )
