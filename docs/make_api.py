"""Writes api.md from the public names' signatures and docstrings: `python docs/make_api.py`."""

import ast
import inspect
import re
from pathlib import Path
from textwrap import dedent
from typing import Any

import weave_fusion

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

Everything here is importable from `weave_fusion`. `python docs/make_api.py` writes this page from the docstrings."""


def signature(name: str, function: Any) -> str:
    """From the source, since `inspect.signature` spells annotations differently in each release of Python and torch."""
    definition: Any = ast.parse(dedent(inspect.getsource(function))).body[0]
    if definition.name == "__init__":
        del definition.args.args[0]
        definition.returns = None
    arguments = re.sub(r"(: [^=]*?[^ =])=", r"\1 = ", ast.unparse(definition.args))
    returns = f" -> {ast.unparse(definition.returns)}" if definition.returns else ""
    if len(line := f"{name}({arguments}){returns}") <= 100:
        return line
    one_a_line = re.sub(r", (?![^\[(]*[\])])", ",\n    ", arguments)
    return f"{name}(\n    {one_a_line},\n){returns}"


def paragraph(text: str) -> str:
    """A doctest becomes a code block, and a section such as `Args:` a list."""
    heading, _, body = text.partition("\n")
    if ">>>" in text:
        return f"```pycon\n{dedent(body if heading == 'Example:' else text)}\n```"
    if not re.fullmatch(r"\w+:", heading):
        return text
    if heading in ("Args:", "Attributes:"):
        return f"{heading}\n\n" + re.sub(r"^(\S.*?):", r"- `\1`:", dedent(body), flags=re.MULTILINE)
    return f"{heading} {dedent(body)}"


def entry(name: str) -> str:
    value = getattr(weave_fusion, name)
    if isinstance(value, dict):
        return f"## `{name}`\n\n" + "\n".join(f'- `"{key}"`: `{item.__name__}`' for key, item in value.items())
    if not value.__doc__:
        raise ValueError(f"weave_fusion.{name} has no docstring")
    function = value.__init__ if isinstance(value, type) else value
    is_ours = getattr(function, "__module__", "").startswith("weave_")
    call = signature(name, function) if is_ours else f"class {name}({value.__base__.__name__})"
    paragraphs = map(paragraph, inspect.cleandoc(value.__doc__).split("\n\n"))
    return "\n\n".join([f"## `{name}`", f"```text\n{call}\n```", *paragraphs])


def page() -> str:
    names = sorted((name for name in weave_fusion.__all__ if not name.startswith("_")), key=str.lower)
    return "\n\n".join([INTRODUCTION, *map(entry, names)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
