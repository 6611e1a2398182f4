"""One softmax over two sets of keys, a paged context and a dense tail, in a few short lines."""

from .caches import Caches


def joint(w):
    heads, dim = w.choose("kv heads", 2, 1, 3), w.size("head size", (16, 32, 7), (64, 128))
    caches = Caches(w, heads, {"k": dim, "v": dim}, plain=True)
    caches.requests(1, w.choose("empty request", False, True))
    w.argument("table")
    w.argument("lens")
    w.argument("q", f"torch.randn(batch, {heads}, {w.choose('group', 4, 1, 3)}, {dim}).to(dtype)")
    way = w.choose("joining", *["cat"] * 3, "shared peak", "lse", "online", *["none"] * 3)
    w.line("k = k_cache[table].flatten(1, 2)", "v = v_cache[table].flatten(1, 2)")
    w.line(f"scores = torch.einsum('bhgd,bnhd->bhgn', q, k) * {dim} ** -0.5")
    comparison = w.vary("comparison", ">=", ">", "<")
    w.line(f"dead = torch.arange(k.shape[1], device=q.device) {comparison} lens.view(-1, 1, 1, 1)")
    fill = w.spell("fill", inf="-torch.inf", least="torch.finfo(q.dtype).min", literal="-1e4")
    mix = "torch.einsum('bhgn,bnhd->bhgd', {}, {})".format
    w.expect["attention"] = 1
    if way == "none":
        return _alone(w, fill, mix)
    w.line(f"scores = scores.masked_fill(dead, {fill})")
    if way == "online":
        return _online(w, mix)
    tail = w.choose("tail", 4, 1, 9, 17)
    for name in ("tail_k", "tail_v"):
        w.argument(name, f"torch.randn(batch, {tail}, {heads}, {dim}).to(dtype)")
    w.line(f"more = torch.einsum('bhgd,bnhd->bhgn', q, tail_k) * {dim} ** -0.5")
    if way == "cat":
        w.line("both = torch.cat([scores, more], -1)", "probs = both.softmax(-1)")
        halves = mix(f"probs[..., :-{tail}]", "v"), mix(f"probs[..., -{tail}:]", "tail_v")
        w.line(f"return {halves[0]} + {halves[1]}")
    elif way == "shared peak":
        w.line("peak = scores.amax(-1, keepdim=True).maximum(more.amax(-1, keepdim=True))")
        w.line("first = (scores - peak).exp()", "second = (more - peak).exp()")
        w.line("total = first.sum(-1, keepdim=True) + second.sum(-1, keepdim=True)")
        w.line(f"return ({mix('first', 'v')} + {mix('second', 'tail_v')}) / total")
    else:
        w.line(f"first = {mix('scores.softmax(-1)', 'v')}")
        w.line(f"second = {mix('more.softmax(-1)', 'tail_v')}")
        w.line("share = (scores.logsumexp(-1) - more.logsumexp(-1)).sigmoid()[..., None]")
        w.line("return first * share + second * (1 - share)")
    return None


def _alone(w, fill, mix):
    """The context by itself, with each step of its softmax on a line that can be edited."""
    masking = w.choose("masking", "scores", "scores", "weights", "both")
    w.line(f"scores = scores.masked_fill(dead, {fill})" * (masking != "weights"))
    w.line("scores = scores - scores.amax(-1, keepdim=True)" * w.choose("shifted", True, False))
    w.line("probs = scores.exp()", "probs = probs.masked_fill(dead, 0)" * (masking != "scores"))
    w.line("total = probs.sum(-1, keepdim=True)")
    ways = {"first": mix("probs / total", "v"), "last": f"{mix('probs', 'v')} / total"}
    w.line(f"return {w.spell('divided', **ways)}")


def _online(w, mix):
    """A running maximum and sum, over a few chunks of the context."""
    w.line("peak = torch.full_like(scores[..., :1], -torch.inf)", "total, out = 0, 0")
    chunks = w.choose("chunks", 2, 3)
    with w.block(f"for part, rows in zip(scores.chunk({chunks}, -1), v.chunk({chunks}, 1)):"):
        w.line("higher = peak.maximum(part.amax(-1, keepdim=True))")
        w.line("decay, probs = (peak - higher).exp(), (part - higher).exp()")
        w.line(f"total = total{w.vary('operator', ' * decay', '')} + probs.sum(-1, keepdim=True)")
        w.line(f"out = out * decay + {mix('probs', 'rows')}")
        w.line(w.vary("operand", "peak = higher", "peak = part.amax(-1, keepdim=True)"))
    w.line("return out / total")
