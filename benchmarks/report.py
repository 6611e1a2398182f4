#!/usr/bin/env python3
"""Rewrite the tables and the chart of docs/benchmarks.md from run.py's result files.

The GPU's folder holds static.json, dynamic.json, library.json and neighbours.json, and in
peers.json the best peer's time for each row. The chart needs Matplotlib.
"""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean, median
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


def kernels(static: Rows, dynamic: Rows, library: Rows) -> str:
    header = ["Workload", "Floor", "Best peer", "Which", "Ours", "vs peer", "`--dynamic`"]
    lines = []
    for name, row in static.items():
        peer = [number(row, "peer"), row.get("peer", {}).get("peer", "")]
        others = (dynamic.get(name, {}), library.get(f"library_{name}", {}))
        ours = [number(row, "paged"), speed(row, "peer"), *(number(x, "paged") for x in others)]
        lines.append([f"`{name}`", f"{row['floor_us']:.0f}", *peer, *ours])
    ratios = [row["peer"]["us"] / row["paged"]["us"] for row in static.values() if "peer" in row]
    means = f"geometric mean is {geometric_mean(ratios):.2f}x and the median {median(ratios):.2f}x"
    rows = table([*header, "`functional`"], lines)
    return f"{rows}\n\nOver the {len(ratios)} rows with a peer, the {means}."


def against(rows: Rows, peers: dict[str, str]) -> str:
    header = ["Workload", "Floor", *peers.values(), "Ours", *(f"vs {p}" for p in peers.values())]
    lines = []
    for name, row in rows.items():
        times = [f"{row['floor_us']:,.0f}", *(number(row, e) for e in (*peers, "paged"))]
        ratios = [*(speed(row, e) for e in peers), f"{share(row, 'paged'):.0%}"]
        lines.append([f"`{name}`", *times, *ratios])
    return table([*header, "Of floor"], lines)


def chart(rows: Rows, title: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.32 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    bars = {"paged": 'backend="paged"', "peer": "The best peer"}
    colours = "#1f6feb", "#e8912d"
    for i, ((entrant, label), colour) in enumerate(zip(bars.items(), colours, strict=True)):
        widths = [100 * share(row, entrant) for row in rows.values()]
        places = [y + 0.4 * i - 0.2 for y in range(len(rows))]
        drawn = axes.barh(places, widths, 0.38, label=label, color=colour)
        labels = [number(row, entrant) + " µs" * (entrant in row) for row in rows.values()]
        axes.bar_label(drawn, labels, padding=3, fontsize=7)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(xlim=(0, 110), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel("Speed, as a percentage of the hardware floor's (longer is faster)")
    axes.set_title(title, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "paged"}):  # small, and repeatable
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parent / "h200")
    folder = parser.parse_args().folder
    static, dynamic, library, neighbours, peers = (
        json.loads((folder / f"{name}.json").read_text())
        for name in ("static", "dynamic", "library", "neighbours", "peers")
    )
    for name, peer in peers.items():
        static["rows"][name]["peer"] = peer
    cpu = json.loads(Path(__file__).with_name("cpu.json").read_text())
    on_gpu = kernels(static["rows"], dynamic["rows"], library["rows"])
    on_cpu = against(cpu["rows"], {"inductor": "Inductor", "sdpa": "SDPA"})
    with_cudnn = {name: row for name, row in static["rows"].items() if "cudnn" in row}
    blocks = {
        "kernels": f"{static['machine']}.\n\n{on_gpu}",
        "cudnn": against(with_cudnn, {"cudnn": "cuDNN"}),
        "neighbours": against(neighbours["rows"], {}),
        "cpu": f"{cpu['machine']}.\n\n{on_cpu}",
    }
    page = DOCS / "benchmarks.md"
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(marked.sub(lambda m: f"{m[1]}{blocks[m[2]]}\n{m[3]}", page.read_text()))
    chart(static["rows"], static["machine"], DOCS / "benchmarks.svg")


if __name__ == "__main__":
    main()
