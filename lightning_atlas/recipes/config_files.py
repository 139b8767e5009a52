"""Reading and checking one YAML file, whatever its encoding and line endings."""

from pathlib import Path
from typing import Any

import yaml

from lightning_atlas.errors import InputError
from lightning_atlas.recipes.walker import walk
from lightning_atlas.storage import UNDECODED, read_small_file

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 32


def load_config(path: Path) -> dict[str, Any]:
    """A config's settings, as plain data."""
    return yaml.safe_load(config_text(path))


def config_text(path: Path) -> str:
    """A config's text, checked to be a YAML mapping, without its comments."""
    return yaml.serialize(read_config(path), allow_unicode=True)


def read_config(path: Path) -> yaml.MappingNode:
    """The file's YAML nodes, with line numbers. The file may be UTF-8 or UTF-16, as YAML allows."""
    text = _read_text(path)
    try:
        document = yaml.compose(text, yaml.SafeLoader)
        if not isinstance(document, yaml.MappingNode):
            raise InputError(f"{path} holds no settings. A config has lines such as `trainer:`.")
        for count, setting in enumerate(walk(document)):
            if len(setting.path) > MAX_DEPTH:
                raise RecursionError
            if count > MAX_VALUES:
                raise InputError(f"{path} has over {MAX_VALUES:,} values, too many for a config.")
            _check_node(path, setting.key, setting.value)
        yaml.safe_load(text)  # Unlike `compose`, loading refuses an unknown tag.
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        raise InputError(_syntax_error(path, text, error)) from error
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not a text file. Give a YAML file, as UTF-8.") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested over {MAX_DEPTH} levels deep.") from error
    except (ValueError, LookupError, AttributeError) as error:  # As for the date 2024-13-45.
        raise InputError(f"{path} has a value that YAML misreads ({error}). Quote it.") from error
    return document


def place(path: Path, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


def _read_text(path: Path) -> str:
    text = read_small_file(path, MAX_BYTES, "a config")
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # Common in text copied from a web page.
    return "\n".join(line.rstrip() for line in text.splitlines()) + "\n"


def _check_node(path: Path, key: str, node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode) and UNDECODED in key + node.value:
        raise InputError(f"{place(path, node)} is not UTF-8 text. Save the file as UTF-8.")
    if not isinstance(node, yaml.MappingNode):
        return
    seen: dict[str, yaml.Node] = {}
    for name, _ in node.value:
        if not isinstance(name, yaml.ScalarNode) or not name.tag.endswith((":str", ":merge")):
            raise InputError(f"{place(path, name)}: a key must be a name. Put it in quotes.")
        first = seen.setdefault(name.value, name)
        if first is not name:  # YAML would drop the first one, silently.
            raise InputError(
                f"{place(path, name)} repeats {name.value!r} of line {first.start_mark.line + 1}. "
                "Join the two."
            )


def _syntax_error(path: Path, text: str, error: yaml.MarkedYAMLError) -> str:
    lines = text.splitlines()
    number = min(error.problem_mark.line + 1 if error.problem_mark else 1, len(lines))
    start = f"{path}, line {number}"
    if "\t" in lines[number - 1]:
        return f"{start} has a tab, which YAML does not allow there. Use spaces."
    cure = "Check the indentation, and put a space after each colon."
    if "\\" in lines[number - 1]:
        cure = "Put Windows paths in single quotes."
    return f"{start} is not valid YAML: {error.problem}. {cure}"
