"""Fuzz the backend, going on after failures, and tally the verdicts by cause."""

import argparse
import sys
from pathlib import Path

from . import FAMILIES, Mix
from .campaign import Log, Tally, program_of, results
from .oracle import Setting
from .routes import ROUTES

FAULTS = ("WRONG", "CRASH")


def arguments(argv):
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    add = parser.add_argument
    add("files", nargs="*", type=Path, help="saved programs to run again")
    add("--count", type=int, default=100)
    add("--seed", type=int, default=0, help="of the first program")
    add("--seconds", type=float, default=float("inf"), help="stop after this long")
    add("--jobs", type=int, default=1, help="processes")
    add("--save", type=Path, help="a folder for failing programs, and for a log to resume from")
    add("--quiet", action="store_true", help="print only the tally")
    add("--target", default=Setting.target)
    add("--device", default=Setting.device)
    add("--route", choices=ROUTES, help="compile saved programs this way")
    add("--family", action="append", choices=FAMILIES)
    add("--large", action="store_true", help="16-bit, with a real model's head sizes")
    for share in ("edited", "near_misses", "dynamo", "inductor"):
        flag = f"--{share.replace('_', '-')}"
        add(flag, type=float, default=getattr(Mix, share), help="its share (%(default)s)")
    cli = parser.parse_args(argv)
    if cli.jobs < 1:
        parser.error("--jobs must be at least 1")
    if missing := [str(file) for file in cli.files if not file.is_file()]:
        parser.error(f"no such file: {', '.join(missing)}")
    return cli


def main(argv=None):
    cli, tally = arguments(argv), Tally()
    families = tuple(cli.family or Mix.families)
    mix = Mix(families, cli.near_misses, cli.edited, cli.dynamo, cli.inductor, cli.large)
    setting = Setting(cli.target, cli.device, cli.route)
    log = Log(cli.save, mix, setting) if cli.save and not cli.files else None
    jobs, done = cli.files or range(cli.seed, cli.seed + cli.count), log.read() if log else {}
    for job in jobs:
        if str(job) in done:
            tally.add(done[str(job)])
    left = [job for job in jobs if str(job) not in done]
    for result in results(left, mix, setting, cli.jobs, cli.seconds):
        name, verdict = result.name, result.verdict
        tally.add(result)
        if (verdict.label != "ok" or cli.files) and not cli.quiet:
            print(f"{name:>6} {verdict.label:8}{verdict.cause}", flush=True)
        if log:
            if verdict.label != "ok":
                (cli.save / f"{name}.py").write_text(program_of(int(name), mix)[2])
            log.add(result)
        elif verdict.label in FAULTS and not (cli.files or cli.quiet):
            print(program_of(int(name), mix)[2])
    print(tally)
    if short := len(jobs) - tally.labels.total():
        print(f"Out of time, with {short} to go.")
    return int(any(tally.labels[label] for label in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
