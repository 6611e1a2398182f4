"""Caches of low-bit codes, packed in words of any width, with a scale for each group."""

from .caches import Caches

WORDS = {"uint8": 8, "int8": 8, "int16": 16, "int32": 32, "int64": 64}


class Packed(Caches):
    """They are only read. Each size of `features` is a multiple of 32."""

    def __init__(self, w, heads, features, dense):
        w.choices |= {"quantisation": "none", "storage": "packed", "writes": False}
        self.word, self.bits = w.choose("word", *WORDS), w.choose("bits", 4, 4, 2)
        self.group = w.choose("scale group", 16, 32)
        super().__init__(w, heads, features, dense)

    def _allocate(self):
        w, self.storage = self.w, "packed"
        for name, size in self.features.items():
            shape = self._shape(self.axes, size * self.bits // WORDS[self.word])
            least = f"torch.iinfo(torch.{self.word}).min"
            words = f"torch.empty({shape}, dtype=torch.{self.word}).random_({least}, None)"
            w.argument(f"{name}_cache", words)
            groups = self._shape(self.axes, size // self.group)
            scales = w.spell(
                "scales",
                floats=f"((0.5 + torch.rand({groups})) / {2**self.bits / 4}).to(dtype)",
                exponents=f"torch.randint(123, 127, ({groups}), dtype=torch.uint8)",
            )
            w.argument(f"{name}_scales", scales)

    def _codes(self):
        """The statement that gives the `codes` of some `words`, and whether they are signed."""
        w, bits, width = self.w, self.bits, WORDS[self.word]
        mask = w.vary("constant", 2**bits - 1, 2**bits - 2, 2 ** (bits + 1) - 1)
        shifts = f"torch.arange(0, {width}, {bits}, device=words.device).to(words.dtype)"
        parts = f"[(words >> s) & {mask} for s in range(0, {width}, {bits})]"
        ways = {
            "shifts": f"((words[..., None] >> {shifts}) & {mask}).flatten(-2)",
            "high first": f"((words[..., None] >> {shifts}.flip(0)) & {mask}).flatten(-2)",
        }
        if width <= 8 * bits:
            ways |= {"stack": f"torch.stack({parts}, -1).flatten(-2)"}
            ways |= {"planes": f"torch.cat({parts}, -1)"}
        if self.word != "uint8":
            top = width - bits
            ways["signed"] = f"((words[..., None] << ({top} - {shifts})) >> {top}).flatten(-2)"
        return f"codes = {w.spell('unpacking', **ways)}", w.choices["unpacking"] == "signed"

    def define_fetch(self):
        super().define_fetch()
        w, half, (codes, is_signed) = self.w, 2 ** (self.bits - 1), self._codes()
        decoding = w.choose("decoding", "as is" if is_signed else "centred", "centred", "levels")
        if decoding == "levels":
            w.argument("levels", f"torch.randn({2 * half}) * {half / 2}")
        values = {
            "as is": "codes.to(WIDE)",
            "centred": f"codes.to(WIDE) {w.vary('sign', '-', '+')} {half * (not is_signed)}",
            "levels": "levels[codes.long()]",
        }
        scaled = w.spell(
            "scaling",
            grouped=f"(values.unflatten(-1, (-1, {self.group})) * factors[..., None]).flatten(-2)",
            repeated=f"values * factors.repeat_interleave({self.group}, -1)",
        )
        factors = w.spell("scales", floats="scales", exponents="(scales.to(WIDE) - 127).exp2()")
        with w.block("def unpack(words, scales):"):
            w.line(codes, f"values = {values[decoding]}", f"factors = {factors}")
            w.line(f"return {scaled}")

    def read(self, name, dtype, table="table"):
        return f"unpack(fetch({name}_cache, {table}), fetch({name}_scales, {table})).to({dtype})"
