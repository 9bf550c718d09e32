"""The documentation's pages and code blocks, and a terminal in which to try them."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# A page is named by its path under docs/, as in "guides/trials". "../README" is the front page.
PAGES = {
    os.path.relpath(path, ROOT / "docs").removesuffix(".md"): path
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def blocks_with_languages(page):
    return _BLOCK.findall(PAGES[page].read_text())


def blocks(page):
    """Return a page's code blocks. Unpack them all, so that a new one fails until it is tried."""
    return [text for _, text in blocks_with_languages(page)]


def prose(path):
    """Return a page's text without its code blocks."""
    return _BLOCK.sub("", path.read_text())


class Terminal:
    """Runs commands in a folder, with this environment's `python` and `rungway`."""

    def __init__(self, folder, env):
        self.folder = folder
        self.env = env | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def write(self, name, text):
        (self.folder / name).write_text(text)

    def run(self, *command, code=0, **variables):
        env = self.env | variables
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout

    def shell(self, block, **options):
        return self.run("bash", "-e", "-O", "expand_aliases", "-c", block, **options)

    def python(self, block, **variables):
        self.write("script.py", block)
        return self.run(sys.executable, "script.py", **variables)
