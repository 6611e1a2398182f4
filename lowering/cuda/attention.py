"""An attention step as the `Spec` of attention.cuh or latent.cuh."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import Expr, const, find, slot, var
from compile_paged.ir.operations import Op
from compile_paged.ir.scalar import F1, floating
from compile_paged.ir.spec import MIXED, PEAK, Attention, Store, sum_slot
from compile_paged.lowering.cuda import pairs, tiled, tuning
from compile_paged.lowering.cuda.operands import Lines, Operand
from compile_paged.lowering.cuda.printer import Code
from compile_paged.lowering.cuda.source import Source, assemble
from compile_paged.lowering.cuda.tiled import PRODUCT
from compile_paged.lowering.cuda.tuning import Unfit
from compile_paged.lowering.cuda.units import UNIT, Units, are_copied
from compile_paged.lowering.cxx.formats import STORED
from compile_paged.lowering.ranges import ceil_div


def generate(step: Attention) -> Source:
    if step.operands not in pairs.NAMES or step.probabilities != step.operands:
        raise Unfit("it multiplies only 16-bit operands and probabilities")
    if step.feature is None or step.value is None:
        raise Unfit("it has no kernel for statistics without values")
    if any(e.is_float for e in find(Op.LOAD, step.valid)):
        raise Unfit("its plan would read every row to find the few that are to be done again")
    if any(not e.free <= {step.key, *step.batch} for e in (*step.sums, step.weight)):
        raise Unfit("it weights probabilities only by their key")
    if any(output.dtype.itemsize == 1 for output in step.outputs):
        raise Unfit("it stores no 8-bit results")
    return _Attention(step, step.feature, step.value).source()


def _scaled(score: Expr) -> tuple[Expr, float]:
    """(core, scale), with a constant scale that the exponential can take for nothing."""
    scale = 1.0
    while score.op in (Op.MUL, Op.TRUEDIV) and score.args[1].op == Op.CONST:
        factor = score.args[1].attr
        if not 2**-20 < factor < 2**20:
            break
        score, scale = score.args[0], scale * factor if score.op == Op.MUL else scale / factor
    return score, const(scale).attr


def _reciprocals(e: Expr, varying: Expr) -> Expr:
    """Divisions of what varies by what does not, as products."""

    def rule(e: Expr) -> Expr | None:
        if e.op != Op.TRUEDIV or varying not in e.args[0].free or varying in e.args[1].free:
            return None
        return floating(Op.MUL, visit(e.args[0]), floating(Op.TRUEDIV, F1, e.args[1]))

    visit = scalar.transform(rule)
    return visit(e)


class _Attention:
    def __init__(self, step: Attention, feature: Expr, value: Expr) -> None:
        self.step, self.value = step, value
        tanh = "coarse_tanh({})" if step.operands == torch.bfloat16 else "quick_tanh({})"
        self.code = code = Code({"tanh": tanh})
        if feature.extent.op != Op.CONST or feature.extent.attr % 16:
            raise Unfit("it takes head sizes that are multiples of 16")
        dots = tiled.dots(step)
        self.width = feature.extent.attr
        self.is_latent = self.width > 256
        if self.is_latent and (self.width not in (384, 512) or dots[0].k is not value):
            raise Unfit("values wider than 256 must be the first 384 or 512 features of the keys")
        self.queries = [Operand(code, dot.q, dot.axis, step.operands) for dot in dots]
        self.keys = [Operand(code, dot.k, dot.axis, step.operands) for dot in dots]
        self.values = [] if self.is_latent else [Operand(code, value, feature, step.operands)]
        self.units = Units(step, code, [value, *(dot.k for dot in dots)])
        core, self.scale = _scaled(tiled.one_product(step.dots, step.score))
        self.core = _reciprocals(core, PRODUCT)
        self.weights = [*(step.sums or [F1]), step.weight]
        noted, self.of_row, self.score_loads = self.units.split(self.core, inner=(PRODUCT,))
        self.noted = list(dict.fromkeys([*noted, *(w for w in self.weights if w.op != Op.CONST)]))

    def source(self) -> Source:
        code, step, units = self.code, self.step, self.units
        cached = [*self.keys, *self.values]
        rows = math.inf if step.runs else algebra.interval(units.group)[1]
        converts = not all(x.copied for x in cached)
        config = tuning.attention(
            rows,
            sum(k.panels for k in self.keys),
            sum(v.panels for v in self.values),
            converts=converts,
            plain=self.core is PRODUCT and not self.noted and not units.row_mask,
            notes=sum(8 if code.kind(e) == "i64" else 4 for e in self.noted),
            masks=units.row_mask,
            waits=not are_copied(self.noted),
        )
        if algebra.interval(step.key.extent)[1] > tuning.SHORT:
            units.share([*self.noted, self.value, *(dot.k for dot in step.dots)], config.rows)
        lines = Lines("bool on", lambda _: units.bind("unit.first + line"))
        queries = [(operand, lines) for operand in self.queries]
        with tiled.spec(units, config.rows, queries, self.keys, self.values):
            self._scores()
            self._outputs()
        # Slack lets a probability reach 2**8, which times a weight could overflow float16.
        slack = 0 if step.operands == torch.float16 and step.weight is not F1 else 8
        header = "latent" if self.is_latent else "attention"
        partial = self.width + ceil_div(len(self.weights), 8) * 8
        schedule = tiled.schedule(units, self.width, partial)
        source = assemble(code, config, step.operands, header, schedule, cached, SLACK=slack)
        wins = (units.shares or units.is_one_request) and not converts
        if self.is_latent or rows > tuning.FEW_ROWS or wins:
            return source
        gain = "unpacks keys in registers" if converts else "starts sooner"
        return replace(source, slower=f"Triton {gain}, which wins for so few rows")

    def _scores(self) -> None:
        code, units = self.code, self.units
        code.constants(
            "static constexpr",
            FEATURES=self.width,
            SUMS=len(self.weights) - 1,
            SCALE=self.scale,
            SCORE_LOADS=self.score_loads,
        )
        with code.function(f"bool has_query({UNIT}, i32 line)", "(line < unit.count)"):
            units.bind("unit.first + line")
            code.narrow(self.step.valid)
            code.line(f"return {code.guard};")
        units.define_records(self.noted, self.of_row)
        with code.function("float weight(const Note& note, i32 line, int i)"):
            code.receive("note", self.noted, "[line]")
            code.line(f"return {code.array('float', map(code.value, self.weights))}[i];")
        parameters = "const Row& row, i32 key, const Note& note, i32 line, float product, bool on"
        with code.function(f"float score(const Call& call, {parameters})", "on"):
            code.receive("row", self.of_row)
            code.receive("note", self.noted, "[line]")
            code.bind(self.step.key, "key")
            code.bind(PRODUCT, "product")
            code.line(f"return {code.value(self.core)};")

    def _outputs(self) -> None:
        code, step = self.code, self.step
        parameters = "i32 row, bool on, float peak, const float* sums, bool leads, auto pairs"
        with code.function(f"void store({UNIT}, {parameters})", "on"):
            self.units.bind("row", joint=False)
            code.bind(PEAK, "peak")
            for i in range(len(step.sums)):
                code.bind(sum_slot(i), f"sums[{i}]")
            code.narrow(step.valid)
            for output in step.outputs:
                if output.columns:
                    self._features(output)
                else:
                    with code.block(f"if (leads & {code.guard})"):
                        value = code.stored(output.value, output.dtype)
                        code.line(f"*{self._pointer(output, output.address)} = {value};")

    def _pointer(self, output: Store, address: Expr) -> str:
        code = self.code
        return f"(({STORED[output.dtype]}*){code.value(output.buffer)} + {code.value(address)})"

    def _features(self, output: Store) -> None:
        """A thread has its features in pairs. Those that lie side by side are stored together."""
        code, column = self.code, output.columns[0]
        value = _reciprocals(output.value, MIXED)
        along, rest = algebra.partition(output.address, [column])
        code.hoist(value, along)
        start = code.let("auto", self._pointer(output, rest))
        even = var("even", const(self.width - 1))
        mixed = slot("first"), slot("second")
        points = [{column: algebra.add(even, i), MIXED: mixed[i]} for i in (0, 1)]
        values = [scalar.substitute(value, point) for point in points]
        is_packed = along is column and output.dtype in pairs.NAMES
        is_packed = is_packed and code.widest(output.buffer, rest, 2, 16) == 16
        on = code.guard
        call = f"pairs.packed({start}, {on}, " if is_packed else f"if ({on}) pairs.each("
        with code.block(f"{call}[&](i32 feature, float first, float second)"):
            for e, name in zip((even, *mixed), ("feature", "first", "second"), strict=True):
                code.bind(e, name)
            if is_packed:
                bare = [
                    v.args[0] if v.op == Op.CAST and v.dtype == output.dtype else v for v in values
                ]
                code.line(
                    f"return {pairs.NAMES[output.dtype]}::pack({', '.join(map(code.value, bare))});"
                )
            else:
                for point, x in zip(points, values, strict=True):
                    at = code.value(scalar.substitute(along, point))
                    code.line(f"{start}[{at}] = {code.stored(x, output.dtype)};")
        code.line(");")
