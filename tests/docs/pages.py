"""The code in README.md and in the pages under docs/."""

import re
import shlex
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = {"README.md": ROOT / "README.md"} | {
    path.relative_to(DOCS).as_posix(): path for path in sorted(DOCS.rglob("*.md"))
}

_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_SHELLS = ("", "sh", "bash", "shell")
_SCRIPTS = {
    "scripts/quickstart": ["fit", "--config=dim_ua.yaml"],
    "scripts/benchmark": ["benchmark"],
}


def text(page):
    return PAGES[page].read_text(encoding="utf-8")


def prose(page):
    return _FENCED.sub("", text(page))


def blocks(page, *languages):
    return [dedent(code) for language, code in _FENCED.findall(text(page)) if language in languages]


def links(page):
    """The targets of the inline and reference-style links that stay inside the project."""
    inline = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    references = re.findall(r"^\[[\w-]+\]: (\S+)$", prose(page), re.MULTILINE)
    return [link for link in inline + references if not re.match("https?:", link)]


def file_name(block):
    """A block that starts with a comment such as `# train.py` is a file that the reader saves."""
    match = re.match(r"# ([\w./-]+\.\w+)\n", block)
    return match and match[1]


def save_files(page):
    for block in blocks(page, "python", "yaml", "json"):
        if name := file_name(block):
            Path(name).write_text(block, encoding="utf-8")


def shell_lines(page):
    """The words of each line of the blocks that may hold commands."""
    joined = "\n".join(blocks(page, *_SHELLS)).replace("\\\n", " ")
    ours = r"lightning[-_]atlas |\bpython |\bscripts/"
    lines = [line for line in joined.splitlines() if re.search(ours, line)]
    # What goes before a pipe or a redirection.
    return [shlex.split(re.split(r" [|>]", line)[0], comments=True) for line in lines]


def our_arguments(words):
    """What follows `lightning-atlas`, behind any launcher. None if the line runs something else."""
    for place, word in enumerate(words):
        is_module = word == "lightning_atlas" and words[place - 1] == "-m"
        if is_module or word == "lightning-atlas" or word.endswith("bin/lightning-atlas"):
            return words[place + 1 :]
        if word in _SCRIPTS:
            return [*_SCRIPTS[word], *words[place + 1 :]]
    return None


def commands(page):
    """The arguments of every `lightning-atlas` command, in blocks and in the running text."""
    inline = re.findall(r"`(lightning-atlas [\w-]+ --[^`]+)`", prose(page))
    lines = shell_lines(page) + [shlex.split(command) for command in inline]
    return [arguments for arguments in map(our_arguments, lines) if arguments]
