"""Attention programs: grouped heads or MLA, over paged or dense caches, batched or in a loop."""

import contextlib

from . import masks
from .caches import Caches
from .packed import Packed


def attention(w):
    kv_heads = w.choose("kv heads", 2, 1, 3, 4)
    dim = w.size("head size", (32, 16, 16, 16, 8, 8, 64, 7, 7, 80, 1), (64, 128, 128, 256))
    features = {"k": dim, "v": w.size("value size", (dim, dim, dim, 24), (dim, dim, dim, 64))}
    _program(
        w, kv_heads, w.size("group", (4, 4, 1, 1, 2, 2, 3, 3, 20), (1, 2, 4, 5, 8)), features, None
    )


def mla(w):
    rank, rope = w.size("latent", ((32, 16), (64, 8), (24, 8)), ((512, 64), (128, 64)))
    features = w.spell("latents", joined={"c": rank + rope}, split={"c": rank, "r": rope})
    _program(w, 1, w.choose("group", 4, 16, 5, 32), features, rank)


def packed(w):
    dim = w.size("head size", (32, 32, 64), (64, 128, 128, 256))
    heads = w.choose("kv heads", 2, 1), w.choose("group", 4, 1, 3)
    _program(w, *heads, {"k": dim, "v": dim}, None, Packed)


def _program(w, kv_heads, group, features, rank, kind=Caches):
    form = w.choose("form", *["batched"] * 7, "dense", "dense", "packed", "packed", "loop")
    caches = kind(w, kv_heads, features, dense=form == "dense")
    queries = w.size("queries", (1, 1, 1, 1, 1, 2, 2, 3, 5, 19), (1, 1, 2, 5, 70, 130, 260))
    writes = w.choose("writes", False, True)
    empty = not writes and form != "loop" and w.choose("empty request", False, False, True)
    caches.requests(queries, empty)
    if not writes and form != "dense" and w.choose("shared prefix", False, False, True):
        w.prepare("table[1:, : width * 3 // 4] = table[0, : width * 3 // 4]")
    caches.pad_table()
    w.argument("lens")
    if form == "packed":
        w.prepare(f"taken = (torch.rand(batch, {queries}) < 0.8).index_fill(1, newest[0] * 0, 1)")
        w.argument("request", "taken.nonzero()[:, 0].clone()")
        w.prepare(f"lens = (newest + 1)[taken] * (lens[request] > 0).{caches.integer}()")
        w.line(f"table = table[{w.vary('address', 'request', 'request.flip(0)')}]")
        queries = 1
    dim = sum(features.values()) if rank else features["k"]
    shape = f"len(lens), {queries}, {kv_heads * group}"
    q = w.spell(
        "query strides",
        dense=f"torch.randn({shape}, {dim}).to(dtype)",
        sliced=f"torch.randn({shape}, {dim + 8}).to(dtype)[..., 8:]",
    )
    w.argument("q", q)
    w.line("dtype = q.dtype")
    precision = w.choose("operands", "dtype", "dtype", "WIDE")
    write = caches.write() if writes else []
    when = w.vary("write moved", "first", "between", "after", "last") if writes else None
    caches.define_fetch()
    w.line(*write * (when == "first"))
    with _each_request(w, caches.page) if form == "loop" else contextlib.nullcontext("") as cut:
        first, *others = features
        w.line(f"k = {caches.read(first, precision)}", *write * (when == "between"))
        w.intrude("input changed", "table.copy_(table.flip(1))", f"{first}_cache.zero_()")
        table = w.vary("address", "table", "table.flip(1)", "table.roll(1, 0)")
        second = others and caches.read(others[0], precision, table)
        if rank:
            w.line(f"k = torch.cat([k, {second}], dim=-1)" if others else "")
            part = w.spell("values", first=f":{rank}", last=f"-{rank}:")
            part = w.vary("address", part, f"1:{rank + 1}", "::2")
            second = f"k[..., {part}]"
        w.line(f"v = {second}", *write * (when == "after"), cut)
        w.intrude("input changed", f"{list(features)[-1]}_cache.zero_()")
        w.leak("k", "v.sum(1)")
        _attend(w, kv_heads, group, queries, dim, precision, rank, form == "loop")
    # Only here does eager itself keep garbage out, so that it can be the oracle.
    selected = w.choices.get("masking") in ("masked_fill", "masked_fill_", "where", "assignment")
    if selected and w.choices["dead values"] == "zeroed" and not w.mutation:
        caches.poison()
    w.line(*write * (when == "last"))
    w.intrude("input changed", f"{first}_cache.zero_()", "q.zero_()")
    ending = w.spell(
        "output",
        heads_first="out",
        transposed="out.transpose(1, 2)",
        flat="out.transpose(1, 2).flatten(2)",
        sliced="out[:, :, -1]",
    )
    returns_lse = w.choices.get("returns lse")
    w.line(f"return {ending}.to(dtype){', lse' if returns_lse else ''}")
    w.expect["attention"] = 1


@contextlib.contextmanager
def _each_request(w, page):
    lengths = w.choose("lengths", "counts", *w.traced("lens.tolist()"))
    w.argument("counts", "lens.tolist()")
    w.line("results, whole = [], (q, table, lens)")
    with w.block(f"for i, count in enumerate({lengths}):"):
        w.line("q, table, lens = (x[i : i + 1] for x in whole)")
        w.line(f"table = table[:, : (count + {page - 1}) // {page}]")
        part = w.vary("address", ":count", "1:count", "-count:", ":count - 1", ":count:2")
        yield f"k, v = k[:, {part}], v[:, {part}]"
        w.line("results.append(out)")
    w.line(f"out = torch.cat({w.vary('address', 'results', 'results[::-1]')})")


def _attend(w, kv_heads, group, queries, dim, precision, rank, in_loop):
    """From q [request, query, head, d] and k, v [request, key, kv head, d] to `out`."""
    masked = masks.define_keep(w, queries, masks.COMPUTED + masks.LOADED * (not in_loop))
    if masked and w.choose("dead values", "kept", "kept", "kept", "zeroed") == "zeroed":
        dead = f"n {w.vary('comparison', '>=', '<', '>= -2 +')} lens[:, None]"
        w.line(f"v = v.masked_fill(({dead})[..., None, None], {w.vary('fill', 0, 1)})")
    w.line(f"q, k, v = (x.transpose(1, 2) for x in (q.to({precision}), k, v))")
    w.intrude("axis", "v = v.flip(2)", "v = v.flip(1)", "k = k.roll(1, 3)")
    w.intrude("operator", "k = F.normalize(k, dim=-1)", "v = v.cumsum(2) / 8", "v = v.tanh()")
    sdpa = w.choose("sdpa", False, False, False, True)
    grouping = _group(w, kv_heads, group, sdpa)
    if sdpa:
        bias = "torch.zeros_like(keep, dtype=q.dtype).masked_fill(~keep, {})".format
        least = bias("torch.finfo(q.dtype).min")
        mask = masked and w.spell("sdpa mask", bool="keep", inf=bias("-torch.inf"), least=least)
        mask = w.vary("fill", mask or None, "(n > 3).to(q.dtype)[None]", "None, is_causal=True")
        scale = w.vary("sign", w.choose("sdpa scale", None, 0.11), -0.11, 0.0)
        options = f"attn_mask={mask}, scale={scale}, enable_gqa={grouping == 'enable_gqa'}"
        w.line(f"out = F.scaled_dot_product_attention(q, k, v, {options})")
        return
    heads = f"({kv_heads}, {group}, 1, 1)" if grouping == "axis" else "(-1, 1, 1)"
    if grouping == "axis":
        w.line("own = own.unsqueeze(1)", "keep = keep.unsqueeze(1)" * masked)
    _scores(w, dim, rank)
    if grouping == "rows":
        w.line(f"scores = scores.unflatten(2, ({group}, -1)).flatten(1, 2)")
    _modify(w, kv_heads * group, heads, masked)
    divisor = _softmax(w, kv_heads * group, heads, masked, in_loop)
    w.leak("probs", "probs.sum(-1)", "probs[..., :1]")
    w.intrude("weights edited", "probs = probs * probs", "probs = 1 - probs", "probs[..., :1] = 0")
    w.intrude("weights edited", "probs = probs + 0.01", "probs = probs * (n % 2)")
    w.intrude(
        "axis", "probs = probs.flip(-1)", "probs = probs.roll(1, 1)", "probs = probs.flip(-2)"
    )
    w.line("probs = probs.to(v.dtype)")
    if grouping == "rows":
        w.line(f"probs = probs.unflatten(1, (-1, {group})).flatten(2, 3)")
    ways = {
        "matmul": "probs @ v",
        "einsum": "torch.einsum('...qn,...ne->...qe', probs, v)",
        "transposed": "(v.mT @ probs.mT).mT",
    }
    if not w.choices["large"]:
        ways["multiply_sum"] = "(probs.unsqueeze(-1) * v.unsqueeze(-3)).sum(-2)"
    product = w.spell("mixing", **ways)
    wrong = "(probs.unsqueeze(-1) * v.unsqueeze(-3)).mean(-2)", "probs[..., 1:] @ v[..., 1:, :]"
    w.line(f"out = {w.vary('reduction', product, *wrong[w.choices['large'] :])}")
    if grouping == "rows":
        w.line(f"out = out.unflatten(2, ({group}, -1)).flatten(1, 2)")
    w.line(f"out = out / {divisor}" if divisor else "")
    w.line("out = out.flatten(1, 2)" if grouping == "axis" else "")


def _group(w, kv_heads, group, sdpa):
    head = f"torch.arange({kv_heads * group}, device=q.device)"
    repeats = {
        "repeat_interleave": f".repeat_interleave({group}, dim=1)",
        "expand": f"[:, :, None].expand(-1, -1, {group}, -1, -1).flatten(1, 2)",
        "subscript": f"[:, {head} // {group}]",
        "tiled": f".repeat(1, {group}, 1, 1)",
    }
    grouping = w.choose("grouping", *repeats, *(["enable_gqa"] * 2 if sdpa else ["axis", "rows"]))
    if grouping in repeats:
        values = w.vary("axis", repeats[grouping], f"[:, -1 - {head} % {kv_heads}]")
        w.line(f"k = k{repeats[grouping]}", f"v = v{values}")
    elif grouping == "axis":
        w.line(f"q, k, v = q.unflatten(1, (-1, {group})), k.unsqueeze(2), v.unsqueeze(2)")
    elif grouping == "rows":
        w.line(f"q = q.unflatten(1, (-1, {group})).flatten(2, 3)")
    return grouping


def _scores(w, dim, rank):
    scale = w.vary("sign", f"{dim} ** -0.5", f"-({dim} ** -0.5)", "0.0")
    place = w.choose("scale", "scores", "divided", "in place", "q", "k", "both", "tensor")
    if place in ("q", "k"):
        w.line(f"{place} = {place} * {scale}")
    w.line(f"q, k = q * {dim} ** -0.25, k * {dim} ** -0.25" if place == "both" else "")
    ways = {
        "matmul": "q @ k.mT",
        "einsum": "torch.einsum('...qd,...nd->...qn', q, k)",
        "multiply_sum": "(q.unsqueeze(-2) * k.unsqueeze(-3)).sum(-1)",
        "transposed": "(k @ q.mT).mT",
        "bmm": "torch.bmm(q.flatten(0, -3), k.expand(*q.shape[:-2], -1, -1).flatten(0, -3).mT)"
        ".unflatten(0, q.shape[:-2])",
    }
    if w.choices["large"]:  # eager would hold every term
        del ways["multiply_sum"]
    if rank:
        halves = [f"q[..., {part}] @ k[..., {part}].mT" for part in (f":{rank}", f"{rank}:")]
        ways["two products"] = w.vary("operator", "{} + {}", "{} - {}", "{} * ({})").format(*halves)
    pairs = "(q.unsqueeze(-2) {} k.unsqueeze(-3))".format
    wrong = f"{pairs('*')}.amax(-1)", f"{pairs('*')}.relu().sum(-1)", f"{pairs('-')}.sum(-1)"
    small = not w.choices["large"]
    w.line(f"scores = {w.vary('reduction', w.spell('product', **ways), *wrong * small)}")
    w.leak("scores * 1")
    w.line("scores = scores.to(WIDE)" * w.choose("widened scores", False, True))
    if place == "tensor":
        w.line(f"scores = scores * {w.argument('scale', f'torch.tensor({scale})')}")
    after = {
        "scores": f"scores = scores * {scale}",
        "divided": f"scores = scores / {dim} ** 0.5",
        "in place": f"scores *= {scale}",
    }
    w.line(after.get(place, ""))


def _modify(w, count, heads, masked):
    hide = masks.fill(w, "scores") if masked else ""
    early = masked and w.vary("mask moved", False, True)
    w.line(hide * early)
    change = w.choose("bias", "none", "none", "none", "soft cap", "alibi")
    if change == "soft cap" or early:
        w.line("scores = 5 * torch.tanh(scores / 5)")
    elif change == "alibi":
        w.argument("slopes", f"(torch.rand({count}) / 16).to(dtype)")
        w.line(f"scores = scores {w.vary('sign', '+', '-')} slopes.view{heads} * (n - own)")
    w.intrude("axis", "scores = scores.flip(-1)", "scores = scores - scores.mean(1, keepdim=True)")
    w.line(hide * (not early))
    revived = ("scores.clamp(min=-2)", "scores.relu()", "scores.sigmoid()", "-scores")
    w.intrude("mask undone", *(f"scores = {x}" for x in revived), "scores = scores / 16384")
    w.intrude("mask undone", "scores[..., -1:] = 0", "scores = scores.nan_to_num(neginf=0.0)")
    w.intrude("reordered", "scores = scores.sort(-1).values")
    w.intrude("input changed", "q.zero_()", "k.zero_()")
    w.leak("scores", "scores.amin(-1)", "scores.amax(-1)", "scores.sigmoid().sum(-1)")


def _softmax(w, count, heads, masked, in_loop):
    """Defines `probs`, and returns what the mixed values are still to be divided by."""
    by_hand = ("by hand", "divided last", "exp2", "guarded", "sinks by hand")
    others = ("float32", "lse", "log_softmax", "sinks joined", "nan_to_num", "refilled")
    way = w.choose("softmax", "plain", "plain", *others, *by_hand)
    axis = w.vary("axis", -1, -2, 1)
    if not in_loop and w.choose("returns lse", False, False, False, True):
        w.line(f"lse = scores.logsumexp({w.vary('axis', -1, 1)})")
    if "sinks" in way:
        w.argument("sinks", f"torch.randn({count}).to(dtype)")
        w.line(f"sink = sinks.view{heads}.expand(*scores.shape[:-1], 1).to(scores.dtype)")
    if way not in by_hand:
        plain, kept = f"scores.softmax({axis})", w.vary("address", ":-1", "1:")
        spellings = {
            "float32": f"F.softmax(scores, {axis}, dtype=WIDE)",
            "lse": f"(scores - scores.logsumexp({axis}, keepdim=True)).exp()",
            "log_softmax": f"scores.log_softmax({axis}).exp()",
            "sinks joined": f"torch.cat([scores, sink], -1).softmax({axis})[..., {kept}]",
            "nan_to_num": f"{plain}.nan_to_num({w.vary('fill', 0.0, 0.5)})",
            "refilled": f"{plain}.masked_fill(~keep, {w.vary('fill', 0, 0.1)})"
            if masked
            else plain,
        }
        w.line(f"probs = {spellings.get(way, plain)}")
        return None
    peak = w.spell("maximum", amax="amax({}, keepdim=True)", max="max({}, keepdim=True).values")
    peak = "scores." + peak.format(w.vary("axis", -1, 1))
    guarded = {"guarded": f"{peak}.clamp(min=-1e4)", "sinks by hand": f"{peak}.maximum(sink)"}
    w.line(f"peak = {guarded.get(way, peak)}")
    shifted = w.vary("operator", "scores - peak", "scores - peak - n / 8", "(scores - peak) * 2")
    power = f"torch.exp2(({shifted}) * 1.4426950408889634)" if way == "exp2" else None
    w.line(f"probs = {power or f'torch.exp({shifted})'}")
    summed = w.vary("operand", "probs", "probs[..., 1:]", "(probs * probs)", "(probs + 0.01)")
    rest = {"guarded": ".clamp(min=1e-4)", "sinks by hand": " + (sink - peak).exp()"}
    w.line(f"total = {summed}.sum({axis}, keepdim=True){rest.get(way, '')}")
    w.leak("peak", "total")
    if way == "divided last":
        return "total"
    w.line(f"probs = probs {w.vary('operator', '/', '*')} total")
    return None
