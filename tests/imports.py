"""Fails if files of one crate import each other, also by way of others.

A re-export counts for the file that defines the item. A module and those below it may use each other.
"""

import graphlib
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# The crate's folder, and then the module's path.
Module = tuple[str, ...]
USE = re.compile(r"^(?:pub(?:\(\w+\))? )?use ([^;]+);", re.MULTILINE)
INLINE = re.compile(r"(?<!use )\b(?:crate|super)(?:::\w+)+")


def module_of(file: str) -> Module:
    crate, _, rest = f"/{file}".rpartition("/src/")
    return (crate, *(step for step in rest.removesuffix(".rs").split("/") if step not in ("mod", "lib", "main")))


def code_of(file: str) -> str:
    """Without its tests and comments."""
    return re.sub(r"//.*", "", Path(file).read_text().partition("#[cfg(test)]\nmod tests {")[0])


def paths_in(tree: str) -> Iterator[str]:
    """Such as `a::b` and `a::c` of `a::{b, c}`."""
    start, brace, rest = tree.strip().partition("{")
    if not brace:
        yield from [start] if start else []
        return
    depth, begin = 0, 0
    for at, letter in enumerate(rest):
        if depth == 0 and letter in ",}":
            yield from (start + path for path in paths_in(rest[begin:at]))
            begin = at + 1
        depth += (letter == "{") - (letter == "}")


def uses(code: str) -> list[str]:
    return [path for tree in USE.findall(code) for path in paths_in(tree)]


def resolve(sources: dict[Module, str], module: Module, path: str) -> Module | None:
    """The module that defines what `path` names in `module`, if that is of the same crate."""
    steps = path.partition(" as ")[0].split("::")
    if steps[0] not in ("crate", "super") and (*module, steps[0]) not in sources:
        return None
    for step in steps:
        if step in ("crate", "super"):
            module = module[:1] if step == "crate" else module[:-1]
        elif (*module, step) in sources:
            module = (*module, step)
        else:
            again = (it for it in uses(sources.get(module, "")) if re.split("::| as ", it)[-1] == step)
            return next((resolve(sources, module, it) for it in again), None) or module
    return module


def main() -> None:
    listed = subprocess.check_output(["git", "ls-files", "src/*.rs", "*/src/*.rs"], text=True).split()
    files = {module_of(file): file for file in listed if not file.endswith("/tests.rs")}
    sources = {module: code_of(file) for module, file in files.items()}
    graph = graphlib.TopologicalSorter[str]()
    for module, code in sources.items():
        for path in uses(code) + INLINE.findall(code):
            other = resolve(sources, module, path)
            if other and other in files and other[: len(module)] != module[: len(other)]:
                graph.add(files[module], files[other])
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        sys.exit(f"error: these files import each other: {' '.join(error.args[1])}")


if __name__ == "__main__":
    main()
