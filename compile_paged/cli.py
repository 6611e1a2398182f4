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
    commands.add_parser("doctor", help="list versions, and which targets can run here")
    cli = parser.parse_args(argv)
    if cli.command == "doctor":
        print(_doctor())
        return 0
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


def _doctor() -> str:
    lines = [f"{'python':21}{platform.python_version()}"]
    lines += [f"{package:21}{_version(package)}" for package in _PACKAGES]
    devices = {torch.device("cpu"): platform.machine()}
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        name = getattr(torch.get_device_module(accelerator), "get_device_name", accelerator.__str__)
        devices[torch.device(accelerator.type, 0)] = name()
    for device, name in devices.items():
        lines += ["", f"On {device.type} ({name}), auto is {lowering.resolve('auto', device)}:"]
        for target in lowering.NAMES:
            why = lowering.target(target).unavailable(device)
            lines.append(f"  {target:11}{f'no: {why}' if why else 'yes'}")
    return "\n".join(lines)
