"""Tiles and registers, from rules over what a step fixes. No size of a call chooses a kernel.

The constants were fitted on an H200.
"""

from __future__ import annotations

from dataclasses import dataclass

SHARED = 228 << 10  # of a multiprocessor; each program loses 1 KiB to the system


class Unfit(Exception):
    """Why this target does not take a step."""


@dataclass(frozen=True)
class Config:
    """Each field is a constant of the headers, in capitals."""

    rows: int
    keys: int
    stages: int
    resident: int  # programs on a multiprocessor
    registers: int  # of a thread that multiplies
    loading_registers: int
    held: bool = False  # queries stay in registers
    warmed: int = 0  # tiles that are brought to the second-level cache ahead of their loads
    warms_copies: bool = False
    prefetched: int = 128
    overhead: int = 1  # what a unit costs beside its tiles, in tiles
    merge_cost: int = 3
    least_share: int = 3

    @property
    def shared(self) -> int:
        return SHARED // self.resident - 1024

    @property
    def threads(self) -> int:
        return 384 if self.resident == 1 else 256


def attention(
    rows: float, depth: int, width: int, *, converts: bool, plain: bool, notes: int, masks: int
) -> Config:
    """`depth` and `width` are the panels of a key and of a value; the latter is 0 in MLA.

    `rows` is the most that share their keys. A key has `notes` bytes, and `masks` bits to a row.
    """

    def stages(height: int, keys: int, resident: int, other: int = 0) -> int:
        room = SHARED // resident - 2048 - other - height * depth * 128
        return min(room // (keys * ((depth + width) * 128 + notes) + height * keys // 8 * masks), 4)

    if not width:
        if stages(64, 64, 1, other=9216 - 512) < 2:
            raise Unfit("two tiles of its keys do not fit in shared memory")
        registers = (200, 128) if converts else (232, 88)
        return Config(
            64, 64, stages(64, 64, 1, 9216 - 512), 1, *registers, warmed=int(converts), overhead=2
        )
    if rows <= 64 and width <= 2 and stages(64, 64, 2) >= 2:
        registers = (160, 96)
        return Config(
            64,
            64,
            stages(64, 64, 2),
            2,
            *registers,
            warmed=2 * (converts or notes > 0),
            overhead=2,
            merge_cost=4,
        )
    keys = 128 if width <= 2 and stages(128, 128, 1) >= 2 else 64
    if stages(128, keys, 1) < 2:
        raise Unfit("two tiles of its keys and values do not fit in shared memory")
    registers = (200, 104) if converts else (224, 56) if plain else (208, 88)
    held = plain and not converts and depth <= 2 and width <= 2
    return Config(
        128, keys, stages(128, keys, 1), 1, *registers, held, warmed=int(converts or notes > 0)
    )


def indexer(rows: float, heads: int, depth: int, *, masks: bool) -> tuple[Config, int]:
    """Also gives the lines of a group's queries. `depth` is the panels of a key."""
    lines = 64 if rows * heads <= 64 else 128
    resident = 2 if depth == 1 and lines == 64 else 1
    groups = 3 - resident
    room = SHARED // resident - 2048 - groups * lines * depth * 128
    stages = min(room // (128 * (depth * 128 + 16) + 256 * masks), 6)
    if stages < 2:
        raise Unfit("two tiles of its keys do not fit in shared memory")
    registers = (216, 72) if resident == 1 else (168, 88)
    tiles = groups * lines // heads, 128, stages, resident
    return Config(*tiles, *registers, warmed=3, overhead=3, merge_cost=0), lines


def expand(depth: int) -> Config:
    return Config(128, 64, min((SHARED - 2048) // (64 * 128 * depth), 6), 1, 200, 104)
