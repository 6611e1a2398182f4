"""Writes that meet each other, or their own sources, and code that must stay on one side of them.

`reference` reads everything before it writes, which hides a race. Here the points that a spec
calls independent run one at a time, from either end.
"""

import collections
import dataclasses
import itertools
import random
from unittest import mock

import harness
import pytest
import torch
from fuzz.routes import recorded, with_dynamo
from numpy import s_
from quick import check, kinds, table

from compile_paged import ops
from compile_paged.ir import algebra, scalar, spec
from compile_paged.ir.expr import const, find, var
from compile_paged.lowering import reference
from compile_paged.passes.recognise import overlap
from compile_paged.passes.rewrite import batching

build = reference.build


def points(nest, sizes):
    rows = [v for v in nest.rows if v not in nest.coupled]
    for store in nest.stores:
        one = dataclasses.replace(
            nest, rows=nest.coupled, stores=(dataclasses.replace(store, columns=()),)
        )
        axes = (*rows, *store.columns)
        for at in itertools.product(*(range(scalar.evaluate(v.extent, sizes)) for v in axes)):
            values = dict(zip(axes, map(const, at), strict=True))
            yield spec.map_expressions(one, scalar.transform(values.get))


def stepwise(order):
    def builder(step, device, workspace):
        def kernel(buffers, sizes):
            parts = [part for nest in step.nests for part in points(nest, sizes)]
            for part in parts[::order]:
                build(spec.Scatter((part,)), device, workspace)(buffers, sizes)

        return kernel if isinstance(step, spec.Scatter) else build(step, device, workspace)

    return builder


def inputs():
    """Two caches of six blocks, rows for three of them, and two lists of blocks that overlap."""
    i, j = torch.tensor([4, 1, 2]), torch.tensor([1, 2, 5])
    return *torch.randn(2, 6, 2, 2).unbind(), torch.randn(3, 2, 2), i, j


def in_any_order(fn, *args):
    for order in (1, -1):
        ops._kernels.cache_clear()
        with mock.patch.object(reference, "build", stepwise(order)):
            report = check(fn, *args or inputs(), tolerance=0)
        ops._kernels.cache_clear()
    return report


def assigned(*assignments):
    """A function of assignments, each of which gives (target, subscript, value)."""

    def fn(*args):
        for assignment in assignments:
            target, subscript, value = assignment(*args)
            target[subscript] = value

    return fn


ASSIGNMENTS = {
    "moved": lambda a, b, x, i, j: (a, j, a[i]),
    "scaled in place": lambda a, b, x, i, j: (a, i, a[i] * 2),
    "moved and transposed": lambda a, b, x, i, j: (a, j, a[i].mT),
    "moved and reversed": lambda a, b, x, i, j: (a, j, a[i].flip(2)),
    "first column spread": lambda a, b, x, i, j: (a, j, a[i, :, :1] * 2),
    "to the other column": lambda a, b, x, i, j: (a, s_[j, :, 0], a[i, :, 1]),
    "to the other half": lambda a, b, x, i, j: (a, s_[j, 1], a[i, 0]),
    "a half to a column": lambda a, b, x, i, j: (a, s_[j, :, 1], a[i, 0]),
    "within a half": lambda a, b, x, i, j: (a, s_[j, 1], a[i, 1]),
    "a fixed block spread": lambda a, b, x, i, j: (a, j, a[2] * 2),
    "by a looked-up column": lambda a, b, x, i, j: (a, j, a[i][:, :, i[:2] % 2 ^ 1]),
    "rows of another width": lambda a, b, x, i, j: (a.view(8, 3)[:, :2], j, a.view(12, 2)[i]),
    "rows one element on": lambda a, b, x, i, j: (a.view(-1)[1:13].view(6, 2), j, a.view(12, 2)[i]),
    "rows that overlap": lambda a, b, x, i, j: (a.view(12, 2), j, a.view(-1).unfold(0, 2, 1)[i]),
    "of another width": lambda a, b, x, i, j: (
        a.view(torch.int16)[:, 0],
        j,
        a.view(torch.int32)[i].flatten(1).short(),
    ),
    "one block apart": lambda a, b, x, i, j: (a[3:], i % 3, a[:3][j % 3]),
    "one block shared": lambda a, b, x, i, j: (a[2:], i - 1 ^ 1, a[:3][(i + 1) % 3]),
    "scaled by its maximum": lambda a, b, x, i, j: (a, i, a[i] / a[i].abs().amax(-1, True)),
    "halves exchanged": lambda a, b, x, i, j: (a, j, torch.cat([a[i, 1:], a[i, :1]], 1)),
    "beside new rows": lambda a, b, x, i, j: (a, j, torch.cat([x[:, :1], a[i, :1]], 1)),
    "new rows in two parts": lambda a, b, x, i, j: (a, j, torch.cat([x[:, 1:], b[i, :1]], 1)),
    "a slice shifted up": lambda a, b, x, i, j: (a, s_[1:4], a[:3] * 2),
    "a slice shifted down": lambda a, b, x, i, j: (a, s_[:3], a[1:4] * 2),
    "a slice onto itself": lambda a, b, x, i, j: (a, s_[1:4], a[1:4] * 2),
    "a slice reversed": lambda a, b, x, i, j: (a, s_[1:4], a[1:4].flip(0)),
    "a block transposed": lambda a, b, x, i, j: (a, 2, a[2].T * 2),
    "a block moved": lambda a, b, x, i, j: (a, 2, a[3]),
    "a value with a spare axis": lambda a, b, x, i, j: (a, j, x[None]),
}


@table("assignment", ASSIGNMENTS)
def test_a_write_reads_what_was_there_before_it(assignment):
    assert in_any_order(assigned(assignment)).matches


def new_rows(a, b, x, i, j):
    return a, i, x


SEQUENCES = {
    "other rows": (new_rows, lambda a, b, x, i, j: (a, j, x * 2)),
    "equal forms": (
        new_rows,
        lambda a, b, x, i, j: (a, j, b[:3]),
        lambda a, b, x, i, j: (a, i, b[3:]),
    ),
    "one half": (new_rows, lambda a, b, x, i, j: (a, s_[j, 1], x[:, 0])),
    "transposed": (new_rows, lambda a, b, x, i, j: (a.mT, j, x)),
    "read afterwards": (new_rows, lambda a, b, x, i, j: (b, i, a[j])),
    "read before": (lambda a, b, x, i, j: (b, i, a[j]), new_rows),
    "exchanged": (lambda a, b, x, i, j: (b, i, a[j]), lambda a, b, x, i, j: (a, i, b[j])),
    "moved twice": (lambda a, b, x, i, j: (a, j, a[i]),) * 2,
    "blocks in turn": [lambda a, b, x, i, j, n=n: (a, n + 1, a[n]) for n in range(3)],
    "blocks in reverse": [lambda a, b, x, i, j, n=n: (a, 2 - n + 1, a[2 - n]) for n in range(3)],
    "slices in turn": [
        lambda a, b, x, i, j, n=n: (a, s_[n + 2 : n + 4], a[n : n + 2]) for n in (0, 1)
    ],
    "stretches in turn": [
        lambda a, b, x, i, j, n=n: (a[n + 2 : n + 4], i[:2] % 2, a[n : n + 2][j[:2] % 2])
        for n in (0, 1, 2)
    ],
    "one token at a time": [
        lambda a, b, x, i, j, n=n: (a, i[n : n + 1] % 2, x[n]) for n in range(3)
    ],
    "ever more tokens": [lambda a, b, x, i, j, n=n: (a, j[3 - n :], b[:n]) for n in (3, 2, 2)],
    "three layers": [
        lambda a, b, x, i, j, n=n: (a[n * 2 :][:2], j[:2] % 2, b[n : n + 2]) for n in range(3)
    ],
    "layers of uneven tokens": [
        lambda a, b, x, i, j, n=n: (a.view(3, 4, 2)[n], j[: 2 + n % 2] % 5 ^ 1, b[: 2 + n % 2, 0])
        for n in range(3)
    ],
    "two chains joined": (
        lambda a, b, x, i, j: (a[:3], i[:2] % 3 * 2 % 3, x[:2]),
        lambda a, b, x, i, j: (a[3:], j[:2] % 3 // 2, x[1:]),
        lambda a, b, x, i, j: (a[2:5], j[:2] - 1, b[:2]),
    ),
    "the slots change": (
        new_rows,
        lambda a, b, x, i, j: (i, s_[:], j),
        lambda a, b, x, i, j: (b, i, x),
    ),
    "the rows change": (
        new_rows,
        lambda a, b, x, i, j: (x, 0, b[0].sin()),
        lambda a, b, x, i, j: (b, i, x),
    ),
    "through unfused code": (new_rows, lambda a, b, x, i, j: (b, i, a[j].sin())),
    "before unfused code": (lambda a, b, x, i, j: (b, i, a[j].sin()), new_rows),
    "an unfused write between": (
        new_rows,
        lambda a, b, x, i, j: (a.sin_(), s_[:0], 0),
        lambda a, b, x, i, j: (a, s_[j, 0], x[:, 1]),
    ),
    "rows and their scales": (
        lambda a, b, x, i, j: (a, i, x / x.abs().amax((1, 2), True)),
        lambda a, b, x, i, j: (b, s_[i, 0, 0], x.abs().amax((1, 2))),
        lambda a, b, x, i, j: (b, s_[j[:2], 1, 0], x[:2].amin((1, 2))),
    ),
}


@table("assignments", SEQUENCES)
def test_writes_take_effect_in_order(assignments):
    assert in_any_order(assigned(*assignments)).matches


def attend(x, cache, i):
    rows = cache[i].flatten(0, 1)
    return (x @ rows.T).softmax(-1) @ rows


STEPS = {
    "write": lambda a, b, x, i, j, last: a.index_put_((j,), last)[:0].sum() + x,
    "write the other": lambda a, b, x, i, j, last: (b.index_put_((i,), x), x)[1],
    "write new rows": lambda a, b, x, i, j, last: (a.index_put_((i,), x), last)[1],
    "attend": lambda a, b, x, i, j, last: attend(x, a, i),
    "attend again": lambda a, b, x, i, j, last: attend(last, a, j),
    "read": lambda a, b, x, i, j, last: a[2:5].sin(),
    "change": lambda a, b, x, i, j, last: (a.cos_(), last)[1],
    "change the queries": lambda a, b, x, i, j, last: x.cos_() * 2,
}
ENDS = [("attend", "attend"), ("attend", "attend again"), ("write new rows", "write the other")]
ENDS += [("write the other", "write"), ("write new rows", "write")]


@pytest.mark.parametrize(("first", "last"), ENDS)
def test_ops_are_batched_only_if_what_lies_between_can_move(first, last):
    middles = [(x,) for x in STEPS] + [("read", "change"), ("change", "read"), ("write", "read")]
    for middle in middles:

        def fn(*args, names=(first, *middle, last)):
            results = [args[2] * 2]
            for name in names:
                results.append(STEPS[name](*args, results[-1]).clone())
            return results

        assert check(fn, *inputs()).matches, middle


@pytest.mark.parametrize("between", ["nothing", "read", "change", "rows", "write", "slots"])
def test_a_write_waits_for_an_attention_only_if_nothing_would_notice(between):
    def fn(a, b, x, i, j):
        rows, new, seen = a[i].flatten(0, 1), b[:3], None
        a[j] = new
        if between == "read":
            seen = a[1:3].sin()
        elif between != "nothing":
            {"change": a, "rows": b, "write": a[2], "slots": j}[between].mul_(0)
        return (x @ rows.T).softmax(-1) @ rows, seen

    found = kinds(fn, *inputs())
    assert between != "nothing" or found == ["attention", "cache_write"]


def test_scores_are_of_the_keys_as_they_were_when_they_were_read():
    def fn(a, b, x, i, j):
        scores = x @ a[i].flatten(0, 1).T
        peak = scores.amax(-1)
        a[j], b[j] = peak[..., None], x
        return scores.softmax(-1) @ b[i].flatten(0, 1), peak

    assert check(fn, *inputs()).matches


CALLS = {
    "accumulated": lambda a, x, i: a.index_put_((i,), x, accumulate=True),
    "scattered": lambda a, x, i: a.scatter_(1, i.view(3, 1, 1).expand(3, 1, 2) % 2, x),
    "scattered and added": lambda a, x, i: a.scatter_(0, i.view(3, 1, 1), 2.0, reduce="add"),
    "copied along the last axis": lambda a, x, i: a[:3].index_copy_(2, i[:2] % 2 ^ 1, x),
    "copied along a middle axis": lambda a, x, i: a[:3].index_copy_(-2, i[:1] % 3, x[:, :1]),
    "filled from the end": lambda a, x, i: a.index_fill_(0, -i, 2),
    "multiplied": lambda a, x, i: a.index_put_((i,), x).mul_(x[0]),
    "added with a factor": lambda a, x, i: a.index_put_((i,), x)[:3].add_(x, alpha=0.3),
    "divided and rounded": lambda a, x, i: a.index_put_((i,), x).div_(0.3, rounding_mode="floor"),
    "converted": lambda a, x, i: (
        a.view(torch.int32).index_put_((i,), x.view(torch.int32))[0].copy_(x[0] * 9)
    ),
    "narrowed": lambda a, x, i: a.index_put_((i,), x)[0].copy_(x.half()[1]),
    "summed": lambda a, x, i: a.index_put_((i,), x.sum(1, True)),
    "a maximum of minima": lambda a, x, i: a.index_put_((i,), x.amin(1, True).amax(2, True)),
    "one maximum for all": lambda a, x, i: a.index_put_((i,), x / x.amax()),
}


@table("write", CALLS)
def test_other_ways_to_write(write):
    a, _, x, i, _ = inputs()
    check(lambda *args: (write(*args), None)[1], a, x, i, tolerance=0)


COMPUTED = {
    "power of a ceiling": (lambda x: 2 ** x.log2().ceil(), "exp2"),
    "power of a difference": (lambda x: (-x.log2().floor() + 3).clamp(max=5.0).exp2(), "exp2"),
    "power of a fraction": (lambda x: (x.ceil() + 0.5).exp2(), None),
    "power of a quotient": (lambda x: (x.ceil() / 3).exp2(), None),
    "power of a clamp": (lambda x: x.ceil().clamp(max=1.5).exp2(), None),
    "power of a sum": (lambda x: (x.ceil() + x[:1, :1]).exp2(), None),
    "power of an integer": (lambda x: x.int().exp2(), "exp2"),
    "logarithm in place": (lambda x: (y := x.clone(), y.log2_().ceil())[0], None),
    "sum of two rows": (lambda x: x + x.flip(0), None),
    "power of three": (lambda x: 3 ** x.ceil(), None),
    "logarithm": (lambda x: x.log2(), None),
    "logarithm used twice": (lambda x: (y := x.log2()).ceil() * y, "ceil"),
    "exponential": (lambda x: x.exp(), None),
    "root": (lambda x: x.rsqrt(), None),
    "sum": (lambda x: x + 1, "add"),
    "sum with a factor": (lambda x: x.add(x[:1, :1], alpha=0.3), None),
}


@table(("value", "inside"), COMPUTED)
def test_a_kernel_computes_only_what_every_library_rounds_alike(value, inside):
    def fn(a, x, i):
        a[i] = value(x)

    a, _, x, i, _ = inputs()
    (match,) = check(fn, a, x.abs() + 1, i, tolerance=0).matches
    (store,) = match.spec.nests[0].stores
    assert find(inside, store.value) if inside else store.value.op == "load"
    assert inside == "exp2" or not find("log2", store.value)


def redirected(a, x, slots, real=lambda slots: slots >= 0, row=None, old=None, source=None):
    """Padding repeats the write of one row, which puts back what is there if it is padding too."""
    tokens = torch.arange(len(slots))
    at = torch.where(real(slots), tokens, real(slots).int().argmax() if row is None else row)
    target, kept = slots[at].clamp(min=0), real(slots)[at].view(-1, 1, 1)
    new = x[at if source is None else source(at, tokens)]
    a[target] = torch.where(kept, new, a[target] if old is None else old(a, target))


PADDINGS = {
    "as it should be": {},
    "a fixed row": {"row": 1},
    "zeros are put back": {"old": lambda a, target: 0, "row": 0},
    "another block is put back": {"old": lambda a, target: a[target + 1], "row": 0},
    "its own row": {"source": lambda at, tokens: tokens, "row": 1},
    "a row for each": {"row": torch.tensor([2, 2, 2])},
}


@table("changes", PADDINGS)
def test_padding_that_repeats_a_write(changes):
    a, _, x, _, _ = inputs()
    x[0] = x[1] if "source" in changes else x[0]
    slots = torch.tensor([-1, -1, -1] if "source" in changes else [-1, 2, 4])
    report = check(lambda *args: redirected(*args, **changes), a, x, slots, tolerance=0)
    assert harness.kinds(report) == ["cache_write"]
    assert changes or report.matches[0].spec.nests[0].valid is not scalar.TRUE


FILTERS = {
    "two masks": lambda a, b, x, i, j: (a, i[i > 1], x[j < 5]),
    "the slots alone": lambda a, b, x, i, j: (a, i[i > 1], x[: len(i[i > 1])]),
    "the values alone": lambda a, b, x, i, j: (a, s_[: len(x[i > 1])], x[i > 1]),
    "by the mask itself": lambda a, b, x, i, j: (a[:3], i > 1, x[:2]),
    "filtered twice": lambda a, b, x, i, j: (a, i[i > 1][i[i > 1] > 2], x[i > 1][i[i > 1] > 2]),
}


@table("assignment", FILTERS)
def test_filters_that_do_not_pair_each_slot_with_its_own_value(assignment):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        harness.check(assigned(assignment), *inputs(), target="reference", tolerance=0)


def test_a_filter_that_broadcasts_against_another():
    def fn(cache, slots, rows):
        cache[slots[slots > 0], slots[slots > 3] % 2] = rows[slots > 0]

    args = torch.zeros(6, 2, 2), torch.tensor([0, 2, 0]), torch.ones(3, 2)
    report = harness.check(fn, *args, route=with_dynamo, target="reference", fullgraph=True)
    assert "may differ in number" in report.misses[0].reason


@pytest.mark.parametrize("lengths", [(7, 7, 5), (7, 5, 7), (5, 7, 7)])
def test_slots_and_values_that_differ_in_number_are_refused(lengths):
    def fn(cache, blocks, offsets, rows):
        cache[blocks, offsets] = rows

    def call(blocks, offsets, rows):
        compiled(cache, torch.arange(blocks), torch.arange(offsets), torch.ones(rows, 2))

    cache, (compiled, report) = torch.zeros(9, 9, 2), with_dynamo(fn, target="reference")
    call(3, 3, 3), call(4, 4, 4)
    assert harness.kinds(report) == ["cache_write"] * 2
    cache.zero_()
    with pytest.raises((IndexError, RuntimeError), match="shape mismatch"):
        call(*lengths)
    assert not cache.any()


@pytest.mark.parametrize("length", [3, 9])
def test_a_mask_of_another_shape_is_refused(length):
    def fn(cache, mask, row):
        cache[mask] = row

    pool, (compiled, _) = torch.zeros(12, 2, 2), with_dynamo(fn, target="reference")
    with pytest.raises(IndexError, match="shape of the mask"):
        compiled(pool[:6], torch.ones(length, dtype=torch.bool), torch.ones(2, 2))
    assert not pool.any()


def test_neighbouring_writes_keep_their_own_masks():
    def fn(a, b, x, i, j):
        first, second = i > 1, j > 1
        a[i[first]] = x[first]
        b[j[second]] = x[second]

    report = harness.check(fn, *inputs(), target="reference", fullgraph=True, tolerance=0)
    assert set(harness.kinds(report)) == {"cache_write"}


def test_a_scale_over_axes_that_are_listed_backwards():
    def fn(cache, x, slots):
        cache[slots] = x / x.amax((2, 1))[:, None, None]

    args = torch.zeros(5, 2, 3, 4), torch.rand(2, 2, 3, 4), torch.tensor([4, 1])
    (match,) = check(fn, *args, tolerance=0).matches
    assert find("reduce", *spec.expressions(match.spec))


def test_a_write_to_one_view_of_a_pool_from_another_is_no_block_copy():
    def fn(cache, rows, slots):
        cache[slots] = rows

    pool = torch.randn(9, 2, 2)
    assert kinds(fn, pool[:6], pool[6:], torch.tensor([4, 1, 2])) == ["cache_write"]


def test_a_ragged_cat_places_each_piece_after_the_last():
    def fn(a, b, x, i, j):
        pieces = a[i].flatten(0, 1)[:5], a[j[:0], 0], x[0].half(), b[j].flatten(0, 1)[1:3], a[i, 0]
        return torch.cat(pieces, -2)

    assert harness.kinds(in_any_order(fn)) == ["cache_gather"]


LABELS = {
    "new rows": (lambda a, b, x, i, j: (a, i, x), "cache_write"),
    "within a cache": (lambda a, b, x, i, j: (a, i, a[j]), "block_copy"),
    "between caches": (lambda a, b, x, i, j: (a, i, b[j]), "block_copy"),
    "changed on the way": (lambda a, b, x, i, j: (a, i, b[j] * 2), "cache_write"),
    "into a workspace": (lambda a, b, x, i, j: (x, s_[:], a[j]), "cache_gather"),
}


@table(("assignment", "kind"), LABELS)
def test_a_write_is_named_for_where_its_rows_come_from(assignment, kind):
    assert kinds(assigned(assignment), *inputs()) == [kind]


@pytest.mark.parametrize("apart", [0, 1])
def test_more_writes_than_a_launch_takes(apart):
    writes = [lambda a, x, i, n=n: (a[n * apart], i[n % 2 :][:1], x[n]) for n in range(8)]
    args = torch.zeros(8, 2, 1, 2), torch.randn(8, 1, 2), torch.tensor([1, 0])
    with mock.patch.object(batching, "MAX_MEMBERS", 3):
        assert in_any_order(assigned(*writes), *args).matches


def test_a_read_that_only_a_fused_op_uses_stays_between_two_writes():
    def fn(a, b, x, i, j):
        a[i] = x
        queries = a[2:5].sin()
        a[j] = b[:3]
        return attend(queries, b, j)

    assert kinds(fn, *inputs()) == ["attention", "cache_write", "cache_write"]


def test_random_numbers_are_drawn_in_their_order():
    def fn(a, b, x, i, j):
        return torch.rand_like(attend(x, a, i)), torch.rand_like(x), attend(b[:3], a, j)

    args, (run, report) = inputs(), recorded(fn, target="reference")
    run(*args)
    got, want = ((torch.manual_seed(1), f(*args))[1] for f in (run, fn))
    torch.testing.assert_close(got, want)
    assert report.matches


def test_a_check_on_a_number_outlives_the_code_that_was_fused():
    def fn(a, x, i):
        torch._check(i[0].item() < 5)
        a[i] = x

    (a, _, x, i, j), (run, _) = inputs(), harness.fused(fn, target="reference", fullgraph=True)
    run(a, x, i)
    with pytest.raises(RuntimeError):
        run(a, x, j.flip(0))


ROW, OUTER, INNER = var("r0", const(3)), var("c0", const(2)), var("c1", const(2))


def access(rng, columns):
    """(an access, the bytes that it touches at each pair of columns)."""
    width, start, step = (
        rng.choice([1, 1, 2]),
        rng.choice([0, 0, 1, 2, 4, 8, 12]),
        rng.choice([0, 1, 2, 4, 8]),
    )
    address = algebra.add(start, algebra.dot([ROW, OUTER, INNER], [*map(const, (step, *columns))]))
    touched = {
        (i, j): {
            start + step * r + columns[0] * i + columns[1] * j + b
            for r in range(3)
            for b in range(width)
        }
        for i, j in itertools.product(range(2), range(2))
    }
    return overlap.Access("pool", address, width), touched


def test_proofs_that_accesses_never_meet():
    rng, proofs = random.Random(0), collections.Counter()
    for _ in range(1500):
        columns = rng.choice([4, 6, 8, 16, 24, 32]), rng.choice([1, 2])
        (a, first), (b, second) = (
            access(rng, columns),
            access(rng, rng.choice([columns, columns, (16, 2)])),
        )
        if overlap.disjoint(a, b):
            proofs["disjoint"] += 1
            assert set().union(*first.values()).isdisjoint(set().union(*second.values())), (a, b)
        if a.width == 1 and overlap.private_columns([a, b], [OUTER, INNER]):
            proofs["private"] += 1
            assert not any(first[p] & second[q] for p in first for q in second if p != q), (a, b)
    assert min(proofs["disjoint"], proofs["private"]) > 20


def test_foreach_copy_is_a_copy_for_each_cache():
    def append(k_cache, v_cache, k, v):
        torch._foreach_copy_([k_cache[:, :, 5:6], v_cache[:, :, 5:6]], [k, v])

    caches, new = ([torch.randn(3, 2, n, 8) for _ in "kv"] for n in (32, 1))
    assert harness.kinds(harness.check(append, *caches, *new)) == ["cache_write"]
