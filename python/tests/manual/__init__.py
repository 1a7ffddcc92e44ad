"""Setups for the code blocks of the manual's reference pages. test_manual.py runs them.

- `PAGE.py` has a function `check(page, new_job)`, which calls `page.run_next` once for each Python
  block of docs/PAGE.md.
- `PAGE.sh` is a script with one `NEXT_BLOCK` for each shell block that runs.
"""

from types import SimpleNamespace

from pages import blocks_of
from support import ROOT


class Page:
    """Runs the Python blocks of a page in order, in one namespace."""

    def __init__(self, name):
        self._path = ROOT / f"docs/{name}.md"
        self._names = {}
        self.remaining = [text for language, text in blocks_of(self._path) if language == "python"]

    def run_next(self, **assumed):
        """Defines the names that the next block assumes, runs the block, and returns all names."""
        block = self.remaining.pop(0)
        # The padding makes a traceback show the page's own lines.
        padding = "\n" * self._path.read_text().partition(block)[0].count("\n")
        self._names.update(assumed)
        exec(compile(padding + block, self._path, "exec"), self._names)
        return SimpleNamespace(**self._names)
