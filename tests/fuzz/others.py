"""Programs for the indexer, sparse attention, MLA's expansion, and writes and block copies."""

from . import masks
from .caches import Caches, permute, subscript


def indexer(w):
    dim, heads = w.size("head size", (32, 64, 24), (64, 128)), w.choose("index heads", 8, 1, 3, 32)
    caches = Caches(w, 1, {"k": dim}, dense=w.choose("form", *["batched"] * 3, "dense") == "dense")
    queries = w.choose("queries", 1, 1, 2, 5)
    caches.requests(queries)
    caches.pad_table()
    w.argument("lens")
    w.argument("q", f"(torch.randn(batch, {queries}, {heads}, {dim}) / 4).to(dtype)")
    w.argument("weights", f"torch.randn(batch, {queries}, {heads})")
    write = caches.write() if w.choose("writes", False, False, True) else []
    late = write and w.vary("write moved", False, True)
    caches.define_fetch()
    w.line(*write * (not late), f"k = ({caches.read('k', 'WIDE')})[:, :, 0]", *write * bool(late))
    w.intrude("input changed", "k_cache.zero_()")
    masked = masks.define_keep(w, queries, ("window", "left padded", "input", "none"))
    product = w.spell(
        "product",
        einsum="torch.einsum('bqhd,bnd->bqhn', q.to(WIDE), k)",
        matmul="q.to(WIDE) @ k[:, None].mT",
        multiply_sum="(q.to(WIDE)[..., None, :] * k[:, None, None]).sum(-1)",
    )
    w.line(f"scores = {product}", "scores = scores * 0.3" * w.choose("scaled", False, True))
    relu = w.spell("relu", relu="relu()", clamp="clamp(min=0)", in_place="relu_()")
    w.line(f"scores = scores.{w.vary('operator', relu, 'abs()', 'clamp(max=0)', 'softmax(-1)')}")
    total = w.spell(
        "mixing",
        multiply_sum="(scores * weights[..., None]).sum(2)",
        einsum="torch.einsum('bqhn,bqh->bqn', scores, weights)",
        matmul="(weights.unsqueeze(-2) @ scores).squeeze(-2)",
    )
    wrong = "(scores * weights[..., None]).amax(2)", "(scores * weights[..., None]).relu().sum(2)"
    w.line(f"logits = {w.vary('reduction', total, *wrong)}[:, None]")
    w.line(masks.fill(w, "logits", "masked_fill", "masked_fill_", "where", "added") * masked)
    w.intrude("sign", "logits = -logits")
    w.intrude("mask undone", "logits = logits.clamp(min=-1)", "logits[..., -1] = 9")
    w.intrude("axis", "logits = logits.flip(-1)")
    w.line("return logits[:, 0]")
    w.expect["indexer"] = int(heads > 1)  # torch leaves no sum over one head to be found
    ranking = w.choose("ranking", "sorted", "sorted", "unsorted", "none")
    if ranking == "none":
        return
    count = f"min({w.choose('top', 8, 1, 24, 64)}, logits.shape[-1])"
    options = f"largest={w.vary('comparison', True, False)}, sorted={ranking == 'sorted'}"
    padded = "columns.masked_fill(best == -torch.inf, -1).int()"
    result = w.spell("output", columns="columns,", both="columns, best", padded=f"{padded},")
    also = w.vary("used twice", "", ", logits=logits")
    w.ending = (
        f"logits = score(*args)\nbest, columns = logits.topk({count}, {options})\n"
        f"return dict({ranking}=({result}){also})"
    )


def sparse(w):
    """MLA over lists of slots that are padded with -1."""
    caches = Caches(w, 1, {"c": 48})
    heads, top = w.choose("group", 4, 16, 5), w.choose("top", 24, 7, 64)
    w.argument("q", f"torch.randn(batch, {heads}, 48).to(dtype)")
    w.argument("chosen", f"torch.randint(pool * {caches.page}, (batch, {top})).{caches.integer}()")
    w.prepare(f"chosen[torch.rand(batch, {top}) < 0.3] = -1")
    w.prepare(*["chosen[0] = -1"] * w.choose("empty request", False, False, True))
    safe = w.spell("table", clamped="chosen.clamp(min=0)", wrapped="chosen")
    view = permute("cache", caches.axes, "pthd")
    rows = w.spell(
        "gather",
        flat=f"{view}.flatten(0, 1)[table]",
        by_token=f"{view}[table // {caches.page}, table % {caches.page}]",
    )
    w.line(f"def fetch(cache, table):\n    return {rows}", f"table = {safe}")
    w.line(f"k = ({caches.read('c', 'q.dtype')})[:, :, 0]")
    w.intrude("input changed", "c_cache.zero_()", "chosen.clamp_(min=0)")
    w.line(f"keep = (chosen {w.vary('comparison', '>= 0', '> 9', '< 0', '!= 0')})[:, None]")
    w.line("scores = q @ k.mT * 0.14", masks.fill(w, "scores"))
    w.leak("scores", "k")
    values = w.vary("address", ":32", "16:")
    w.line(f"return scores.softmax({w.vary('axis', -1, 1)}) @ k[..., {values}]")
    w.expect["attention"] = 1


def expand(w):
    """Keys and values from MLA's latent rows."""
    rank, rope, own = w.size("latent", ((32, 16, 16), (24, 8, 12)), ((512, 64, 128), (128, 64, 64)))
    caches, heads = Caches(w, 1, {"c": rank + rope}), w.choose("group", 4, 1, 3)
    caches.requests(1)
    w.choose("table", "full")
    caches.pad_table()
    w.argument("weight", f"(torch.randn({heads * 2 * own}, {rank}) / {rank} ** 0.5).to(dtype)")
    if w.choose("rows", "slots", "pages") == "pages":
        caches.define_fetch()
    else:
        w.prepare(f"table = torch.randint(pool * {caches.page}, (batch, 50)).{caches.integer}()")
        view = permute("cache", caches.axes, "pthd")
        w.line(f"def fetch(cache, table):\n    return {view}.flatten(0, 1)[table]")
    w.line(f"rows = ({caches.read('c', 'weight.dtype')}).flatten(0, 2)")
    w.intrude("input changed", "c_cache.zero_()", "weight.neg_()")
    w.line(f"latent = rows[:, {w.vary('address', f':{rank}', f'{rope}:')}]")
    product = w.spell("product", linear="F.linear(latent, weight)", matmul="latent @ weight.T")
    w.line(f"k, v = ({product}).view(-1, {heads}, {2 * own}).chunk(2, -1)")
    w.leak("latent", "k.sum(0)")
    w.line(f"k = torch.cat([k, rows[:, None, {rank}:].expand(-1, {heads}, -1)], -1)")
    w.line("return k, v.contiguous()")
    w.expect["mla_expand"] = 1


def write(w):
    dim = w.choose("head size", 32, 7, 80, 1)
    caches = Caches(w, w.choose("kv heads", 2, 1, 3), {"k": dim, "v": dim})
    caches.requests(w.choose("queries", 1, 2, 19))
    lines = caches.write()
    w.leak("k_cache.clone()", "k_cache[-1]")
    w.intrude("write moved", "k_cache = k_cache.clone()\nextra.append(k_cache)")
    w.line(*lines[:-1])
    w.leak("v_cache.clone()", "k_cache.clone()", "row")
    w.intrude("input changed", "v_cache.zero_()", "new_v.neg_()", "slots.copy_(slots.flip(0))")
    w.line(lines[-1])
    w.intrude("input changed", "new_k.neg_()", "k_cache.zero_()", "slots.zero_()")
    w.intrude("written twice", "\n".join(["new_k, new_v = new_v, new_k", *lines]))
    w.line("return None")


def block_copy(w):
    caches = Caches(w, w.choose("kv heads", 2, 1, 3), {"k": 16, "v": 16})
    w.prepare(f"count = min({w.choose('pairs', 4, 1, 30)} + size, pool)")
    w.argument(
        "pairs", "torch.stack([torch.randint(pool, (count,)), torch.randperm(pool)[:count]])"
    )
    w.prepare("pairs = pairs.T.contiguous()")
    w.line("source, target = pairs.unbind(1)")
    at = caches.axes.index("p")
    source, target = (subscript(caches.axes, p=name) for name in ("source", "target"))
    rows = w.spell(
        "gather", subscript=f"cache[{source}]", select=f"cache.index_select({at}, source)"
    )
    store = {"subscript": f"cache[{target}] = rows"}
    if not caches.fp8:
        store["index_copy_"] = f"cache.index_copy_({at}, target, rows)"
    scales = ", k_scales, v_scales" * caches.per_token
    with w.block(f"for cache in (k_cache, {w.vary('written twice', 'v', 'k')}_cache{scales}):"):
        w.line(f"rows = {w.vary('operand', rows, rows.replace('cache', 'k_cache', 1))}")
        moved = (f"rows = rows.{op}" for op in ("flip(-1)", "roll(1, 1)", "roll(1, 2)", "flip(0)"))
        w.intrude("axis", *moved)
        w.intrude("input changed", "cache.zero_()", "target.copy_(target.flip(0))")
        w.leak("rows", "cache.clone()")
        w.line(w.spell("write", **store))
        w.leak("rows")
    w.line("return None")
    w.expect["block_copy"] = 1
