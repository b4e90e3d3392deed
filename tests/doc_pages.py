"""The code blocks of the README and the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def list_commands():
    """Return each documented shell command, without its comment."""
    blocks = [block for page in PAGES for block in extract_code_blocks(page, "sh")]
    return sorted({line.partition("  #")[0].strip() for block in blocks for line in block.splitlines()})


def find_commands(prefix):
    """Return the rest of each documented shell command that starts with the words of `prefix`."""
    return [line.removeprefix(prefix).strip() for line in list_commands() if f"{line} ".startswith(f"{prefix} ")]
