"""Reading a sweep file: grids of recipes, games, seeds and overrides."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lightning_atlas.errors import InputError, nearest
from lightning_atlas.recipes.config_files import load_config, place, read_config
from lightning_atlas.recipes.experiment_keys import GAME, SEED, as_word, plain_key
from lightning_atlas.recipes.finding import shipped_folder
from lightning_atlas.recipes.walker import walk

_KEYS = ("recipes", "overlays", "games", "seeds", "overrides", "grids")
_GRID_KEYS = {GAME: "games", SEED: "seeds", "config": "overlays"}
SET_BY_SWEEP = ("run_name", "ckpt_path", "print_config")


@dataclass(frozen=True)
class Grid:
    """Every combination of these is a run. None leaves the game or the seed to the recipe."""

    recipes: tuple[str, ...] = ()
    overlays: tuple[str, ...] = ()
    games: tuple[str | None, ...] = (None,)
    seeds: tuple[int | None, ...] = (None,)
    overrides: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


def shipped_grids() -> dict[str, Path]:
    return {path.name: path for path in sorted(shipped_folder().glob("sweeps/*.yaml"))}


def read_grids(path: Path) -> list[Grid]:
    for keys, node in walk(read_config(path)):
        if "overrides" in keys[:-1] and node.value == "" and node.tag.endswith(":null"):
            raise InputError(f"{place(path, node)} has no value. Give it one, or write null.")
    try:
        return list(_grids(load_config(path), Grid(), path.parent))
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None


def as_seed(value: Any) -> int:
    if not (str(value).isdecimal() and int(value) < 2**32):
        raise InputError(f"a seed cannot be {value!r}. List whole numbers, as in [0, 1, 2].")
    return int(value)


def _grids(content: Any, outer: Grid, folder: Path) -> Iterator[Grid]:
    """The grids that `content` holds. Each takes from `outer` whatever it does not set."""
    if not isinstance(content, dict):
        raise InputError(f"each item of `grids` needs keys such as `recipes:`, not {content!r}.")
    for key in (key for key in content if key not in _KEYS):
        hint = nearest(key, _KEYS) or "Put settings in a recipe, or under `overrides:`."
        raise InputError(f"a grid has no key {key!r}. {hint}")

    def config(name: Any) -> str:
        """A config beside the sweep file comes first, so that the two can move together."""
        is_beside = (folder / str(name)).is_file() and folder != shipped_folder() / "sweeps"
        return str(folder / str(name) if is_beside else name)

    readers: Any = {"recipes": config, "overlays": config, "games": str, "seeds": as_seed}
    axes: dict[str, Any] = {
        key: tuple(map(read, _values(key, content[key])))
        for key, read in readers.items()
        if key in content
    }
    overrides = {**outer.overrides, **dict(_overrides(content.get("overrides") or {}))}
    grid = replace(outer, **axes, overrides=overrides)
    if "grids" in content:
        for inner in _values("grids", content["grids"]):
            yield from _grids(inner, grid, folder)
    elif grid.recipes:
        yield grid
    else:
        raise InputError("a grid has no recipe. Add a line such as `recipes: [dim_ua.yaml]`.")


def _values(key: str, value: Any) -> list[Any]:
    if value in (None, []) and key != "overlays":
        raise InputError(f"`{key}` is empty. List its values, or remove it.")
    return value if isinstance(value, list) else [] if value is None else [value]


def _overrides(content: Any, prefix: str = "") -> Iterator[tuple[str, tuple[str, ...]]]:
    if not isinstance(content, dict):
        raise InputError("`overrides` takes indented lines such as `model.num_charts: [2, 4]`.")
    for name, value in content.items():
        key = plain_key(f"{prefix}.{name}")
        if isinstance(value, dict) and "class_path" not in value:
            yield from _overrides(value, key)
        elif key in _GRID_KEYS:
            raise InputError(f"{key} is no override. List its values under `{_GRID_KEYS[key]}:`.")
        elif key in SET_BY_SWEEP:
            raise InputError(f"{key} cannot be set, since the sweep names and resumes its runs.")
        else:
            yield key, tuple(map(as_word, [None] if value is None else _values(key, value)))
