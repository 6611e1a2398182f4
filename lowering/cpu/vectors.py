"""The vectors of fields.py as C++, with the types and loads of vectors.h."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import FLOAT, Expr, depends
from compile_paged.ir.operations import Op
from compile_paged.lowering.cpu import bits, toolchain
from compile_paged.lowering.cpu.fields import Field, Groups, Stream, Vector
from compile_paged.lowering.cpu.printer import Code
from compile_paged.lowering.cxx import formats
from compile_paged.lowering.cxx.printer import outermost

_STORAGE = {
    **{torch.float32: "FLOAT32", torch.bfloat16: "BFLOAT16", torch.float16: "FLOAT16"},
    **{torch.float8_e4m3fn: "E4M3", torch.float8_e5m2: "E5M2"},
}
_E4M3_GAIN = 256  # see load_fp8
SCATTERED = (
    "a key's or value's elements lie far apart, or are looked up in a large table, so they are"
    " loaded one by one; keep the head dimension contiguous in the cache"
)

# On integers, these need only the low 32 bits of their operands to give their own.
_INFIX = {"add": "+", "mul": "*", "truediv": "/", "prod": "*", "and": "&", "or": "|"}
_INFIX |= {"bitand": "&", "bitor": "|", "bitxor": "^"}
_COMPARE = {"lt": "<", "le": "<=", "ge": ">=", "eq": "==", "ne": "!="}


def _fits(e: Expr) -> bool:
    """Whether a lane holds the whole value. It holds the low 32 bits of any integer."""
    if not e.is_int:
        return True
    low, high = algebra.interval(e)
    inherits = e.op in (Op.BITAND, Op.BITOR, Op.BITXOR, Op.SHR) and all(map(_fits, e.args))
    return inherits or (low >= -(2**31) and high < 2**31)


def _scales_with_e4m3(vector: Vector) -> bool:
    """Whether the shape is its one E4M3 field, or that times something else."""
    own = [s for s in vector.fields if s.dtype == torch.float8_e4m3fn]
    factors = vector.shape.args if vector.shape.op == Op.MUL else (vector.shape,)
    return len(own) == 1 and [f for f in factors if own[0] in f.free] == own


def whole_e4m3(vectors: Sequence[Vector]) -> Stream | None:
    """The stream, if the row is nothing but one that look_up_e4m3 can read."""
    streams = {field.stream for v in vectors for field, _ in v.fields.values()}
    if len(streams) != 1 or not isinstance(stream := streams.pop(), Stream):
        return None
    plain = stream.dtype == torch.float8_e4m3fn and all(v.shape in v.fields for v in vectors)
    dense = stream.offsets == tuple(range(16 * len(vectors))) and len(vectors) % 4 == 0
    return stream if plain and dense and toolchain.has("AVX512BF16", "AVX512VBMI") else None


def _list(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, numbers))


class Row:
    """Prints one row's vectors. Make it before the loop over keys, where its tables go."""

    def __init__(self, code: Code, vectors: Sequence[Vector], lanes: int) -> None:
        self._code, self._vectors, self._lanes = code, vectors, lanes
        self._named: dict[str, str] = {}  # what the vectors share: words, scales
        self._groups: dict[Groups, str] = {}  # where the key's lie
        self.gain = _E4M3_GAIN if all(map(_scales_with_e4m3, vectors)) else 1
        tables = dict.fromkeys(f.table for v in vectors for f, _ in v.fields.values() if f.table)
        self._tables = {
            table: code.array("float", [code.value(x) for x in table] * max(lanes // len(table), 1))
            for table in tables
        }

    def prepare(self, bind_key: Callable[[str], None]) -> None:
        """Computes the groups of all the keys, in a loop that fills its vectors."""
        code = self._code
        streams = dict.fromkeys(f.stream for v in self._vectors for f, _ in v.fields.values())
        for groups in (s for s in streams if isinstance(s, Groups)):
            count, out = groups.bytes // 4, code.name("groups")
            raw = {word: code.name("raw") for word, _ in groups.words}
            code.line(f"float {out}[KEYS * {count} + 2 * LANES];")
            for word, name in raw.items():
                code.line(f"{formats.STORED[word.dtype]} {name}[KEYS * {count}];")
            with code.count("0", "KEYS") as j:
                bind_key(f"least({j}, keys.count - 1)")
                for word, stream in groups.words:
                    start = f"(&{code.element(stream.buffer, stream.dtype, stream.start)})"
                    if stream.offsets == tuple(range(count)):
                        size = count * word.dtype.itemsize
                        code.line(
                            f"__builtin_memcpy({raw[word]} + {j} * {count}, {start}, {size});"
                        )
                        continue
                    for i, offset in enumerate(stream.offsets):
                        code.line(f"{raw[word]}[{j} * {count} + {i}] = {start}[{offset}];")
            with code.count("0", f"KEYS * {count}", simd=True) as at:
                for word, name in raw.items():
                    code.bind(word, formats.decode(f"{name}[{at}]", word.dtype))
                code.line(f"{out}[{at}] = {code.value(groups.value)};")
            self._groups[groups] = f"{out} + j * {count}"

    def write(self) -> None:
        """Passes each vector, divided by `gain`, to `use`."""
        bytewise = whole_e4m3(self._vectors)
        for i, vector in enumerate(self._vectors):
            if bytewise:
                pair = self._let(f"look_up_e4m3({self._start(bytewise)} + {i // 4 * 64})")
                self._code.line(f"use({i}, Narrow{{{pair}.{'aabb'[i % 4]}, {i % 2}}});")
                continue
            self._known = {s: self._field(*where) for s, where in vector.fields.items()}
            self._slots = frozenset(vector.fields)
            self._code.line(f"use({i}, {self._value(scalar.cast(vector.shape, FLOAT))});")

    def _let(self, text: str) -> str:
        if text not in self._named:
            self._named[text] = self._code.let("auto", text)
        return self._named[text]

    # Fields

    def _start(self, stream: Stream) -> str:
        element = self._code.element(stream.buffer, stream.dtype, stream.start)
        return self._let(f"(const char*)&{element}")

    def _field(self, field: Field, at: list[int]) -> str:
        if isinstance(field.stream, Groups):
            low, groups = min(at) // 32, self._groups[field.stream]
            low *= field.stream.bytes > 4 * self._lanes
            far = max(at) // 32 - low >= self._lanes
            a, b = (self._let(f"load({groups} + {low + i})") for i in (0, far * self._lanes))
            return self._let(f"SHUFFLE(Bits, {a}, {b}, {_list(bit // 32 - low for bit in at)})")
        is_e4m3 = field.dtype == torch.float8_e4m3fn
        if run := self._run(field.stream, at):
            return self._let(f"{run} * {_E4M3_GAIN // self.gain}.f") if is_e4m3 else run
        words, shifts = self._words(field.stream, at)
        down = f"{words} >> Bits{{{_list(shifts)}}}"
        up = f"{words} << Bits{{{_list(32 - field.bits - s for s in shifts)}}}"
        if field.table:
            size = max(len(field.table), self._lanes)
            return self._let(f"look_up<{size}>({self._tables[field.table]}, {down})")
        if field.dtype in (FLOAT, torch.bfloat16):
            return self._let(f"(Vec)({up} & {2**32 - 2 ** (32 - field.bits):#x}u)")
        if field.dtype.is_signed and not field.dtype.is_floating_point:
            return self._let(f"(Ints)({up}) >> {32 - field.bits}")
        codes = self._let(f"(Ints)({down} & {2**field.bits - 1:#x}u)")
        if not field.dtype.is_floating_point:
            return codes
        decoded = formats.decode(f"{codes}[lane]", field.dtype)
        return self._let(
            f"each_lane<Vec>([&](int lane) {{ return {decoded}; }})" + f" / {self.gain}.f" * is_e4m3
        )

    def _run(self, stream: Stream, at: list[int]) -> str | None:
        """Floats that lie side by side."""
        storage, lanes, width = _STORAGE.get(stream.dtype), self._lanes, 8 * stream.dtype.itemsize
        if not storage or at != list(range(at[0], at[0] + lanes * width, width)):
            return None
        start, first = self._start(stream), at[0] // 8
        if width > 8:
            return self._let(f"load_floats<{storage}>({start} + {first})")
        second = first // lanes % 2
        if first + (2 - second) * lanes > stream.bytes:
            second = 1
        if first < second * lanes:
            return None
        pair = self._let(f"load_fp8<{storage}>({start} + {first - second * lanes})")
        return f"{pair}.{'ab'[second]}"

    def _words(self, stream: Stream, at: list[int]) -> tuple[str, list[int]]:
        """A word for each lane, and where in it the lane's field begins.

        Nothing is read outside the stream: it may end where the tensor does.
        """
        start, lanes = self._start(stream), self._lanes
        low, high = min(at) // 32 * 4, min(max(at) // 32 * 4 + 4, stream.bytes)
        size = 1 << (high - low - 1).bit_length()
        if size > 8 * lanes:
            self._code.cautions.add(SCATTERED)
            places = [min(bit // 32 * 4, stream.bytes - 4) for bit in at]
            words = ", ".join(f"load<u32>({start} + {place})" for place in places)
            shifts = [bit - 8 * place for bit, place in zip(at, places, strict=True)]
            return self._let(f"Bits{{{words}}}"), shifts
        if size > min(4 * lanes, stream.bytes):
            size //= 2
        first, second = min(low, stream.bytes - size), high - size
        joined = [
            bit - 8 * first if bit < 8 * (first + size) else bit - 8 * second + 32 * lanes
            for bit in at
        ]
        a = b = self._let(f"load_bytes<{size}>({start} + {first})")
        if max(joined) >= 32 * lanes:
            b = self._let(f"load_bytes<{size}>({start} + {second})")
        if size > 4 or a != b:
            a = self._let(f"SHUFFLE(Bits, {a}, {b}, {_list(bit // 32 for bit in joined)})")
        return a, [bit % 32 for bit in joined]

    # Arithmetic

    def _value(self, e: Expr) -> str:
        if e not in self._known:
            if depends(e, self._slots):
                self._known[e] = self._let(text) if (text := self._whole(e)) else self._by_lane(e)
            else:
                same = self._code.value(e)
                spread = f"{'' if e.is_int else '-'}i32({same}) + Ints{{}}"
                self._known[e] = self._let(f"splat({same})" if e.is_float else spread)
        return self._known[e]

    def _whole(self, e: Expr) -> str | None:
        """The operation on whole vectors, if it has such a form."""
        op, args, value = e.op, e.args, self._value
        if op == Op.ADD and args[1].op != Op.CONST:  # adding a constant is one way to round
            for product, other in (args, args[::-1]):
                if product.op == Op.MUL and depends(product, self._slots) and not self._code.exact:
                    return f"multiply_add({', '.join(map(value, (*product.args, other)))})"
        if op in _INFIX:
            return f" {_INFIX[op]} ".join(map(value, args))
        if op in (Op.NEG, Op.NOT):
            return f"{'-' if op == 'neg' else '~'}{value(args[0])}"
        if op == Op.WHERE:
            return "{} ? {} : {}".format(*map(value, args))
        if op == Op.SUM:
            terms = (
                f"i32({formats.literal(c)}) * {value(a)}"
                for a, c in zip(args, e.attr[0], strict=True)
            )
            return f"{' + '.join(terms)} + i32({formats.literal(e.attr[1])})"
        k = bits.power_of_two(args[1]) if op in (Op.DIV, Op.MOD) else None
        if op == Op.MOD and k is not None and k < 32:
            return f"{value(args[0])} & {2**k - 1}"
        if op == Op.CAST and e.dtype == torch.int32 and args[0].is_int:
            return value(args[0])
        if not all(map(_fits, args)):
            return None
        if op == Op.DIV and k is not None:
            return f"{value(args[0])} >> {min(k, 31)}"
        if op in _COMPARE:
            return f" {_COMPARE[op]} ".join(map(value, args))
        if op in (Op.SHL, Op.SHR) and algebra.within(args[1], algebra.lift(32)):
            return (" << " if op == Op.SHL else " >> ").join(map(value, args))
        if op == Op.CAST and e.dtype in (FLOAT, torch.bfloat16):
            x = value(args[0])
            x = f"__builtin_convertvector({x}, Vec)" if args[0].is_int else x
            return x if e.dtype == FLOAT else f"round_to_bfloat16({x})"
        return None

    def _by_lane(self, e: Expr) -> str:
        """The scalar printer's code, in a loop that the compiler may vectorise."""
        code, slots = self._code, self._slots
        operands = outermost(e.args, lambda x: x in slots or _fits(x) or not depends(x, slots))
        inputs = {x: self._value(x) for x in operands if depends(x, slots)}
        key = f"{id(e)} {list(inputs.values())}"
        if key not in self._named:
            if e.op == Op.LOAD:
                code.cautions.add(SCATTERED)
            out = code.name("lanes")
            code.line(f"{'float' if e.is_float else 'i32'} {out}[LANES];")
            code.hoist(e)
            with code.count("0", "LANES", simd=True) as lane:
                for x, vector in inputs.items():
                    code.bind(x, f"{'u32' * (x.dtype == torch.uint32)}({vector}[{lane}])")
                sign = "" if e.is_float or e.is_int else "-"
                code.line(f"{out}[{lane}] = {sign}{code.value(e)};")
            self._named[key] = self._let(f"load<{'Vec' if e.is_float else 'Ints'}>({out})")
        return self._named[key]
