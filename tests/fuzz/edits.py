"""Edits that apply at any operation of a program, and know nothing of what it computes.

One eager run tells the dtype and shape of every expression. An edit that eager refuses is dropped.
"""

import ast
import contextlib
import copy
import functools
import pickle
from collections import defaultdict
from dataclasses import replace

import torch

from . import data, oracle

ANY = (
    *("x.flip({axis})", "x.roll(1, {axis})", "x.clone()", "x.contiguous()"),
    "x.transpose(0, {axis}).contiguous().transpose(0, {axis})",
    "x.narrow({axis}, 0, 1).expand_as(x)",
    "torch.cat(x.chunk(2, {axis})[::-1], {axis})",
    "torch.cat(x.chunk(2, {axis}), {axis})",
    *("x.tril({small})", "x.triu({small})", "torch.where({mask}, x, x.flip({axis}))"),
    *("F.pad(x, (1, -1))", "F.pad(x[..., 1:], (0, 1), value={small})", "x.roll(-3, {axis})"),
    *("torch.cat([x[..., 1:], x[..., -9999:1]], -1)", "x.repeat_interleave(2, -1)[..., 1::2]"),
    "x.index_select(-1, torch.arange(x.shape[-1], device=x.device) // 2)",
)
FLOAT = (
    *("x * {real}", "x * {real}", "x * {real}", "x / {real}", "x + {real}", "{real} - x", "-x"),
    *("x.abs()", "x.relu()", "x.tanh()", "x.sigmoid()", "x.exp()", "x.exp2()", "x * x", "2 ** x"),
    *("x.floor()", "x.round()", "x.trunc()", "x.ceil()", "(x.abs() + 1).log2()", "x.nan_to_num()"),
    *("x.clamp(min={real})", "x.clamp(max={real})", "torch.where(x > {real}, x, {fill})"),
    *("x.masked_fill({mask}, {fill})", "x.masked_fill(~{mask}, {fill})", "x * {mask}"),
    *("x - x.amax({axis}, keepdim=True)", "x - x.amin({axis}, keepdim=True)", "x.softmax({axis})"),
    *("x / x.abs().sum({axis}, keepdim=True)", "x - x.logsumexp({axis}, keepdim=True)"),
    *("x + {other}", "x - {other}", "x * {other}", "x.maximum({other})"),
    *("x.add({other}, alpha={real})", "x.addcmul(x, {other})", "x.lerp({other}, {real})"),
    *("x.erf()", "x.sign()", "F.softplus(x)", "F.leaky_relu(x)", "x.abs().sqrt()"),
)
INTEGER = (
    *("x + {whole}", "x - {whole}", "x * {whole}", "x // {whole}", "x % {whole}", "{whole} - x"),
    *("(x + {whole}) - {whole}", "x * {whole} // {whole}", "x * {whole} % {positive}", "x * x"),
    *("(x << {bits}) >> {bits}", "x << {bits}", "x >> {bits}", "x & {whole}", "x ^ {whole}"),
    *("x | {small}", "-x", "~x", "(x - {positive}).abs()", "x.clamp(min={whole})"),
    *("x.clamp(max={whole})", "(x - {positive}).fmod({positive})", "x.cumsum({axis}).to(x.dtype)"),
    "(x - {positive}).div({positive}, rounding_mode='trunc')",
    *("x.masked_fill(x > {positive}, {whole})", "x.masked_fill({mask}, {whole})"),
    *("x + {other}", "x - {other}", "x * {other}", "x.minimum({other})", "x.maximum({other})"),
)
BOOLEAN = ("~x", "x & {mask}", "x | {mask}", "x ^ {mask}", "x == {mask}", "x & ({other} > {small})")
CASTS = ("int64", "int32", "int32", "int16", "int8", "uint8", "bool", "float8_e4m3fn")
READS = (
    *("x", "x.clone()", "x.sum({axis})", "x.amax({axis})", "x.amin({axis})", "x.sum()"),
    *("x.logsumexp({axis})", "x.softmax({axis})", "x.select({axis}, 0) * 2"),
    *("x.view(torch.{raw}) + 1", "(x.view(torch.{raw}) + 1).mul_(3).view(x.dtype)"),
)
UPDATES = (
    *("x.zero_()", "x.neg_()", "x.mul_(2)", "x.clamp_(max={positive})", "x.copy_(x.flip({axis}))"),
    *("x.select({axis}, 0).fill_({small})", "x.masked_fill_({mask}, {small})"),
    *("x.view(torch.{raw}).select({axis}, -1).zero_()", "x.add_({other}, alpha={positive})"),
)
NEIGHBOURS = (
    (ast.Add, ast.Sub, ast.Mult, ast.Div),
    (ast.FloorDiv, ast.Mod, ast.RShift, ast.BitAnd, ast.Mult),
    (ast.BitAnd, ast.BitOr, ast.BitXor),
    (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq),
    ("sum", "mean", "amax", "amin", "logsumexp"),
    ("softmax", "log_softmax", "cumsum", "flip"),
    ("exp", "exp2", "tanh", "sigmoid", "relu", "abs", "neg", "expm1"),
    ("round", "floor", "ceil", "trunc"),
    ("maximum", "minimum", "add", "logaddexp"),
    ("min", "max"),
    ("zeros_like", "ones_like"),
    ("new_zeros", "new_ones"),
    ("index_copy_", "index_add_"),
    ("scatter_", "scatter_add_"),
    ("long", "int", "short", "float"),
)
_PROBED = (ast.Name, ast.Call, ast.BinOp, ast.Compare, ast.Subscript, ast.UnaryOp, ast.Attribute)


class Inapplicable(Exception):
    """The program has no place for this edit."""


def _parse(text):
    return ast.parse(text, mode="eval").body


def _overwrite(node, new):
    node.__class__, node.__dict__ = new.__class__, {**new.__dict__, **_seen(node)}


def _seen(node):
    return {"seen": node.seen} if hasattr(node, "seen") else {}


def _probe(function, case):
    """Note as `seen` the dtype and shape of each expression that gives a tensor."""
    originals, twin = list(ast.walk(function)), ast.parse(ast.unparse(function)).body[0]
    for i, node in enumerate(list(ast.walk(twin))):
        if isinstance(node, _PROBED) and not isinstance(getattr(node, "ctx", 0), ast.Store):
            _overwrite(node, ast.Call(_parse("note"), [ast.Constant(i), copy.copy(node)], []))

    def note(i, value):
        if isinstance(value, torch.Tensor):
            originals[i].seen = value.dtype, tuple(value.shape)
        return value

    scope = {**vars(case), "note": note}
    exec(compile(ast.fix_missing_locations(ast.Module([twin], [])), "<probe>", "exec"), scope)
    scope[function.name](*data.place(data.draw(case, data.Call()), data.Call(), "cpu")[0])
    for node in originals:
        if getattr(node, "attr", "") in ("device", "dtype", "shape"):  # no edit there matters
            vars(node.value).pop("seen", None)


def _assigned(statement):
    """The variable that a plain assignment sets."""
    targets = statement.targets if isinstance(statement, ast.Assign) else [None]
    return getattr(targets[0], "id", None)


def _uses(tree, names):
    found = (n for n in ast.walk(tree) if isinstance(n, ast.Name) and n.id in names)
    return [n for n in found if isinstance(n.ctx, ast.Load)]


def _broadcasts(shape, onto):
    pairs = zip(reversed(shape), reversed(onto), strict=False)
    return len(shape) <= len(onto) and all(a in (1, b) for a, b in pairs)


class Editor:
    """Each public method changes `function`, which has been probed, in one place."""

    def __init__(self, function, dice):
        self.body, self.dice = function.body, dice
        self.may_return_more = function.name == "fn"
        self.at = dice.randrange(len(self.body))  # the statement to change
        self.statement = self.body[self.at]

    def _pick(self, options):
        if not (options := list(options)):
            raise Inapplicable
        return self.dice.choice(options)

    def _tensor(self):
        """An expression of the statement; as likely as not, its whole value."""
        value = getattr(self.statement, "value", None)
        if _seen(value) and self.dice.random() < 0.5:
            return value
        return self._pick(filter(_seen, ast.walk(self.statement)))

    def _variables(self):
        """Those that hold a tensor before the statement, with what was last seen in them."""
        found = {}
        for statement in self.body[: self.at]:
            found |= {n.id: n.seen for n in ast.walk(statement) if hasattr(n, "id") and _seen(n)}
            if _assigned(statement) and _seen(statement.value):
                found[_assigned(statement)] = statement.value.seen
        return found | {
            n.id: n.seen for n in ast.walk(self.statement) if hasattr(n, "id") and _seen(n)
        }

    def _whole(self, dtype):
        """Small more often than not; otherwise near a limit of some width."""
        bits = 8 * dtype.itemsize - dtype.is_signed
        if self.dice.random() < 0.5:
            return self._pick((1, 2, 3, 5, 16, 100, -1, -3))
        power = 2 ** self._pick((bits, bits, bits - 1, bits - 3, bits // 2, bits // 2 + 1))
        return self._pick(
            (power - 1, power - 1, power // 2, self.dice.randrange(power) | 1, -power)
        )

    def _fill(self, template, seen):
        """The template with its holes filled, as a function of `x`."""
        dtype, shape = seen
        near = {k: t for k, (t, s) in self._variables().items() if _broadcasts(s, shape)}
        holes = {
            "axis": lambda: self._pick([-1, *range(len(shape))]),
            "small": lambda: self._pick((0, 1, 2, -1)),
            "positive": lambda: self._pick((2, 3, 7, 16, 20)),
            "bits": lambda: self.dice.randrange(1, 8 * dtype.itemsize),
            "whole": lambda: f"({self._whole(dtype)})",
            "real": lambda: self._pick((2, 0.5, 0.25, 3, 0.3, 1.5, -1, -0.5)),
            "fill": lambda: self._pick((0, 0, 1, -1e4, "-torch.inf", "torch.finfo(x.dtype).min")),
            "raw": lambda: self._pick(("uint8", "int16", "int32")),
            "mask": lambda: self._pick(k for k in near if near[k] == torch.bool),
            "other": lambda: self._pick(k for k in near if near[k] != torch.bool),
        }
        filled = {name: draw() for name, draw in holes.items() if f"{{{name}}}" in template}
        return f"(lambda x: {template.format(**filled)})"

    def _wrap(self, node, *templates):
        function = self._fill(self._pick(templates), node.seen)
        _overwrite(node, ast.Call(_parse(function), [copy.copy(node)], []))

    def _operate(self, node):
        dtype = node.seen[0]
        own = FLOAT if dtype.is_floating_point else BOOLEAN if dtype == torch.bool else INTEGER
        self._wrap(node, *(ANY if self.dice.random() < 0.15 else own))

    def operation(self):
        """Put one more operation after an expression."""
        self._operate(self._tensor())

    def cast(self):
        """Send a value through another dtype."""
        dtypes = ("HALF", "WIDE", *(f"torch.{name}" for name in CASTS))
        self._wrap(self._tensor(), *(f"x.to({dtype}).to(x.dtype)" for dtype in dtypes))

    def constant(self):
        """Change a number, or the truth of an option."""
        places = (
            n for n in ast.walk(self.statement) if isinstance(n, ast.Constant | ast.Attribute)
        )
        numbers = (
            n
            for n in places
            if isinstance(getattr(n, "value", None), int | float) or getattr(n, "attr", "") == "inf"
        )
        node = self._pick(numbers)
        if isinstance(node, ast.Attribute):
            options = (1e4, 1e5, 9e3, 1e9, 3e38, 30.0)
        elif isinstance(old := node.value, bool):
            options = (not old,)
        elif isinstance(old, int):
            options = (old + 1, old - 1, old * 2, old // 2, -old, self._whole(torch.int64))
        else:
            options = (old * 2, old / 2, old + 1, old * 1.1, -old, 0.0, 1.0)
        _overwrite(node, _parse(repr(self._pick(options))))

    def neighbour(self):
        """Swap an operator or a method for one like it."""
        places = []
        for node in ast.walk(self.statement):
            for field in ("op", "ops", "attr", "arg"):
                old = getattr(node, field, None)
                old = old[0] if isinstance(old, list) else old
                kin = [g for g in NEIGHBOURS if old in g or type(old) in g]
                places += [(node, field, group) for group in kin]
        node, field, group = self._pick(places)
        new = self._pick(group)
        new = new if isinstance(new, str) else new()
        setattr(node, field, [new] if field == "ops" else new)

    def operand(self):
        """Put another variable of the same type and shape, or one of its operands, for a value."""
        node = self._tensor()
        parts = [n for n in ast.walk(node) if n is not node and _seen(n) == _seen(node)]
        parts += [_parse(name) for name, seen in self._variables().items() if seen == node.seen]
        _overwrite(node, self._pick(parts))

    def twice(self):
        """Compute a variable in a second way, and give one later use what follows from that.
        Another use keeps the first way. As likely as not, the two differ only by a constant."""
        if not _assigned(self.statement) or not _seen(self.statement.value):
            raise Inapplicable
        suffix, twins, steps, uses = f"_{len(self.body)}", {}, [], defaultdict(list)
        for statement in self.body[self.at :]:
            for use in _uses(statement, twins):
                uses[twins[use.id]].append((use, len(steps)))
            name = _assigned(statement)
            if name and (statement is self.statement or _uses(statement, twins)):
                twin = copy.deepcopy(statement)
                for node in (*_uses(twin, twins), twin.targets[0]):
                    node.id += suffix
                steps.append((statement, twin))
                twins[name] = statement
            else:
                twins.pop(name, None)
        use, count = self._pick(x for shared in uses.values() if len(shared) > 1 for x in shared)
        use.id += suffix
        if (value := steps[0][1].value).seen[0].is_floating_point and self.dice.random() < 0.5:
            self._wrap(value, "x * {real}", "x / {real}", "x + {real}")
        else:
            self._operate(value)
        for statement, twin in steps[:count]:
            self.body.insert(self.body.index(statement), twin)

    def _variable(self):
        name, seen = self._pick(self._variables().items())
        node = _parse(name)
        node.seen = seen
        return node

    def leak(self):
        """Also return something made from a variable as it is here."""
        if not self.may_return_more:
            raise Inapplicable
        node, name = self._variable(), f"also_{len(self.body)}"
        if self.dice.random() < 0.5:
            self._operate(node)
        self._wrap(node, *READS)
        self.body.insert(self.at, ast.parse(f"{name} = {ast.unparse(node)}").body[0])
        self.body[-1].value = ast.Tuple([self.body[-1].value, _parse(name)], ast.Load())

    def update(self):
        """Change a variable in place."""
        node = self._variable()
        self._wrap(node, *UPDATES)
        self.body.insert(self.at, ast.Expr(node))

    def move(self):
        """Move a statement a few lines, repeat it, or drop it."""
        if self.statement is self.body[-1]:
            raise Inapplicable
        way = self._pick(("move", "move", "move", "repeat", "drop"))
        if way != "repeat":
            del self.body[self.at]
        if way != "drop":
            place = self.at + self._pick((-3, -2, -1, 1, 2, 3, 4))
            self.body.insert(min(max(place, 0), len(self.body) - 1), copy.deepcopy(self.statement))


KINDS = (
    *[Editor.operation] * 4,
    *[Editor.cast, Editor.twice] * 3,
    *(Editor.constant, Editor.neighbour, Editor.operand, Editor.leak, Editor.update, Editor.move),
)


@functools.lru_cache(maxsize=1)
def _probed(text, source):
    function = ast.parse(text).body[0]
    _probe(function, oracle.load(source))
    return pickle.dumps(function)  # loads faster than `deepcopy` copies


def _tries(frozen, dice):
    """(kind, edited function). Each kind has a few tries, or those that seldom apply would lose."""
    while True:
        for kind in [dice.choice(KINDS)] * 8:
            function = pickle.loads(frozen)
            with contextlib.suppress(Inapplicable):
                kind(Editor(function, dice))
                yield kind.__name__, function


def edit(program, count, dice):
    """The program with `count` edits, each of which eager runs."""
    frozen = _probed(program.function, program.source)
    text = ast.unparse(pickle.loads(frozen))
    for _ in range(count):
        for kind, function in _tries(frozen, dice):
            edited = replace(program, function=ast.unparse(function), edits=(*program.edits, kind))
            if edited.function != text and oracle.runs(oracle.load(edited.source), data.Call()):
                program, text, frozen = edited, edited.function, pickle.dumps(function)
                break
    return program
