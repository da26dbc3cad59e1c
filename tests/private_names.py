"""Part of `make lint`: only the worker's adapter may name a private part of another library.

With --all it lists the adapter's too.
"""

import ast
import re
import sys
from pathlib import Path

WORKER = Path(__file__).parent.parent / "ftjobs" / "worker"
OF_PYTHON = {"_exit", "_run_module_as_main"}
PRIVATE = re.compile(r"_[A-Za-z]\w*")


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name(id="self" | "cls")):
                continue
            case ast.Attribute(attr=text) | ast.alias(name=text) | ast.Constant(value=str(text)):
                pass
            case ast.ImportFrom(module=str(text)):
                pass
            case _:
                continue
        for name in text.split("."):
            if PRIVATE.fullmatch(name) and name not in OF_PYTHON:
                yield node.lineno, name


if __name__ == "__main__":
    files = [f for f in WORKER.rglob("*.py") if "adapter" not in f.parts or "--all" in sys.argv]
    found = [f"{f}:{line}: {name}" for f in files for line, name in private_names(f.read_text())]
    sys.exit("\n".join(found) or None)
