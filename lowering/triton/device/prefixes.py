# mypy: ignore-errors
"""Finds requests whose tables begin alike, and bundles as many of them as fill a tile's rows.

Each request has a record. That of a bundle's first member says how many members there are, and for
each seat: the request, its keys, and how many of those are the first member's. The other members'
records have no members. A request that shares nothing is a bundle of one.

`length(request, row, on, *length_args)` is how many keys a row sees from key 0 on, and
`entry(request, key, on, *entry_args)` where a key lies. Neither reads where it is not `on`.
"""

import triton
import triton.language as tl

from compile_paged.lowering.triton.device.arithmetic import steps
from compile_paged.lowering.triton.device.schedule import FAR

HEIGHT = tl.constexpr(64)  # the rows of a bundle's tile
SEATS = tl.constexpr(16)
_REQUEST, _LENGTH, _COMMON, _MEMBERS, PITCH = map(tl.constexpr, (0, 16, 32, 48, 56))  # in words
_LEAST_PREFIX = tl.constexpr(256)
_NEIGHBOURS = tl.constexpr(128)  # requests that are searched together
_SAMPLE, _PROBES = tl.constexpr(16), tl.constexpr(16)  # requests, and keys of each
_PAGES = tl.constexpr(512)  # that are compared at a time
_START = tl.constexpr(3)  # what starting a segment costs, in key tiles
# On an H100, in the time that the first kernel takes for a key in the L2 cache: what a key takes in
# a bundle's tile, and what a request pays for being in a bundle.
_TALL_RATE, _SETBACK = tl.constexpr(3.0), tl.constexpr(1200.0)


@triton.jit
def search(
    length: tl.constexpr,
    length_args,
    entry: tl.constexpr,
    entry_args,
    records,
    requests,
    group,
    page,
    RATE: tl.constexpr,
):
    """Whether bundles will pay. If so, the programs write the records between them.

    Fellows have the same entry at a quarter of the mean length. Every program judges alike, by a
    sample. This kernel takes RATE times as long for a key in memory as for one in the L2 cache.
    """
    sample = tl.arange(0, _SAMPLE) * tl.minimum(requests, _NEIGHBOURS) // _SAMPLE
    others = tl.arange(0, _NEIGHBOURS)
    lengths = length(sample, sample * 0, sample < requests, *length_args)
    others_lengths = length(others, others * 0, others < requests, *length_args)
    probe = tl.maximum(tl.sum(lengths // _SAMPLE) // 4, _LEAST_PREFIX - 1)
    ours = entry(sample, sample * 0 + probe, probe < lengths, *entry_args)
    theirs = entry(others, others * 0 + probe, probe < others_lengths, *entry_args)
    alike = (ours[:, None] == theirs[None, :]) & (probe < others_lengths)[None, :]
    fellows = tl.where(probe < lengths, tl.sum(alike.to(tl.int32), 1), 1)
    pays = tl.max(fellows) > 1
    if pays:
        alike &= sample[:, None] != others[None, :]
        fellow = tl.max(tl.where(alike, others[None, :], 0), 1)
        limit = tl.minimum(lengths, length(fellow, fellow * 0, fellows > 1, *length_args))
        step = (limit // _PROBES)[:, None]
        key = step * (1 + tl.arange(0, _PROBES)[None, :]) - 1
        own = entry(key * 0 + sample[:, None], key, key >= 0, *entry_args)
        same = own == entry(key * 0 + fellow[:, None], key, key >= 0, *entry_args)
        shared = tl.sum(tl.where(same, step, 0), 1).to(tl.float32)
        members = tl.minimum(fellows, _seats(group))
        bundled = (lengths - shared + shared / members) * _TALL_RATE + _SETBACK
        pays = tl.sum(bundled) < tl.sum((lengths - shared) * RATE + shared)
    if pays:
        for me in steps(tl.program_id(0), requests, tl.num_programs(0)):
            _seat(length, length_args, entry, entry_args, records, requests, group, page, probe, me)
    return pays


@triton.jit
def _seats(group):
    return tl.minimum(HEIGHT // group, SEATS)


@triton.jit
def _seat(
    length: tl.constexpr,
    length_args,
    entry: tl.constexpr,
    entry_args,
    records,
    requests,
    group,
    page,
    probe,
    me,
):
    """Fellows are seated in order, so that no result depends on timing."""
    others = me // _NEIGHBOURS * _NEIGHBOURS + tl.arange(0, _NEIGHBOURS)
    lengths = length(others, others * 0, others < requests, *length_args)
    able = probe < lengths
    marks = entry(others, others * 0 + probe, able, *entry_args)
    fellow = able & (marks == tl.sum(tl.where(others == me, marks, 0)))
    fellow = tl.where(tl.sum(tl.where(others == me, lengths, 0)) > probe, fellow, others == me)
    fellow = fellow.to(tl.int32)
    rank, seats = tl.sum(tl.where(others < me, fellow, 0)), _seats(group)
    seat = rank % seats
    first = tl.min(tl.where(tl.cumsum(fellow, 0) > rank - seat, others, FAR))

    row = tl.arange(0, HEIGHT)
    ends = length(row * 0 + me, row, row < group, *length_args)
    common = tl.min(tl.where(row < group, ends, FAR))
    common = tl.minimum(common, tl.sum(tl.where(others == first, lengths, 0)))
    pages, done = tl.cdiv(common, page), 0
    while (done < pages) & (seat > 0):
        at = done + tl.arange(0, _PAGES)
        ours = entry(at * 0 + me, at * page, at < pages, *entry_args)
        theirs = entry(at * 0 + first, at * page, at < pages, *entry_args)
        pages = tl.min(tl.where(ours == theirs, pages, tl.minimum(at, pages)))
        done += _PAGES

    members = tl.where(seat == 0, tl.minimum(tl.sum(fellow) - rank, seats), 0)
    tl.store(records + me * PITCH + _MEMBERS, members)
    place = records + first * PITCH + seat
    tl.store(place + _REQUEST, me)
    tl.store(place + _LENGTH, tl.max(ends))
    tl.store(place + _COMMON, tl.minimum(pages * page, common))


@triton.jit
def _segments(record, members, seat, KEYS: tl.constexpr):
    """The tiles of the prefix, and the cost of each member's own. Seats lie along the last axis."""
    taken = seat < members
    common = tl.min(tl.load(record + _COMMON + seat, taken, FAR), -1, keep_dims=True)
    prefix = tl.where(members > 1, common // KEYS, 0)
    own = tl.cdiv(tl.load(record + _LENGTH + seat, taken, 0), KEYS) - prefix
    return prefix, tl.where(taken, own + _START, 0)


@triton.jit
def bundle_costs(records, exists, KEYS: tl.constexpr):
    members = tl.load(records + _MEMBERS, exists, 0)[:, None]
    prefix, costs = _segments(records[:, None], members, tl.arange(0, SEATS)[None, :], KEYS)
    return tl.sum(prefix, 1) + tl.sum(costs, 1)


@triton.jit
def run_segments(
    work: tl.constexpr, work_args, record, unit, done, reach, opens, pieces, KEYS: tl.constexpr
):
    """Call `work(unit, done, reach, opens, pieces, segment, members, *work_args)` for a piece.

    That is for the first segment, be it empty, and for each other that the piece touches.
    """
    members, seat = tl.load(record + _MEMBERS), tl.arange(0, SEATS)
    prefix, costs = _segments(record, members, seat, KEYS)
    prefix = tl.sum(prefix)
    first, begin = (members == 1).to(tl.int32), 0
    for segment in steps(first, members + 1, 1):
        end = prefix + tl.sum(tl.where(seat < segment, costs, 0))
        if (segment == first) | ((done < end) & (begin < reach)):
            skipped = tl.where(segment == 0, 0, prefix)
            start = skipped + tl.maximum(tl.minimum(done, end) - begin, 0)
            stop = skipped + tl.minimum(reach, end) - begin
            stop = tl.where((segment > 0) & (end <= reach), FAR, stop)  # costs are estimates
            work(unit, start, stop, opens, pieces, segment, members, *work_args)
        begin = end
