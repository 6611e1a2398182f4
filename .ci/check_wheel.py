"""Build the wheel, compare it with the source, and run a corpus case on it outside the checkout."""

import os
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


def main(work: Path) -> None:
    python("-m", "build", "--outdir", work / "dist", ROOT, stdout=subprocess.DEVNULL)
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
