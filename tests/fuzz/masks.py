"""Ways to say which keys a query sees, and to hide the others."""

COMPUTED = ("causal", "length", "window", "window and first", "chunked", "none")
LOADED = ("left padded", "input", "tril buffer", "lengths from mask", "tree", "documents")


def _below(w, key, limit):
    """`key < limit`."""
    sign = w.vary("comparison", "<", "<=", ">", "!=")
    flipped = {"<": ">", "<=": ">=", ">": "<", "!=": "!="}[sign]
    opposite = {"<": ">=", "<=": ">", ">": "<=", "!=": "=="}[sign]
    key = w.vary("address", key, f"{key} // 2", f"{key} % 7", f"-{key}", f"{key} * 3")
    return w.spell(
        "comparison",
        plain=f"({key} {sign} {limit})",
        flipped=f"({limit} {flipped} {key})",
        negated=f"(~({key} {opposite} {limit}))",
        difference=f"({key} - ({limit}) {sign} 0)",
    )


def define_keep(w, queries, kinds):
    """Defines `n`, `own` and, unless the answer is False, `keep`: [request, 1, query, key]."""
    kind = w.choose("mask", "causal", "length", *kinds)
    every = "torch.arange(context)"
    if kind == "lengths from mask":
        w.argument("filled", f"({every} < lens[:, None]).long()")
    length = "filled.sum(-1)" if kind == "lengths from mask" else "lens"
    length += w.vary("axis", "", ".flip(0)", "[:1]", ".max().expand(lens.shape)")
    w.line(
        "n = torch.arange(k.shape[1], device=q.device)",
        f"length = {length}.view(-1, 1, 1, 1)",
        f"own = length - {queries} {w.vary('sign', '+', '-')} "
        f"torch.arange({queries}, device=q.device)[:, None]",
    )
    if kind == "none":
        return False
    if kind == "input":
        holes = f"torch.rand(len(lens), 1, {queries}, context) < 0.7"
        w.argument("mask", f"({holes}) & ({every} < lens.view(-1, 1, 1, 1))")
        keep = "mask"
    elif kind == "tril buffer":
        w.argument("causal", "torch.ones(context, context, dtype=torch.bool).tril()")
        keep = w.vary("axis", "causal", "causal.T") + "[own[..., 0]]"
    else:
        keep = _below(w, "n", "length" if kind == "length" else "own + 1")
    if kind == "left padded":
        w.argument("starts", "(torch.rand(len(lens)) * lens).long()")
        keep += f" & (n {w.vary('comparison', '>=', '>', '==')} starts.view(-1, 1, 1, 1))"
    elif kind == "tree":
        w.argument("tree", f"torch.rand(len(lens), 1, {queries}, {queries}) < 0.6")
        w.line(f"node = n - length + {queries}")
        column = f"node.clamp(0, {queries - 1}).long().expand(-1, 1, {queries}, -1)"
        keep += f" & ((node {w.vary('comparison', '<', '<=')} 0) | tree.gather(3, {column}))"
    elif kind == "documents":
        w.argument("documents", "(torch.rand(len(lens), context) < 0.1).cumsum(1)")
        mine = "documents.gather(1, own.flatten(1).long().clamp(min=0))[:, None, :, None]"
        keep += f" & (documents[:, None, None] {w.vary('comparison', '==', '<=')} {mine})"
    elif kind in ("window", "window and first", "chunked"):
        span = w.choose("window", 9, 1, 16, 17, 33)
        near = _below(w, "(own - n)", span)
        if kind == "chunked":
            near = f"(n // {span} {w.vary('comparison', '==', '!=', '<')} own // {span})"
        near = f"({near} | (n < 2))" if kind == "window and first" else near
        keep += f" {w.vary('operator', '&', '|', '^')} {near}"
    w.line(f"keep = {keep}")
    w.intrude("sign", "keep = ~keep")
    w.intrude("mask edited", "keep = keep.clone()\nkeep[..., -1:] = True", "keep = keep.flip(-1)")
    w.intrude("input changed", "lens.sub_(1)")
    return True


def fill(w, scores, *spellings):
    """The statement that hides what `keep` leaves out of the tensor named `scores`."""
    least = f"torch.finfo({scores}.dtype).min"
    value = w.spell("fill", inf="-torch.inf", least=least, ten_thousand="-1e4", literal="-6e4")
    value = w.vary("fill", value, "-3.0", "0.0", "-30.0", "torch.inf", "1e4")
    bias = f"{scores}.new_zeros(keep.shape).masked_fill(~keep, {value})"
    ways = {
        "masked_fill": f"{scores} = {scores}.masked_fill(~keep, {value})",
        "masked_fill_": f"{scores}.masked_fill_(keep == 0, {value})",
        "where": f"{scores} = torch.where(keep, {scores}, {value})",
        "assignment": f"{scores}[~keep.expand_as({scores})] = {value}",
        "added": f"{scores} = {scores} + {bias}",
        "added in place": f"{scores} += torch.where(keep, 0, {scores}.new_full((), {value}))",
        "log": f"{scores} = {scores} + keep.to({scores}.dtype).log()",
        "one minus": f"{scores} = {scores} + (1 - keep.to({scores}.dtype)) * {least}",
    }
    way = ways[w.choose("masking", *(spellings or ways))]
    return w.vary("fill", way, f"{scores} = {scores} * keep")
