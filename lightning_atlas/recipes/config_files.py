"""Reading and checking one YAML file."""

from pathlib import Path
from typing import Any

import yaml

from lightning_atlas.errors import InputError
from lightning_atlas.recipes.walker import Setting, walk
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
    # Text from a web page has no-break spaces, and YAML refuses a tab at the end of a line.
    text = read_small_file(path, MAX_BYTES, "a config").replace("\N{NO-BREAK SPACE}", " ")
    text = "\n".join(line.rstrip() for line in text.splitlines())
    try:
        document = yaml.compose(text, yaml.SafeLoader)
        if not isinstance(document, yaml.MappingNode):
            raise InputError(f"{path} holds no settings. A config has lines such as `trainer:`.")
        for count, setting in enumerate(walk(document)):
            if count > MAX_VALUES or len(setting.path) > MAX_DEPTH:
                raise InputError(f"{path} has too many values or levels for a config.")
            _check_node(path, setting)
        yaml.safe_load(text)  # Unlike `compose`, loading refuses an unknown tag.
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"{path}, line {number} is not valid YAML: {error.problem}. Indent with spaces, put a "
            "space after each colon, and put Windows paths in single quotes."
        ) from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not a config. Give a YAML file, as UTF-8.") from error
    except (ValueError, LookupError, AttributeError) as error:  # As for the date 2024-13-45.
        raise InputError(f"{path} has a value that YAML misreads ({error}). Quote it.") from error
    return document


def place(path: Path, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


def _check_node(path: Path, setting: Setting) -> None:
    node = setting.value
    if isinstance(node, yaml.ScalarNode) and UNDECODED in setting.key + node.value:
        raise InputError(f"{place(path, node)} is not UTF-8 text. Save the file as UTF-8.")
    seen = set()
    for name, _ in node.value if isinstance(node, yaml.MappingNode) else ():
        if not isinstance(name, yaml.ScalarNode) or not name.tag.endswith((":str", ":merge")):
            raise InputError(f"{place(path, name)}: a key must be a name. Put it in quotes.")
        if name.value in seen:  # YAML would drop the first one, silently.
            raise InputError(f"{place(path, name)} repeats {name.value!r}. Join the two.")
        seen.add(name.value)
