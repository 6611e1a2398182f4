"""Install `passes/` and `lowering/` inside `compile_paged`, with or without the symbolic links."""

from setuptools import find_namespace_packages, setup

INSIDE = ("passes", "lowering")
LINKS = [f"compile_paged.{folder}*" for folder in INSIDE]

own = find_namespace_packages(include=["compile_paged*"], exclude=LINKS)
moved = find_namespace_packages(include=[f"{folder}*" for folder in INSIDE])
setup(
    packages=own + [f"compile_paged.{name}" for name in moved],
    package_dir={"compile_paged": "compile_paged"}
    | {f"compile_paged.{folder}": folder for folder in INSIDE},
)
