"""Fuzz the backend, going on after failures, and tally the verdicts by cause."""

import argparse
import random
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

from . import FAMILIES, MIX, compose
from .oracle import Setting, judge
from .writer import Program


def generate(cli):
    """Each program has its own seed, so a run can be cut into parts and any part repeated."""
    for path in cli.files:
        yield path.stem, Program(path.read_text())
    for seed in range(cli.seed, cli.seed + cli.count * (not cli.files)):
        dice = random.Random(seed)
        yield str(seed), compose(dice.choice, dice.random() < cli.mutants, cli.family or MIX)


def suspects(results, label):
    """The choices that go with a verdict most surely."""
    seen, failed = Counter(), Counter()
    for _, program, verdict in results:
        if label != "UNFUSED" or not program.mutation:
            traits = [*program.choices.items(), ("mutation", program.mutation)]
            seen.update(traits)
            failed.update(traits * (verdict.label == label))
    ranking = sorted(failed, key=lambda trait: -failed[trait] / (seen[trait] + 2))
    return ", ".join(f"{a}={b} ({failed[a, b]}/{seen[a, b]})" for a, b in ranking[:8])


def summarise(results):
    causes = defaultdict(list)
    for name, _, verdict in results:
        if verdict.label != "ok":
            causes[verdict.label, re.sub(r"\d[\d.e+-]*", "#", verdict.cause)[:160]].append(name)
    for (label, cause), names in sorted(causes.items(), key=lambda x: (x[0][0], -len(x[1]))):
        print(f"{len(names):5} {label:8}{cause}  [{' '.join(names[:5])}]")
    for label in ("WRONG", "CRASH", "UNFUSED"):
        if choices := suspects(results, label):
            print(f"{label} goes with: {choices}")
    for title, mutant in (("unmutated", False), ("near misses", True)):
        verdicts = [v for _, program, v in results if bool(program.mutation) == mutant]
        counts = ", ".join(
            f"{n} {label}" for label, n in Counter(v.label for v in verdicts).items()
        )
        print(f"{len(verdicts)} {title}: {counts}; {sum(v.fused for v in verdicts)} fused")


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="saved programs to run again")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--mutants", type=float, default=0.5, help="the share of near misses")
    parser.add_argument("--family", action="append", choices=FAMILIES)
    parser.add_argument("--target", default=Setting.target)
    parser.add_argument("--device", default=Setting.device)
    parser.add_argument("--inductor", action="store_true", help="use the whole backend: slower")
    parser.add_argument("--save", type=Path, help="write failing programs here, and print none")
    cli = parser.parse_args()

    setting, results = Setting(cli.target, cli.device, cli.inductor), []
    for name, program in generate(cli):
        verdict = judge(program.source, setting)
        results.append((name, program, verdict))
        print(f"{name:>6} {verdict.label:8}{verdict.cause}", flush=True)
        if verdict.label != "ok" and cli.save:
            cli.save.mkdir(parents=True, exist_ok=True)
            (cli.save / f"{name}.py").write_text(program.source)
        elif verdict.label in ("WRONG", "CRASH", "UNFUSED") and not cli.files:
            print(program.source)
    summarise(results)
    return any(verdict.label in ("WRONG", "CRASH") for *_, verdict in results)


if __name__ == "__main__":
    sys.exit(main())
