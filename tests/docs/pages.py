"""The manual's pages, and the blocks of code in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
FENCED = re.compile(r"(?:^<!-- ([^\n]*) -->\n)?^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    remark: str
    """A comment on the line before: `not run: WHY`, or `exits with N`."""
    language: str
    text: str

    @property
    def commands(self):
        return self.text.replace("\\\n", " ").splitlines()


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks_of(page):
    return [Block(*each) for each in FENCED.findall(page.read_text(encoding="utf-8"))]


def prose_of(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))
