"""Many programs, over several processes, with a log from which an interrupted run goes on."""

import faulthandler
import gc
import hashlib
import json
import multiprocessing
import os
import re
import sys
import time
from collections import Counter, defaultdict
from itertools import groupby
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import torch

from compile_paged.lowering.store import source_hash

from . import SIBLINGS, compose, launches
from .oracle import Verdict, judge

PATIENCE = 600  # seconds, after which a program is taken to hang


class Result(NamedTuple):
    name: str
    sort: str
    verdict: Verdict
    seconds: float = 0.0  # of CPU time


def program_of(job, mix):
    """(name, sort, source) for a saved program or a seed."""
    if isinstance(job, Path):
        return job.stem, "saved", job.read_text()
    program = compose(job, mix)
    return str(job), program.sort, program.source


def _cpu_time():
    """With that of the compilers that this process has waited for."""
    return sum(os.times()[:4])


def _serve(pipe, mix, setting):
    torch.set_num_threads(1)
    gc.freeze()  # or each full collection walks all of torch
    gc.set_threshold(200_000)
    launches.watch(setting.target, setting.device)
    while True:
        job, start = pipe.recv(), _cpu_time()
        faulthandler.dump_traceback_later(PATIENCE, exit=True, file=sys.__stderr__)
        name, sort, source = program_of(job, mix)
        verdict = judge(source, setting)._replace(ran=launches.taken())
        pipe.send(Result(name, sort, verdict, _cpu_time() - start))


class _Worker:
    """A process that judges a few programs in turn."""

    def __init__(self, mix, setting, jobs):
        self.pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=_serve, args=(theirs, mix, setting))
        self.process.start()
        theirs.close()
        self.mix = mix
        self.give(jobs)

    def give(self, jobs):
        self.jobs = jobs
        if jobs:
            self.pipe.send(jobs[0])

    def result(self):
        try:
            return self.pipe.recv()
        except EOFError:
            self.process.join()
            name, sort, _ = program_of(self.jobs[0], self.mix)
            cause = f"the process died or hung, with status {self.process.exitcode}"
            return Result(name, sort, Verdict("CRASH", cause))

    def stop(self):
        self.process.kill()
        self.process.join()


def results(jobs, mix, setting, processes, seconds):
    """In the order that they finish. A crash may poison its process, which is then replaced."""
    kin = groupby(jobs, lambda job: job if isinstance(job, Path) else job // SIBLINGS)
    chunks, end = (list(group) for _, group in kin), time.monotonic() + seconds
    workers = [_Worker(mix, setting, next(chunks, [])) for _ in range(processes)]
    try:
        while time.monotonic() < end and (busy := [w.pipe for w in workers if w.jobs]):
            ready = wait(busy, timeout=1)
            for i, worker in enumerate(workers):
                if worker.pipe not in ready:
                    continue
                result, rest = worker.result(), worker.jobs[1:] or next(chunks, [])
                if result.verdict.label == "CRASH":
                    worker.stop()
                    workers[i] = _Worker(mix, setting, rest)
                else:
                    worker.give(rest)
                yield result
    finally:
        for worker in workers:
            worker.stop()


class Log:
    """Results, a line each. Other settings start another log, as does a change to any Python."""

    def __init__(self, folder, mix, setting):
        own = [path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))]
        key = hashlib.sha256(repr((mix, setting, source_hash(), own)).encode()).hexdigest()
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"{setting.target}-{key[:8]}.jsonl"
        self.path.touch()

    def read(self):
        rows = map(json.loads, self.path.read_text().splitlines())
        return {x[0]: Result(*x)._replace(verdict=Verdict(*x[2])) for x in rows}

    def add(self, result):
        with self.path.open("a") as file:
            file.write(json.dumps(result) + "\n")


def _listed(counts):
    return ", ".join(f"{n} {name}" for name, n in sorted(counts.items())) or "none"


class Tally:
    def __init__(self):
        self.seconds, self.causes = 0.0, defaultdict(list)
        self.labels, self.sorts, self.fused, self.ran = Counter(), Counter(), Counter(), Counter()

    def add(self, result):
        name, sort, verdict, seconds = result
        self.seconds += seconds
        self.labels[verdict.label] += 1
        self.sorts[sort] += 1
        self.fused[sort] += verdict.fused
        self.ran.update(verdict.ran)
        if verdict.cause:
            cause = re.sub(r"(?<![a-z\d:])-?\d[\d.e+-]*", "#", verdict.cause)[:160]
            self.causes[verdict.label, cause].append(name)

    def __str__(self):
        groups = sorted(self.causes.items(), key=lambda x: (x[0][0], -len(x[1])))
        causes = [f"{len(v):5} {label:8}{why}  [{' '.join(v[:5])}]" for (label, why), v in groups]
        fused = ", ".join(f"{self.fused[x]} of {n} {x}" for x, n in sorted(self.sorts.items()))
        count = self.labels.total()
        total = (
            f"{count} programs, {self.seconds / max(count, 1):.3f} s each: {_listed(self.labels)}."
        )
        return "\n".join([*causes, total, f"Fused: {fused}.", f"Steps run: {_listed(self.ran)}."])
