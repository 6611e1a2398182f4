"""What the passes take to be true of a graph: its storages, writes, sizes and inputs' places."""

import itertools
import random

import pytest
import sympy
import torch
from lifting import Lifted
from torch.fx.experimental.proxy_tensor import make_fx

from compile_paged.ir import algebra, expr, scalar
from compile_paged.passes import aliasing, memory, nodes
from compile_paged.passes.decline import Decline
from compile_paged.passes.lift import Lifter, digits
from compile_paged.passes.lift.lifter import refs
from compile_paged.passes.memory import Memory, Ref
from compile_paged.passes.sizes import Sizes

aten = torch.ops.aten


def traced(fn, *args, mode="fake"):
    """The graph, and its nodes by name. Inputs are named as `fn` names them, with `_1`."""
    graph = make_fx(fn, tracing_mode=mode)(*args).graph
    return graph, {node.name: node for node in graph.nodes}


def test_a_read_sees_the_last_write_to_its_storage():
    def fn(a, b, c):
        first = a.view(torch.int32) + 1
        b.mul_(2)
        own = aten._unsafe_view(c.clone(), (-1,))
        own.t_().add_(1)
        a.split(1)[1].zero_()
        return first, own, torch.sin(c, out=b)

    pool = torch.zeros(6, 4)
    graph, n = traced(fn, pool[:3], pool[3:], torch.zeros(3, 4))
    known, a = Memory(graph), n["a_1"]
    writes = [n["mul_"], n["zero_"], n["sin"]]
    assert known.writes(a) == known.writes(n["view"]) == writes and not known.writes(n["c_1"])
    assert known.writes(n["clone"]) == [n["add_"]]  # `t_` changes no data
    for before, write in zip([None, *writes], writes, strict=False):
        assert known.ref(n["view"], known.when(write)) == Ref(a, before)
        assert known.ref(n["view"], known.when(write) + 1) == Ref(a, write)
        assert known.next_write(Ref(a, before)) is write
    assert known.next_write(Ref(a, writes[-1])) is None
    assert memory.parent(n["sin"]) is n["mul_"] and memory.parent(n["clone"]) is None
    assert memory.is_view(n["view"]) and not memory.is_view(n["mul_"])
    assert known.is_input(n["view"]) and not known.is_input(n["add_"])


def test_only_what_shows_outside_the_graph_has_an_effect():
    def fn(a):
        a.mul_(2).clone().add_(1).uniform_()
        aten._assert_async(a.sum() > 0)
        return a

    graph, _ = traced(fn, torch.zeros(3))
    effects = [nodes.name(node) for node in filter(Memory(graph).has_effect, graph.nodes)]
    assert effects == ["placeholder", "mul", "uniform", "_assert_async", "output"]


@pytest.mark.parametrize(("delay", "is_inlined"), [(0, True), (1, False)])
def test_an_op_reads_a_tensor_up_to_the_write_that_changes_it(delay, is_inlined):
    def fn(a):
        gathered = (a * 2).sum(0)
        a.view(torch.int16).zero_()
        return gathered

    graph, n = traced(fn, torch.zeros(3, 4))
    known, sizes = Memory(graph), Sizes(graph)
    lifter = Lifter(known, sizes, known.when(n["zero_"]) + delay, lambda *_: True)
    closed = lifter.at(n["sum_1"], digits.fresh(sizes.shape(n["sum_1"])))
    (ref,) = refs(lifter.open(closed, expr.ZERO))
    assert ref.base is n["a_1" if is_inlined else "mul"]


def test_a_reduction_that_stays_closed_is_loaded_unless_it_is_changed():
    def fn(a):
        return [a.mean(0), a.sum(0).mul_(2), a.softmax(0)]

    lifted = Lifted(fn, (torch.zeros(4, 3),))
    lifter, index = lifted.lifter, (expr.ZERO,)
    mean = lifter.close(lifter.at(lifted.results[0], index))
    (load,) = expr.find("load", mean)
    assert scalar.substitute(mean, {load: expr.const(5.0)}) is expr.const(5.0)
    for node, at in ((lifted.results[1], index), (lifted.results[2], index * 2)):
        with pytest.raises(Decline):
            lifter.close(lifter.at(node, at))


def test_a_view_in_a_wider_type_must_be_aligned_with_its_input():
    def fn(a):
        return [a[-16:-8].view(torch.int32) + 0]

    pool = torch.randint(256, (24,), dtype=torch.uint8)
    odd, aligned = (Lifted(fn, (pool[start:],)) for start in (1, 4))
    assert odd.is_opaque(odd.results[0])
    torch.testing.assert_close(aligned.tensors((pool[4:],)), fn(pool))


def symbolic(fn, *args):
    """(sizes, the values that `fn` returns, the shape environment)."""
    graph, _ = traced(fn, *args, mode="symbolic")
    values = [nodes.value(x) for x in graph.output_node().args[0]]
    return Sizes(graph), values, nodes.value(next(iter(graph.nodes))).fake_mode.shape_env


def arithmetic(n, m):
    least, most = torch.sym_min, torch.sym_max
    return [n, m, n - 2 * m, n * m // 4, (n - 9) % m, n**3, least(n, m), most(n, 2 * m), n // m]


def test_sizes_keep_their_values():
    sizes, values, _ = symbolic(lambda a: arithmetic(*a.shape), torch.zeros(7, 3))
    symbols = [x.node.expr for x in values[:2]]
    for shape in itertools.product((2, 5, 12), repeat=2):
        got = [scalar.evaluate(sizes.of(x), dict(zip(symbols, shape, strict=True))) for x in values]
        assert got == arithmetic(*shape)
    assert [sizes.traced(sizes.of(x)) for x in values] == arithmetic(7, 3)
    assert not sizes.fixed and algebra.interval(sizes.of(values[0])) == (2, torch.inf)


@pytest.mark.parametrize("size", [lambda n, m: n // (m - 5), lambda n, m: 2**m, lambda n, m: n & 5])
def test_a_size_that_is_no_polynomial_is_guarded(size):
    sizes, (value,), env = symbolic(lambda a: [size(*a.shape)], torch.zeros(7, 3))
    assert sizes.attempt(lambda: sizes.of(value)) is expr.const(size(7, 3))
    sizes.install_guards()
    assert env.replace(value.node.expr) == size(7, 3)


def test_a_size_is_a_product_of_others_only_where_a_guard_says_so():
    sizes, values, _ = symbolic(lambda a: list(a.shape), torch.zeros(12, 3, 4))
    n, m, k = (x.node.expr for x in values)
    for fact in (sympy.Ne(k, 2 * m), sympy.Le(k, 2 * m), sympy.Eq(k, k * m), sympy.Eq(4 * m, n)):
        sizes._equate(fact)
    assert sizes.of(values[0]) is algebra.mul(sizes.of(values[1]), 4)
    assert sizes.of(values[2]).op == "size"


def test_a_recogniser_that_declines_fixes_nothing():
    sizes, (n, m), env = symbolic(lambda a: list(a.shape), torch.zeros(7, 3))

    def recognise(x, declines):
        sizes.require_constant(sizes.of(x))
        if declines:
            raise Decline("no")

    sizes.attempt(lambda: recognise(m, False))
    with pytest.raises(Decline):
        sizes.attempt(lambda: recognise(n, True))
    sizes.install_guards()
    assert [sizes.of(x).op for x in (n, m)] == ["size", "const"]
    assert [env.replace(x.node.expr).is_Integer for x in (n, m)] == [False, True]


def test_an_extent_that_is_taken_for_a_constant_is_guarded():
    def fn(a):
        pages = a.shape[0] // 4
        return [a.new_empty(x).shape[0] for x in (a.shape[0] // pages, a.shape[1] // 3, pages)]

    sizes, values, env = symbolic(fn, torch.zeros(12, 5))
    assert [sizes.of(x).attr for x in values[:2]] == [4, 1] and sizes.of(values[2]).op == "div"
    sizes.install_guards()
    for x, value in zip(values, (4, 1), strict=False):
        assert env._maybe_evaluate_static(sympy.Eq(x.node.expr, value), axioms=env.get_axioms())


def test_numbers_from_a_tensor_have_only_the_range_and_the_equalities_that_are_checked():
    def fn(a):
        x, y, z, free, small = a.tolist()
        aten._assert_scalar(x == y, "")
        aten._assert_scalar(x != z, "")
        torch._check(small >= -3)
        torch._check(small <= 9)
        return [x, y, z, free, small, free // small]

    sizes, values, _ = symbolic(fn, torch.arange(5))
    x, y, z, free, small = map(sizes.of, values[:5])
    assert x is y and x is not z
    assert (algebra.span(free), algebra.span(small)) == ((-(2**63), 2**63 - 1), (-3, 9))
    with pytest.raises(Decline):
        sizes.of(values[5])
    with pytest.raises(Decline):
        sizes.require_constant(small)


def guard(inputs, written, fn=lambda *xs: xs):
    module = make_fx(fn, tracing_mode="fake")(*inputs)
    for node in module.graph.nodes:
        node.meta["example_value"] = nodes.value(node)
    return aliasing.Guard(module, inputs, written)


def test_views_overlap_if_they_share_a_byte():
    draw, pool = random.Random(0), torch.zeros(96, dtype=torch.uint8)

    def view():
        typed = pool.view(draw.choice([torch.uint8, torch.int16, torch.int32]))
        shape, strides = ([draw.randint(1, top) for _ in range(2)] for top in (3, 4))
        return typed.as_strided(shape, strides, draw.randrange(8))

    check = guard([pool, pool.clone()], [0])
    for _ in range(300):
        a, b = view(), view()
        pool.zero_()
        a.copy_(torch.tensor(-1))
        assert bool(check.placement([a, b]).relative) == bool(b.any())


@pytest.mark.filterwarnings("ignore:.*runs this call eagerly")
@pytest.mark.parametrize(
    ("traced_at", "written", "called_at", "runs"),
    [
        ((0, 8, 16), [0], (24, 4, 12), "compiled"),
        ((0, 8, 16), [0], (0, 3, 16), "eager"),
        ((0, 8, 16), [2], (0, 3, 16), "compiled"),
        ((0, 8, 16), [1], (0, 8, 5), "eager"),
        ((0, 2, 16), [1], (0, 2, 24), "compiled"),
        ((0, 2, 16), [1], (4, 6, 16), "op by op"),
        ((0, 2, 16), [1], (0, 1, 16), "eager"),
        ((0, 2, 16), [1], (2, 0, 16), "eager"),
        ((0, 2, 16), [0], (0, 16, 2), "eager"),
        ((0, 2, 16), [0], None, "eager"),
        (None, [0], None, "compiled"),
        (None, [0], (0, 8, 16), "compiled"),
        (None, [2], (0, 8, 9), "eager"),
        (None, [], (0, 0, 0), "compiled"),
    ],
)
def test_compiled_code_runs_only_where_its_inputs_lie_as_it_assumes(
    traced_at, written, called_at, runs
):
    def inputs(starts):
        pool = torch.zeros(32)
        return [pool[i : i + 4] for i in starts] if starts else [torch.zeros(4) for _ in range(3)]

    run = guard(inputs(traced_at), written).around(lambda *_: "compiled", lambda *_: "op by op")
    result = run(*inputs(called_at))
    assert (result if isinstance(result, str) else "eager") == runs


@pytest.mark.filterwarnings("ignore:.*runs this call eagerly")
def test_two_inputs_are_watched_and_so_are_a_models_caches():
    pool = torch.zeros(8, 2, 2)
    weights = [torch.nn.Parameter(torch.zeros(2, 2), requires_grad=False) for _ in range(33)]
    for others, wrap in (
        ([], torch.as_tensor),
        (weights, torch.as_tensor),
        (weights, lambda x: torch.nn.Parameter(x, False)),
    ):
        run = guard([pool[:4], wrap(torch.zeros(4, 2, 2)), *others], [0]).around(
            lambda *_: None, None
        )
        assert run(pool[:4], pool[4:], *others) is None
        assert run(pool[:4], pool[3:7], *others) is not None


def test_an_input_whose_storage_is_addressed_may_reach_any_other():
    pool = torch.zeros(16)
    relative = guard([pool[4:8], pool[8:12]], [1], lambda a, b: a.as_strided((8,), (1,)))
    absolute = guard([pool[4:8]], [], lambda a: a.as_strided((2,), (1,), 1))
    assert relative.traced.relative and not relative.is_displaced
    assert (
        absolute.is_displaced
        and absolute.placement([pool[:4]]).relative != absolute.traced.relative
    )
