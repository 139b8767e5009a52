"""Running a page's Python blocks, and knowing which pages have a test that does."""

import re
from pathlib import Path

import pytest

from tests.docs import pages


def checks(page):
    """Mark a test as the check of this page's examples. It gets the page, in an empty folder."""
    in_empty_folder = pytest.mark.usefixtures("_in_an_empty_folder")
    return lambda test: in_empty_folder(pytest.mark.parametrize("name", [page])(test))


def checked_pages():
    tests = (path.read_text(encoding="utf-8") for path in Path(__file__).parent.glob("test_*.py"))
    return {page for text in tests for page in re.findall(r'^@checks\("(.+)"\)', text, re.M)}


def run(page, given=None, before=lambda block: None):
    namespace = {"__name__": "page"}
    pages.save_files(page)
    for number, block in enumerate(pages.blocks(page, "python"), 1):
        before(block)
        namespace |= given or {}
        if not pages.file_name(block):
            exec(compile(block, f"{page}, Python block {number}", "exec"), namespace)
    return namespace
