#!/usr/bin/env python3
"""Checks that each top-level module of src imports only those that docs/architecture.md lists before it.

The order is total, so there can be no cycle. An argument names another checkout.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# The tests that run inside the server may import every module.
TESTS = "pg_tests"
NOT_CODE = re.compile(r"""//[^\n]*|/\*.*?\*/|\b[bc]?r(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL)
TOKEN = re.compile(r"\w+|::|\S")


def layers(page: str) -> list[str]:
    """The modules in the first cells of the table under "Layers", lowest first."""
    section = page.partition("\n## Layers\n")[2].partition("\n## ")[0]
    cells = re.findall(r"^\|([^|\n]*)\|", section, re.MULTILINE)
    return [name for cell in cells for name in re.findall(r"`(\w+)(?:/|\.rs)?`", cell)]


def tokens(source: str) -> list[tuple[str, int]]:
    """The words and signs of the code, each with its line."""
    code = NOT_CODE.sub(lambda found: "\n" * found[0].count("\n"), source)
    return [(token, number) for number, line in enumerate(code.split("\n"), 1) for token in TOKEN.findall(line)]


def first_segments(code: list[tuple[str, int]], start: int) -> Iterator[tuple[str, int]]:
    """The first segment of the path at `start`, or of each path of the group in braces there."""
    if code[start][0] != "{":
        yield code[start]
        return
    depth = 0
    for at in range(start, len(code)):
        depth += {"{": 1, "}": -1}.get(code[at][0], 0)
        if depth == 0:
            return
        if depth == 1 and code[at][0] in ("{", ",") and code[at + 1][0] != "}":
            yield from first_segments(code, at + 1)


def names_from_root(source: str, file_depth: int) -> Iterator[tuple[str, int]]:
    """What a file takes from the crate's root, through `crate::` or through enough of `super::`."""
    code = tokens(source)
    words = [word for word, _ in code]
    opens_module: list[bool] = []
    for at, word in enumerate(words):
        if word == "{":
            opens_module.append(words[at - 2] == "mod")
        elif word == "}":
            opens_module.pop()
        elif words[at : at + 2] == ["crate", "::"]:
            yield from first_segments(code, at + 2)
        elif word == "super" and words[at - 1] != "::":
            way_up = ["super", "::"] * (file_depth + sum(opens_module))
            if words[at : at + len(way_up)] == way_up:
                yield from first_segments(code, at + len(way_up))


def problems(root: Path) -> Iterator[str]:
    src, order = root / "src", layers((root / "docs/architecture.md").read_text())
    files = sorted(file.relative_to(src).with_suffix("") for file in src.rglob("*.rs"))
    modules = {file.parts[0] for file in files} - {"lib"}
    for module in sorted(modules - {*order, TESTS}):
        yield f"docs/architecture.md: the table of layers lacks `{module}`"
    for module in sorted(set(order) - modules):
        yield f"docs/architecture.md: the table of layers lists `{module}`, which is not in src"
    for module in sorted({module for module in order if order.count(module) > 1}):
        yield f"docs/architecture.md: the table of layers lists `{module}` twice"

    # A name that lib.rs exports again counts as the module that it comes from.
    exports = re.findall(r"\buse (?:crate::)?(\w+)::([^;]*);", NOT_CODE.sub("", (src / "lib.rs").read_text()))
    homes = {name: module for module, names in exports if module in modules for name in re.findall(r"\w+", names)}
    for file in files:
        module = file.parts[0]
        if module not in order or module == TESTS:
            continue
        source = (src / file).with_suffix(".rs").read_text()
        for name, line in names_from_root(source, len(file.parts) - (file.name == "mod")):
            used = name if name in modules else homes.get(name, name)
            if used == "*":
                yield f"src/{file}.rs:{line}: `{module}` imports the whole crate"
            elif used == TESTS or used in order[order.index(module) + 1 :]:
                yield f"src/{file}.rs:{line}: `{module}` imports `{used}`, which comes after it in the table of layers"


if __name__ == "__main__":
    checkout = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent.parent
    sys.exit("\n".join(problems(checkout)) or None)
