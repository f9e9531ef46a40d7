"""Finds the examples in the README and under docs/."""

import re

from conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PLACEHOLDER = re.compile(r"\b(GRAPH|FILE|COMMAND|PASS|FOLDER)\b|\.\.\.")


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def snug_commands(page):
    """Indented lines, and quotations that are too long to be a mere mention."""
    found = re.findall(r"^    (?:\$ )?(snug .*)|`(snug(?: [^`\s]+){3,})`", page.read_text(), re.M)
    return [line for line in map("".join, found) if not PLACEHOLDER.search(line)]
