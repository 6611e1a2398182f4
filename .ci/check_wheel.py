"""Build the wheel from a copy with no symbolic links, compare it with the source, and run it."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = {
    "compile_paged": "compile_paged",
    "passes": "compile_paged/passes",
    "lowering": "compile_paged/lowering",
}


def python(*args: str | Path, **settings) -> None:
    subprocess.run([sys.executable, *args], check=True, **settings)


def without_links(copy: Path) -> Path:
    """As git leaves it where `core.symlinks` is off: each link is a file that names its target."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
    shutil.copytree(ROOT, copy, symlinks=True, ignore=ignored)
    for link in filter(Path.is_symlink, list(copy.rglob("*"))):
        target = os.readlink(link)
        link.unlink()
        link.write_text(target)
    return copy


def main(work: Path) -> None:
    checkout = without_links(work / "checkout")
    python("-m", "build", "--outdir", work / "dist", checkout, stdout=subprocess.DEVNULL)
    (wheel,) = (work / "dist").glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    source = {
        f"{installed}/{file.relative_to(ROOT / folder)}"
        for folder, installed in FOLDERS.items()
        for file in (ROOT / folder).rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    if packed != source:
        sys.exit(f"the wheel lacks {sorted(source - packed)} and adds {sorted(packed - source)}")
    python("-m", "pip", "install", "--quiet", "--no-deps", "--target", work / "site", wheel)
    corpus = ROOT / "tests" / "corpus"
    python(
        corpus / "run.py",
        corpus / "attention" / "decode_gather_matmul.py",
        cwd=work,
        env=os.environ | {"PYTHONPATH": str(work / "site")},
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
