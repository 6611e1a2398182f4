"""Ways to lay out, write and gather a cache.

Axes go by letter: p the pool's block, t the token in it, h the head, d the feature; after a gather,
b the request and w the column of its table. A dense cache has one long block for each request.
"""

FORMATS = {"fp8": ("torch.float8_e4m3fn", 448), "int8": ("torch.int8", 127)}


def permute(value, source, target):
    order = ", ".join(str(source.index(axis)) for axis in target)
    return value if source == target else f"{value}.permute({order})"


def subscript(axes, **indices):
    last = max(map(axes.index, indices))
    return ", ".join(indices.get(axis, ":") for axis in axes[: last + 1])


class Caches:
    """One cache for each entry of `features`, sharing a layout, a table and a number format."""

    def __init__(self, w, heads, features, dense=False, plain=False):
        self.w, self.heads, self.features, self.dense = w, heads, features, dense
        if plain:
            w.choices |= {"layout": "pthd", "quantisation": "none", "storage": "separate"}
        context = w.size("context", (40, 40, 40, 25, 25, 25, 50, 150), (270, 330, 520))
        pages = (16, 16, 8, 1, 3, 12, 32), (16, 16, 32, 64, 128, 1, 12)
        self.page = context if dense else w.size("page", *pages)
        self.axes = w.choose("layout", "pthd", "pthd", "phtd", "hptd", "phdt")
        formats = ("fp8 cast", "fp8 per tensor", "fp8 per token", "int8 per token")
        self.format = w.choose(
            "quantisation", *["none"] * (16 if w.choices["large"] else 5), *formats
        )
        self.stored, self.limit = FORMATS.get(self.format.split()[0], ("dtype", None))
        self.fp8, self.per_token = "fp8" in self.format, "per token" in self.format
        first = w.size("batch", (3, 3, 3, 2, 2, 1, 6), (1, 2, 3))
        width = -(-context // self.page)
        w.prepare(f"batch, width = ({first}, {first + 2})[size], {width} + {int(not dense)} * size")
        w.prepare(f"pool, context = batch * width + {0 if dense else 4}, width * {self.page}")
        # Blocks 0 and -1 belong to no request, so that padding can point at them.
        blocks = "torch.arange(pool)" if dense else "(1 + torch.randperm(pool - 2))[:-2]"
        self.integer = w.choose("integers", "long", "int")
        w.prepare(f"table = {blocks}.view(batch, width).{self.integer}().clone()")
        self._allocate()
        for name in features:
            if self.per_token:
                w.argument(f"{name}_scales", f"{self._scales(self._shape(self.axes, 1))}")
            elif "per tensor" in self.format:
                w.argument(f"{name}_scales", self._scales(""))

    def _scales(self, shape):
        return f"(0.5 + torch.rand(({shape}))) / {64 if 'int8' in self.format else 1}"

    def _shape(self, axes, features, heads=1):
        sizes = {"p": "pool", "t": self.page, "h": self.heads * heads, "d": features, "2": 2}
        return ", ".join(str(sizes[axis]) for axis in axes)

    def _random(self, *shape):
        draw = "torch.randint(-127, 128, ({}))" if "int8" in self.format else "torch.randn({})"
        return f"{draw.format(self._shape(*shape))}.to({self.stored})"

    def _allocate(self):
        w, axes, sizes = self.w, self.axes, list(self.features.values())
        shared = {}
        if len(sizes) == 2:
            halves = f"pages[..., :{sizes[0]}], pages[..., {sizes[0]}:]"
            shared = {"side by side": ((axes, sum(sizes)), halves)} if axes[-1] == "d" else {}
        if len(sizes) == 2 and sizes[0] == sizes[1]:
            even, odd = (f"pages[{subscript(axes, h=f'{i}::2')}]" for i in (0, 1))
            shared |= {
                "stacked": (("2" + axes, sizes[0]), "pages[0], pages[1]"),
                "in block": ((axes[0] + "2" + axes[1:], sizes[0]), "pages.unbind(1)"),
                "all layers": (("22" + axes, sizes[0]), "pages[1, 0], pages[1, 1]"),
                "interleaved": ((axes, sizes[0], 2), f"{even}, {odd}"),
            }
        self.storage = w.choose("storage", "separate", "separate", "strided", *shared)
        if self.storage in shared:
            shape, views = shared[self.storage]
            w.argument("pages", self._random(*shape))
            w.line(", ".join(f"{name}_cache" for name in self.features) + f" = {views}")
            return
        order = "tphd" if self.storage == "strided" else axes
        for name, size in self.features.items():
            w.argument(f"{name}_cache", permute(self._random(order, size), order, axes))

    def write(self):
        """Declares new rows for `slots`, and returns the statements that store them."""
        w = self.w
        w.expect["cache_write"] = 1
        w.argument("slots")
        flat = "pt" in self.axes and self.storage not in ("strided", "in block")
        ways = ["subscript", "index_put_", *w.traced("filtered"), *(["flat"] if flat else [])]
        way = w.choose("write", *ways, *(["index_copy_", "scatter_"] * (flat and not self.fp8)))
        slots = w.vary("address", "slots", "slots.flip(0)", "slots.roll(1)")
        lines, kept = [], ""
        if way == "filtered":
            w.prepare("slots[-1] = -1")
            test = w.vary("comparison", ">= 0", ">= -1", f">= {2 * self.page}")
            lines, kept = [f"real = slots {test}"], "[real]"
        lines.append(f"slot = {slots}{kept}")
        if way in ("subscript", "index_put_", "filtered"):
            offset = w.vary("address", "slot", "(slot + 1)", "(-slot)")
            lines.append(f"block, offset = slot // {self.page}, {offset} % {self.page}")
        for name, size in self.features.items():
            lines += self._new_rows(f"new_{name}", f"len(slots), {self.heads}, {size}", kept)
            if self.per_token:
                over = w.vary("axis", "-1", "(-2, -1)")
                largest = f"row.float().abs().amax({over}, keepdim=True).clamp(min=1e-4)"
                lines.append(f"factor = ({largest} / {self.limit}).expand(-1, {self.heads}, 1)")
                lines.append(self._store(way, f"{name}_scales", "factor", kept))
            if "per" in self.format:
                factor = "factor" if self.per_token else f"{name}_scales.float()"
                rounding = w.vary("rounding", ".round()", "", ".floor()") * (not self.fp8)
                limits = f"-{self.limit}, {self.limit}"
                lines.append(f"row = (row.float() / {factor}){rounding}.clamp({limits})")
            lines.append(self._store(way, f"{name}_cache", "row", kept))
        return lines

    def _new_rows(self, name, shape, kept):
        """Floats, or codes in the low bits of integers that use their whole width."""
        w = self.w
        words = ("int32", "int32", "int64", "int16", "int8", "uint8")
        word = w.choose("new rows", *["float"] * 6, *words * (w.choices["family"] == "write"))
        if word == "float":
            w.argument(name, f"torch.randn({shape}).to(dtype)")
            return [f"row = {name}{kept}"]
        least = f"torch.iinfo(torch.{word}).min"
        w.argument(name, f"torch.empty({shape}, dtype=torch.{word}).random_({least}, None)")
        code = w.choose("code", "word", "word", "word & 15", "word % 16")
        return [f"word = {name}{kept}", f"code = {code}", "row = code.to(WIDE) / 4"]

    def _store(self, way, cache, value, kept):
        w, value = self.w, f"{value}.to({cache}.dtype)"
        view = permute(cache, self.axes, "pthd")
        adds = not self.fp8 and w.vary("accumulation", False, True)
        assign = "+=" if adds else "="
        if way == "index_put_":
            return f"{view}.index_put_((block, offset), {value}{', accumulate=True' * adds})"
        if way in ("subscript", "filtered"):
            rows = permute(value, "nhd", "hnd" if self.axes == "hptd" else "nhd")
            return f"{cache}[{subscript(self.axes, p='block', t='offset')}] {assign} {rows}"
        view += ".flatten(0, 1)"
        if way == "flat":
            return f"{view}[slot] {assign} {value}"
        if way == "index_copy_":
            return f"{view}.{'index_add_' if adds else way}(0, slot, {value})"
        index = f"slot.view(-1, 1, 1).expand_as({value.split('.')[0]})"
        return f"{view}.{'scatter_add_' if adds else way}(0, {index}, {value})"

    def define_fetch(self):
        """Defines `fetch(cache, table)`, which gives [request, key, head, feature]."""
        w, axes, page = self.w, self.axes, self.page
        at, gathered = axes.index("p"), axes.replace("p", "bw")
        if self.dense:
            w.line(f"def fetch(cache, table):\n    return {permute('cache', axes, 'pthd')}")
            return
        rows, paged = "cache.flatten(1)", ".view(*table.shape, *cache.shape[1:])"
        by_page = {
            "subscript": f"cache[{subscript(axes, p='table')}]",
            "index_select": f"cache.index_select({at}, table.flatten())"
            f".unflatten({at}, table.shape)",
        }
        if at == 0:
            by_page["embedding"] = f"F.embedding(table, {rows}){paged}"
        if at == 0 and not self.fp8:
            index = f"table.long().reshape(-1, 1).expand(-1, {rows}.shape[1])"
            by_page["gather"] = f"{rows}.gather(0, {index}){paged}"
        if w.choices["table"] == "wrapped":  # the other ways reject -1
            by_page = {"subscript": by_page["subscript"]}
        self.gather = w.choose("gather", "subscript", *by_page, "by token", "flat slots")
        view = permute("cache", axes, "pthd")
        with w.block("def fetch(cache, table):"):
            if self.gather in by_page:
                pages = permute(by_page[self.gather], gathered, w.vary("axis", "bwthd", "btwhd"))
                w.line(f"return {pages}.flatten(1, 2)")
            elif self.gather == "by token":
                offset = w.vary("address", f"n % {page}", f"(n + 1) % {page}", f"n // 2 % {page}")
                column = w.vary("address", f"n // {page}", "n % table.shape[1]")
                w.line(f"n = torch.arange(table.shape[1] * {page}, device=table.device)")
                w.line(f"return {view}[table[:, {column}], {offset}]")
            else:
                step, sign = w.vary("address", page, page - 1), w.vary("sign", "+", "-")
                w.line(f"offsets = torch.arange({page}, device=table.device)")
                w.line(f"tokens = (table[..., None] * {step} {sign} offsets).flatten(1)")
                w.line(f"return {view}.flatten(0, 1)[tokens]")

    def read(self, name, dtype, table="table"):
        """The expression for one cache's gathered and dequantised rows."""
        w, rows = self.w, f"fetch({name}_cache, {table})"
        if "per" not in self.format:
            return f"{rows}.to({dtype})"
        scales = f"{w.vary('operand', name, next(iter(self.features)))}_scales"
        if self.per_token:
            scales = f"fetch({scales}, {table})" + w.vary("axis", "", ".flip(1)", "[:, :1]")
        if w.choose("dequantise in", "float32", "dtype") == "dtype":
            return f"{rows}.to({dtype}) * {scales}.to({dtype})"
        return f"({rows}.to(WIDE) {w.vary('operator', '*', '+')} {scales}).to({dtype})"

    def requests(self, queries, empty=False):
        """Declares `lens`, with page edges and a full table likely, and the new tokens' slots."""
        self.w.prepare(
            f"edges = torch.tensor([0, {self.page}, {self.page + 1}, context - 1, context])",
            "lens = torch.randint(context + 1, (batch,))",
            "lens = torch.where(torch.rand(batch) < 0.4, edges[torch.randint(5, (batch,))], lens)",
            f"lens = lens.clamp({queries}, context).{self.integer}()",
            f"newest = lens.long()[:, None] - {queries} + torch.arange({queries})",
            f"slots = table.gather(1, newest // {self.page}) * {self.page} + newest % {self.page}",
            "slots = slots.flatten()",
            *["lens[0] = 0"] * empty,
        )

    def pad_table(self):
        """Declares `table`, perhaps with -1 for the blocks that a request does not use."""
        w = self.w
        w.argument("table")
        ways = ("full", "full", "clamped", "redirected", "wrapped")
        if self.dense or w.choose("table", *ways) == "full":
            return
        w.prepare(f"table[torch.arange(width) * {self.page} >= lens[:, None]] = -1")
        if w.choices["table"] == "clamped":
            w.line(f"table = table.clamp(min={w.vary('constant', 0, 3)})")
        elif w.choices["table"] == "redirected":
            w.line(f"table = torch.where(table {w.vary('comparison', '<', '>')} 0, 0, table)")

    def poison(self):
        """Fills the blocks that padding points at with NaN, where the caches can hold it."""
        if not self.dense and self.storage in ("separate", "strided") and "int8" not in self.format:
            for name in self.features:
                spare = (f"{name}_cache.select({self.axes.index('p')}, {i})" for i in (0, -1))
                self.w.prepare(*(f"{block}.fill_(torch.nan)" for block in spare))
