"""A situation as plain data, and as text with one call a line."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Step:
    action: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def __str__(self) -> str:
        given = [*map(repr, self.arguments), *(f"{name}={value!r}" for name, value in self.options.items())]
        return f"{self.action}({', '.join(given)})"


Script = list[Step]


def step(action: str, /, *arguments: Any, **options: Any) -> Step:
    return Step(action, arguments, options)


def render(script: Script) -> str:
    return "".join(f"{step}\n" for step in script)


def parse(text: str) -> Script:
    """Reads what `render` wrote, at any indentation. Nothing in it is run as Python."""
    script = []
    for line in filter(None, map(str.strip, text.splitlines())):
        call = ast.parse(line, mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise ValueError(f"not a step: {line}")
        options = {str(option.arg): ast.literal_eval(option.value) for option in call.keywords}
        script.append(Step(call.func.id, tuple(map(ast.literal_eval, call.args)), options))
    return script
