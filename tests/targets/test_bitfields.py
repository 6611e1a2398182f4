"""A bit field that the GPU targets find in an expression has that expression's value."""

import random

import pytest
import torch

from compile_paged.ir import scalar
from compile_paged.ir.expr import ZERO, buffer, const, load
from compile_paged.ir.operations import Op
from compile_paged.lowering.bitfields import field

TYPES = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64


def chain(pick, e):
    for _ in range(pick.randint(1, 4)):
        if (op := pick.choice([Op.SHL, Op.SHR, Op.BITAND, Op.CAST])) == Op.CAST:
            e = scalar.cast(e, pick.choice(TYPES))
        elif op == Op.BITAND:
            e = scalar.bitwise(op, e, const(2 ** pick.choice([2, 4, 9]) - 1 << pick.choice([0, 4])))
        else:
            e = scalar.bitwise(op, e, const(pick.choice([1, 4, 7, 12, 28, 56, 60, 63])))
            e = scalar.cast(e, torch.int64)
    return e


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_field_equals_its_expression(dtype):
    pick, word, found = random.Random(0), load(buffer(0, dtype), ZERO, dtype), 0
    for _ in range(400):
        if not (bits := field(e := chain(pick, word))):
            continue
        found += 1
        for x in (scalar.wrapped(n, dtype) for n in (-1, pick.getrandbits(64), 0x5A << 56 | 0xA5)):
            code = (x >> bits.shift) % 2**bits.width
            code -= (bits.signed and code >> bits.width - 1) << bits.width
            want = scalar.evaluate(scalar.substitute(e, {word: const(x)}), ())
            assert code << bits.zeros == want, (e, x)
    assert found > 100
