"""Tiles and registers, from rules over what a step fixes. No size of a call chooses a kernel.

The constants were fitted on an H200.
"""

from __future__ import annotations

from dataclasses import dataclass

SHARED = 228 << 10  # of a multiprocessor; each program loses 1 KiB to the system
FEW_ROWS = 16  # that share their keys: one instruction of the older tensor cores holds them
SHORT = 1024  # keys in a table that is not searched for shared prefixes, as that would not pay
_RELAY = 9216  # what latent.cuh passes between its groups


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
    lag: int = 0  # 1 if a tile is converted only after the next one is asked for
    warmed: int = 0  # how many tiles ahead notes are brought to the second-level cache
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
    rows: float,
    depth: int,
    width: int,
    *,
    converts: bool,
    plain: bool,
    notes: int,
    masks: bool,
    waits: bool,
) -> Config:
    """`depth` and `width` are the panels of a key and of a value; the latter is 0 in MLA.

    `rows` is the most that share their keys. A key has `notes` bytes, and with `masks` a bit for
    each row. With `waits`, the loading warps wait for the loads behind the notes.
    """

    def fitted(
        height: int, keys: int, resident: int, registers: tuple[int, int], **rest: int
    ) -> Config:
        room = SHARED // resident - 1792 - height * depth * 128 - (0 if width else _RELAY)
        stage = keys * ((depth + width) * 128 + notes) + height * keys // 8 * masks + 16
        stages = min(room // stage, 4)
        lag = int(stages > 2 or (width > 0 and rows <= 64))
        return Config(height, keys, stages, resident, *registers, lag, 2 * waits, **rest)

    registers = (200, 104) if converts else (216, 72) if plain else (208, 88)
    if not width:
        choices = [fitted(64, 64, 1, (224, 104) if converts else (232, 88), overhead=2)]
    else:
        narrow = [fitted(64, 64, 2, (160, 96), overhead=2, merge_cost=4)] * (rows <= 64)
        narrow.append(fitted(128, 128, 1, registers))
        choices = [*narrow * (width <= 2), fitted(128, 64, 1, registers)]
    if config := next((config for config in choices if config.stages >= 2), None):
        return config
    raise Unfit("two tiles of its keys and values do not fit in shared memory")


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
    return Config(*tiles, *registers, overhead=3, merge_cost=0), lines


def expand(depth: int) -> Config:
    return Config(128, 64, min((SHARED - 2048) // (64 * 128 * depth), 6), 1, 200, 104)
