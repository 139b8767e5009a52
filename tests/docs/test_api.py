"""The API pages list what the packages export, under public paths."""

import re
from importlib import import_module

import pytest

from tests.docs import pages

PACKAGES = ("methods", "data", "callbacks", "losses", "networks", "spectral", "estimators")


def listed_names(page):
    """The page's plain lists, as `{module: names}`."""
    lists = re.findall(r"^- `([\w.]+)`: (.+)", pages.text(page), re.MULTILINE)
    return {module: set(re.findall(r"`(\w+)`", names)) for module, names in lists}


@pytest.mark.parametrize("package", PACKAGES)
def test_the_page_lists_every_export(package):
    module = import_module(f"lightning_atlas.{package}")
    listed = listed_names(f"api/{package}.md")[module.__name__]
    assert listed == set(module.__all__)


@pytest.mark.parametrize("page", [page for page in pages.PAGES if page.startswith("api/")])
def test_every_listed_name_exists_and_is_rendered(page):
    rendered = re.findall(r"^::: (\S+)", pages.text(page), re.MULTILINE)
    for module, names in listed_names(page).items():
        for name in names:
            assert hasattr(import_module(module), name), name
            assert module in rendered or f"{module}.{name}" in rendered, name
