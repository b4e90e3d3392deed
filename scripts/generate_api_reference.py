"""Generate docs/api.md from the signatures and docstrings of the public names."""

import ast
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import blackbox_audit
from blackbox_audit import attacks
from blackbox_audit.data.sample import load_sample

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
_INTRODUCTION = """# API reference

Generated from the docstrings by `make docs`. [Auditing your own defense](auditing.md) is the guide.

`blackbox_audit.NULL` is {null}: the label that a defense returns to reject an image."""


def render_reference() -> str:
    package_members = [name for name in blackbox_audit.__all__ if callable(getattr(blackbox_audit, name))]
    sections = [_INTRODUCTION.format(null=blackbox_audit.NULL)]
    for name in sorted(package_members, key=str.lower):
        sections += _render_member(f"blackbox_audit.{name}", getattr(blackbox_audit, name), "##")
    sections += _render_member("blackbox_audit.data.sample.load_sample", load_sample, "##")
    sections += ["## `blackbox_audit.attacks`", _render_docstring(attacks)]
    for name in attacks.__all__:
        sections += _render_member(f"attacks.{name}", getattr(attacks, name), "###")
    return "\n\n".join(sections) + "\n"


def _render_member(name: str, member: Any, heading_prefix: str) -> list[str]:
    signature = [_render_signature(member)] if inspect.isfunction(member) else []
    sections = [f"{heading_prefix} `{name}`", *signature, _render_docstring(member)]
    for attribute_name, attribute in vars(member).items() if inspect.isclass(member) else ():
        if not attribute_name.startswith("_") and (inspect.isfunction(attribute) or isinstance(attribute, property)):
            sections += _render_member(f"{member.__name__}.{attribute_name}", attribute, f"{heading_prefix}#")
    return sections


def _render_signature(function: Any) -> str:
    """Return the header as the source has it, since `inspect.signature` expands each type to its qualified name."""
    source = textwrap.dedent(inspect.getsource(function))
    (definition,) = ast.parse(source).body
    assert isinstance(definition, ast.FunctionDef)
    header = "\n".join(source.splitlines()[: definition.body[0].lineno - 1])
    return f"```py\n{header.removeprefix('def ').removesuffix(':')}\n```"


def _render_docstring(member: Any) -> str:
    description, _, arguments = inspect.cleandoc(member.__doc__).partition("\n\nArgs:\n")
    items = re.sub(r"^(\w+):", r"- `\1`:", textwrap.dedent(arguments), flags=re.MULTILINE)
    return f"{description}\n\n{items}".strip()


if __name__ == "__main__":
    PAGE.write_text(render_reference(), encoding="utf-8")
