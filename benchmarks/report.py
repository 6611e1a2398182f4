#!/usr/bin/env python3
"""Rewrite the GPU tables and the chart of docs/benchmarks.md from result files.

The folder holds static.json, dynamic.json and neighbours.json from run.py, and model.json from
model.py. The chart needs Matplotlib.
"""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parents[1] / "docs"
Row = dict[str, Any]
Rows = dict[str, Row]


def number(row: Row, entrant: str, key: str = "us", form: str = ",.0f") -> str:
    result = row.get(entrant, {})
    return format(result[key], form) if key in result else "failed" * ("failed" in result)


def speed(row: Row, entrant: str) -> str:
    """Ours over the entrant's, in bold where we are behind."""
    if not all("us" in row.get(e, {}) for e in (entrant, "paged")):
        return ""
    ratio = row[entrant]["us"] / row["paged"]["us"]
    text = f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"
    return f"**{text}**" if ratio < 0.995 else text


def share(row: Row, entrant: str) -> float:
    """Of the floor's speed."""
    return row["floor_us"] / row[entrant]["us"] if "us" in row.get(entrant, {}) else 0.0


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def kernels(static: Rows, dynamic: Rows) -> str:
    header = ["Workload", "Floor", "Inductor", "FlashInfer", "Ours", "`--dynamic`"]
    header += ["vs Inductor", "vs FlashInfer", "Of floor", "MiB"]
    lines = []
    for name, row in static.items():
        times = [number(row, entrant) for entrant in ("inductor", "flashinfer", "paged")]
        times = [f"{row['floor_us']:.0f}", *times, number(dynamic.get(name, {}), "paged")]
        ratios = [speed(row, "inductor"), speed(row, "flashinfer"), f"{share(row, 'paged'):.0%}"]
        lines.append([f"`{name}`", *times, *ratios, number(row, "paged", "peak_mib")])
    return table(header, lines)


def on_cpu(rows: Rows) -> str:
    header = ["Workload", "Floor", "Inductor", "Flex", "Ours", "vs Inductor", "vs Flex", "Of floor"]
    lines = []
    for name, row in rows.items():
        times = [number(row, entrant) for entrant in ("inductor", "flex", "paged")]
        ratios = [speed(row, "inductor"), speed(row, "flex"), f"{share(row, 'paged'):.0%}"]
        lines.append([f"`{name}`", f"{row['floor_us']:,.0f}", *times, *ratios])
    return table(header, lines)


def against(rows: Rows, title: str, peers: dict[str, str]) -> str:
    header = [title, *peers.values(), "Ours", *(f"vs {peer}" for peer in peers.values())]
    lines = (
        [f"`{name}`", *(number(row, e) for e in (*peers, "paged")), *(speed(row, e) for e in peers)]
        for name, row in rows.items()
    )
    return table(header, lines)


def chart(rows: Rows, title: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.46 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    bars = {"paged": 'backend="paged"', "flashinfer": "FlashInfer", "inductor": "Inductor"}
    colours = "#1f6feb", "#e8912d", "#9aa0a6"
    for i, ((entrant, label), colour) in enumerate(zip(bars.items(), colours, strict=True)):
        widths = [100 * share(row, entrant) for row in rows.values()]
        places = [y + 0.28 * (i - 1) for y in range(len(rows))]
        drawn = axes.barh(places, widths, 0.27, label=label, color=colour)
        labels = [number(row, entrant) + " µs" * (entrant in row) for row in rows.values()]
        axes.bar_label(drawn, labels, padding=3, fontsize=7)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(xlim=(0, 105), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel("Speed, as a percentage of the hardware floor's (longer is faster)")
    axes.set_title(title, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "paged"}):  # small, and repeatable
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parent / "h100")
    folder = parser.parse_args().folder
    static, dynamic, neighbours, model = (
        json.loads((folder / f"{name}.json").read_text())
        for name in ("static", "dynamic", "neighbours", "model")
    )
    host, flashinfer = model["rows"].pop("host"), {"flashinfer": "FlashInfer"}
    cpu = json.loads(Path(__file__).with_name("cpu.json").read_text())
    blocks = {
        "cpu": f"{cpu['machine']}.\n\n{on_cpu(cpu['rows'])}",
        "kernels": f"{static['machine']}.\n\n{kernels(static['rows'], dynamic['rows'])}",
        "neighbours": against(neighbours["rows"], "Workload", flashinfer),
        "model": against(model["rows"], "Step", {"inductor": "Inductor", **flashinfer}),
        "host": f"A fused attention adds {number(host, 'paged')} µs of host time to a call.",
    }
    page = DOCS / "benchmarks.md"
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(marked.sub(lambda m: f"{m[1]}{blocks[m[2]]}\n{m[3]}", page.read_text()))
    chart(static["rows"], static["machine"], DOCS / "benchmarks.svg")


if __name__ == "__main__":
    main()
