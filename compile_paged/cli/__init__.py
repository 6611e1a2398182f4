"""See what torch.compile's "paged" backend does, and what it can do on this machine."""

from __future__ import annotations

import argparse
import os
import platform
import runpy
import sys
from importlib import metadata
from pathlib import Path

import torch

from compile_paged import explaining, lowering
from compile_paged.debug import publish

_PACKAGES = ("compile-paged", "torch", "triton", "amd-aiter", "habana-torch-plugin", "torch-mlir")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="compile-paged", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    explain = commands.add_parser(
        "explain", help="run a script, then report on all that it compiled with the backend"
    )
    explain.add_argument("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    explain.add_argument("--dump-dir", metavar="FOLDER", help="write each graph's stages and page")
    explain.add_argument("script", type=Path)
    explain.add_argument("args", nargs=argparse.REMAINDER, help="passed to the script")
    doctor = commands.add_parser("doctor", help="list versions, and which targets can run here")
    doctor.add_argument(
        "--check",
        nargs="?",
        const="auto",
        choices=("auto", *lowering.NAMES),
        metavar="TARGET",
        help="also run each op on this machine's device against eager, in about a minute",
    )
    cli = parser.parse_args(argv)
    if cli.command == "doctor":
        device = next(reversed(_devices()))
        try:
            lowering.resolve(cli.check or "auto", device)
        except RuntimeError as error:
            doctor.error(str(error))
        print(_doctor())
        return _check(device, cli.check) if cli.check else 0
    if not cli.script.is_file():
        explain.error(f"no such file: {cli.script}")
    try:  # before the script has taken its time, or left this folder
        if cli.dump_dir:
            publish.require_writable(cli.dump_dir)
            os.environ["PAGED_DUMP_DIR"] = str(Path(cli.dump_dir).expanduser().resolve())
        if cli.json:
            cli.json = cli.json.resolve()
            cli.json.touch()
    except OSError as error:
        explain.error(str(error))
    _explain(cli.script, cli.args, cli.json)
    return 0


def _explain(script: Path, args: list[str], json: Path | None) -> None:
    """The report is printed however the script ends, and the script's exit status is kept."""
    sys.argv = [str(script), *args]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        with explaining.collecting() as report:
            runpy.run_path(os.path.abspath(script), run_name="__main__")
    finally:
        nothing = 'The script ran nothing that was compiled with backend="paged".'
        print(f"\n{report if report.graphs or report.graph_breaks else nothing}")
        if json:
            json.write_text(f"{report.to_json()}\n", encoding="utf-8")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _devices() -> dict[torch.device, str]:
    """The CPU, then any accelerator, with their names."""
    devices = {torch.device("cpu"): platform.machine()}
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        name = getattr(torch.get_device_module(accelerator), "get_device_name", accelerator.__str__)
        devices[torch.device(accelerator.type, 0)] = name()
    return devices


def _check(device: torch.device, target: str) -> int:
    """Prints a Markdown table, and gives the exit status."""
    from compile_paged.cli import selfcheck

    line = "| {:15} | {:12} | {:6} | {:>7} | {:>7} | {} |".format
    print(f"\nEach op on {device.type}, against eager:\n")
    print(line("op", "target", "result", "error", "seconds", "note"))
    print(line(*("-" * n for n in (15, 12, 6, 7, 7, 4))))
    failures = 0
    for row in selfcheck.run(device, target):
        error = "" if row.error is None else f"{row.error:.1e}" if row.error else "exact"
        result, note = "ok" if row.passed else "FAILED", row.note.replace("|", "\\|")
        print(line(row.op, row.target, result, error, f"{row.seconds:.1f}", note), flush=True)
        failures += not row.passed
    return int(failures > 0)


def _doctor() -> str:
    lines = [f"{'python':21}{platform.python_version()}"]
    lines += [f"{package:21}{_version(package)}" for package in _PACKAGES]
    for device, name in _devices().items():
        lines += ["", f"On {device.type} ({name}), auto is {lowering.resolve('auto', device)}:"]
        for target in lowering.NAMES:
            why = lowering.target(target).unavailable(device)
            lines.append(f"  {target:11}{f'no: {why}' if why else 'yes'}")
    return "\n".join(lines)
