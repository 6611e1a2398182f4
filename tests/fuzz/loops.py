"""Requests of uneven spans, whose rows Python loops collect a token or a page at a time."""


def loop(w):
    page, count = w.choose("page", 4, 1, 2, 3, 8), w.choose("requests", 3, 1, 2, 2, 4, 6)
    heads, dim = w.choose("kv heads", 2, 1), w.size("head size", (8, 16, 5), (64, 128))
    queries = w.choose("queries", 1, 1, 2, 3)
    spans = [_span(w, i, queries) for i in range(count)]
    width = max(stop for _, stop in spans) // page + 1
    pool = count * width + 3
    w.argument("q", f"torch.randn({count}, {heads}, {queries}, {dim}).to(dtype)")
    for name in ("k_cache", "v_cache"):
        w.argument(name, f"torch.randn({pool}, {page}, {heads}, {dim}).to(dtype)")
    w.argument("table", f"torch.randperm({pool})[: {count * width}].view({count}, -1).clone()")
    w.line(f"spans, page = {spans}, {page}")
    _lookup(w, width, pool)
    _collect(w)
    if w.choose("writes", False, False, True):
        _write(w)
    w.spell("use", attend=_attend, again=_attend, padded=_attend_padded, rank=_rank, pack=_pack)(w)


def _span(w, i, queries):
    start = w.choose(f"start {i}", 0, 0, 0, *range(7)) if w.choose("windows", True, False) else 0
    own = i if w.choose("uneven", True, True, False) else 0
    return start, start + queries + w.choose(f"length {own}", *range(1, 12))


def _lookup(w, width, pool):
    """Defines `block(cache, i, j)`, page `j` of request `i`."""
    way = w.choose("lookup", "tensor", "row", "literal", *w.traced("list", "list"))
    w.line("blocks = table.tolist()" * (way == "list"))
    w.line(f"cell = lambda i, j: (i * {width} + j) * {pool - 1} % {pool}")
    found = w.spell(
        "lookup",
        tensor="cache[table[i, j : j + 1]][0]",
        row="cache[table[i]][j]",
        literal="cache[cell(i, j)]",
        list="cache[blocks[i][j]]",
    )
    w.line(f"block = lambda cache, i, j: {found}")


def _collect(w):
    """Defines `rows(cache, i)`, as [tokens, heads, size]."""
    last = w.vary("bound", "(stop - 1) // page + 1", "stop // page + 1")
    pages = f"range(start // page, {last})"
    cut = "max(start - j * page, 0) : stop - j * page"
    token = f"block(cache, i, n // page)[{w.vary('address', 'n', '(n + 1)')} % page]"
    way = w.choose("collected", "tokens", "tokens", "cut pages", "pages", "filled", "gathered")
    with w.block("def rows(cache, i):"):
        w.line("start, stop = spans[i]")
        if way == "tokens":
            w.line(f"return torch.stack([{token} for n in range(start, stop)])")
        elif way == "cut pages":
            w.line(f"return torch.cat([block(cache, i, j)[{cut}] for j in {pages}])")
        elif way == "pages":
            w.line(f"whole = torch.stack([block(cache, i, j) for j in {pages}]).flatten(0, 1)")
            w.line("return whole[start % page :][: stop - start]")
        elif way == "filled":
            w.line("whole = cache.new_zeros(stop - start, *cache.shape[2:])")
            w.line("for n in range(start, stop):", f"    whole[n - start] = {token}")
            w.line("return whole")
        else:
            w.line("return cache[table[i]].flatten(0, 1)[start:stop]")


def _write(w):
    w.argument("new", "torch.randn_like(q).transpose(1, 2).flatten(0, 1).clone()")
    slot = "table[i, n // page : n // page + 1]"
    slot = "cell(i, n // page)" if w.choices["lookup"] == "literal" else slot
    with w.block("for i, (_, stop) in enumerate(spans):"), w.block("for t in range(q.shape[2]):"):
        w.line(f"n = stop - q.shape[2] + {w.vary('address', 't', '0')}")
        w.line(f"k_cache[{slot}, n % page] = new[i * q.shape[2] + t]")
    w.expect["cache_write"] = 1


def _scores(w):
    w.line("k = rows(k_cache, i).transpose(0, 1)", "scores = q[i] @ k.mT / 4")
    if w.choose("causal", True, False):
        reach = w.vary("bound", "k.shape[1] - q.shape[2]", "k.shape[1] - q.shape[2] - 1")
        w.line(f"seen = torch.ones_like(scores[0], dtype=torch.bool).tril({reach})")
        w.line(f"scores = scores.masked_fill(~seen, {w.choose('fill', '-torch.inf', '-1e4')})")


def _attend(w):
    is_assigned = w.choose("assigned", True, False)
    w.line("out = q.new_zeros(len(q), q[0].numel())" if is_assigned else "out = [0] * len(q)")
    with w.block("for i in range(len(spans)):"):
        _scores(w)
        w.line(f"v = rows({w.vary('operand', 'v_cache', 'k_cache')}, i).transpose(0, 1)")
        w.line("out[i] = (scores.softmax(-1) @ v).flatten()")
    w.line("return out" if is_assigned else "return torch.stack(out)")
    w.expect["attention"] = 1


def _attend_padded(w):
    w.line("lens = [stop - start for start, stop in spans]", "padded = []")
    with w.block("for cache in (k_cache, v_cache):"):
        w.line("whole = cache.new_zeros(len(lens), max(lens), *cache.shape[2:])")
        w.line("for i, n in enumerate(lens):", "    whole[i, :n] = rows(cache, i)")
        w.line("padded.append(whole.transpose(1, 2))")
    w.line("ends = torch.tensor(lens, device=q.device).view(-1, 1, 1, 1)")
    w.line(
        f"dead = torch.arange(max(lens), device=q.device) {w.vary('comparison', '>=', '>')} ends"
    )
    w.line("return (q @ padded[0].mT / 4).masked_fill(dead, -torch.inf).softmax(-1) @ padded[1]")
    w.expect["attention"] = 1


def _rank(w):
    w.line("out = []")
    with w.block("for i in range(len(spans)):"):
        w.line("scores = q[i].flatten(0, 1) @ rows(k_cache, i)[:, 0].T")
        w.line(f"out.append(scores.{w.vary('operator', 'relu()', 'abs()')}.sum(0))")
    w.line("return out")


def _pack(w):
    w.line("return torch.cat([rows(k_cache, i) for i in range(len(spans))])")
