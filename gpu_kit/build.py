"""Packs the GPU kit, from the repository's root: `python -m gpu_kit.build PYTHON DIRECTORY`."""

from __future__ import annotations

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

LIMIT_MIB = 50
TORCHFT = "torchft-nightly"
# An image need not have pip, and the tests' conftest imports the last two.
TOOLS = ["pip", "pytest", "pytest-timeout", "hypothesis", "kubernetes"]
SOURCES = ["tests", "benchmarks", "examples", "gpu_kit"]


def output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True).strip()


def pip(*arguments: str | Path) -> None:
    output(sys.executable, "-m", "pip", "--quiet", *arguments)


def applicable(lines: Iterable[str], python: str) -> dict[str, str]:
    """Those for `python`, with their names. pip judges markers by the Python it runs on."""
    target = {"python_version": python, "python_full_version": f"{python}.0", "extra": ""}
    found = {}
    for requirement in map(Requirement, lines):
        if not requirement.marker or requirement.marker.evaluate(target):
            requirement.marker = None
            found[str(requirement)] = str(canonicalize_name(requirement.name))
    return found


def installed_with(name: str) -> set[str]:
    needs = applicable(metadata.requires(name) or [], ".".join(platform.python_version_tuple()[:2]))
    return {name}.union(*map(installed_with, needs.values()))


def requirements_of(wheel: Path) -> list[str]:
    info = next(p for p in zipfile.Path(wheel).iterdir() if p.name.endswith(".dist-info"))
    return metadata.PathDistribution(info).requires or []


def download_wheels(directory: Path, python: str, scratch: Path) -> None:
    # matplotlib does not fit, and only the HTML report imports it.
    left_out = installed_with("torch") | {"numpy", "matplotlib"}
    left_out.discard("typing-extensions")  # pydantic needs a newer one than torch does
    pins = [line for line in Path("constraints.txt").read_text().splitlines() if line[:1].isalpha()]
    constraints = scratch / "constraints.txt"
    constraints.write_text("\n".join(applicable(pins, python)))
    # torch's own wheels need glibc 2.28.
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    download = ["download", f"--dest={directory}", f"--constraint={constraints}"]
    download += ["--only-binary=:all:", f"--python-version={python}"]
    download += [f"--platform={tag}_{platform.machine()}" for tag in tags]

    # Resolving torchft itself would download torch and CUDA, so pip gets its requirements instead.
    pip(*download, "--no-deps", TORCHFT)
    while True:
        wheels = {str(parse_wheel_filename(path.name)[0]): path for path in directory.iterdir()}
        for name in left_out & wheels.keys():
            wheels.pop(name).unlink()
        needs = applicable(sum(map(requirements_of, wheels.values()), TOOLS), python)
        if set(needs.values()) <= left_out | wheels.keys():
            return
        pip(*download, *(line for line, name in needs.items() if name not in {TORCHFT, *left_out}))


def build(python: str, directory: Path, scratch: Path) -> Path:
    # A copy keeps ignored files, such as an earlier build's, out of the kit.
    source = scratch / "source"
    source.mkdir()
    listed = output("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    files = [name for name in listed.split("\0") if name and Path(name).exists()]
    output("cp", "--parents", "--no-dereference", *files, source)

    kit = scratch / f"ftjobs-gpu-kit-py{python}"
    for name in SOURCES:
        shutil.copytree(source / name, kit / name)
    for name in ("pyproject.toml", "LICENSE", "docs/gpus.md"):
        shutil.copy(source / name, kit)
    (kit / "gpu_kit" / "run").rename(kit / "run")
    changed = " with uncommitted changes" if output("git", "status", "--porcelain") else ""
    (kit / "COMMIT").write_text(f"{output('git', 'rev-parse', 'HEAD')}{changed}\n")
    (kit / "PYTHON_VERSION").write_text(f"{python}\n")
    pip("wheel", "--no-deps", "--no-build-isolation", f"--wheel-dir={kit / 'wheels'}", source)
    download_wheels(kit / "wheels", python, scratch)

    archive = scratch / f"{kit.name}.tar.gz"
    output("tar", "--owner=0", "--group=0", "-czf", archive, "-C", scratch, kit.name)
    if (size := archive.stat().st_size / 2**20) >= LIMIT_MIB:
        sys.exit(f"the kit would take {size:.1f} MiB, and must stay under {LIMIT_MIB}")
    directory.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(archive, directory))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", choices=["3.10", "3.11", "3.12", "3.13"])
    parser.add_argument("directory", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        archive = build(options.python, options.directory, Path(scratch))
    print(f"{archive}: {archive.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
