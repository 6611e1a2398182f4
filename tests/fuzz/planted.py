"""Plant one-line faults, each in a scratch copy, and see whether the suite notices."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]


def outcome(fault, options):
    """The first test that fails, of those that `options` select or else of the fault's `tests`."""
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(ROOT, scratch, True, shutil.ignore_patterns(".*"), dirs_exist_ok=True)
        file = Path(scratch, fault["file"])
        if (text := file.read_text()).count(fault["old"]) != 1:
            return "STALE: its line has changed"
        file.write_text(text.replace(fault["old"], fault["new"]))
        command = [sys.executable, "-m", "pytest", "-xq", *(options or fault["tests"].split())]
        env = os.environ | {"PYTHONPATH": scratch}
        run = subprocess.run(command, cwd=scratch, env=env, capture_output=True, text=True)
    if failed := re.search(r"^FAILED (.*?)( - .*)?$", run.stdout, re.M):
        return f"caught by {failed[1]}"
    return f"UNCLEAR: pytest gave status {run.returncode}" if run.returncode else "SURVIVED"


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--faults", type=Path, default=Path(__file__).with_suffix(".toml"))
    parser.add_argument("--only", nargs="+", help="the names of some faults")
    parser.add_argument("--jobs", type=int, default=1)
    cli, options = parser.parse_known_args()
    faults = tomllib.loads(cli.faults.read_text())

    def is_caught(name):
        result = outcome(faults[name], options)
        print(f"{name}: {result}", flush=True)
        return result.startswith("caught")

    with ThreadPoolExecutor(cli.jobs) as pool:
        caught = list(pool.map(is_caught, cli.only or faults))
    print(f"{sum(caught)} of {len(caught)} caught")
    return not all(caught)


if __name__ == "__main__":
    sys.exit(main())
