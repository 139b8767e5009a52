"""Which RAM byte holds which state variable.

`ram_annotations.csv` restates the table of the `atariari` package (Anand, Racah, Ozair, Bengio,
Côté and Hjelm, 2019; MIT licence, see `NOTICE`).
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from lightning_atlas.data.atari.emulator import RAM_SIZE, rom_names
from lightning_atlas.data.atari.games import find_game, plain_name
from lightning_atlas.data.recordings.formats.text import read_table
from lightning_atlas.errors import InputError
from lightning_atlas.storage import read_small_file

Annotations = str | Path | Mapping[str, Any]

_ANY_GAME = ""
_MAX_TABLE_BYTES = 10_000_000


class Annotation(NamedTuple):
    variable: str
    address: int
    categories: tuple[str, ...]


def game_annotations(game: str, table: Annotations | None = None) -> tuple[str, list[Annotation]]:
    """The plain name of `game` and its variables, from the benchmark's table or from `table`."""
    games = shipped_table() if table is None else read_annotations(table)
    if _ANY_GAME in games:
        return find_game(game, rom_names(), "one that the emulator has"), games[_ANY_GAME]
    among = f"one of the {len(games)} annotated games" if table is None else f"in {_source(table)}"
    for other in sorted(games.keys() - shipped_table().keys()):  # A typo would lose its row.
        find_game(other, rom_names(), f"one that the emulator has, but it is {among}")
    name = find_game(game, games, among)
    return name, games[name]


@cache
def shipped_table() -> dict[str, list[Annotation]]:
    return read_annotations(Path(__file__).with_name("ram_annotations.csv"))


def categories_by_variable(
    table: Annotations | None = None, game: str = _ANY_GAME
) -> dict[str, tuple[str, ...]]:
    """The categories of each name in `table`. Where its games disagree, `game` decides."""
    games = shipped_table() if table is None else read_annotations(table)
    return {row.variable: row.categories for row in chain(*games.values(), games.get(game, []))}


def read_annotations(table: Annotations) -> dict[str, list[Annotation]]:
    """Each game's variables. A table that names no game has the one key `""`."""
    if not isinstance(table, str | Path | Mapping):
        raise InputError(f"annotations must be a CSV file or a mapping, but it is {table!r}.")
    rows = list(_mapping_rows(table) if isinstance(table, Mapping) else _csv_rows(Path(table)))
    if not rows:
        raise InputError(f"{_source(table)} lists no variable. Add one.")
    names_games = any(row.get("game") for _, row in rows)
    games: dict[str, list[Annotation]] = {}
    for where, row in rows:
        game, variable = plain_name(row.get("game", _ANY_GAME)), row["variable"]
        if not variable or (names_games and not game):
            raise InputError(f"{where} names no {'game' if variable else 'variable'}.")
        if any(variable == known.variable for known in games.setdefault(game, [])):
            raise InputError(f"{where} repeats {variable!r}. Rename or remove one.")
        games[game].append(Annotation(variable, _address(where, row), _categories(row)))
    return games


def _source(table: Annotations) -> str:
    return "annotations" if isinstance(table, Mapping) else str(table)


def _address(where: str, row: Mapping[str, Any]) -> int:
    text = str(row["address"]).strip()
    with suppress(ValueError):
        address = int(text, 16) if text.lower().startswith("0x") else float(text.replace(",", "."))
        if address in range(RAM_SIZE):
            return int(address)
    raise InputError(
        f"{where} gives {row['variable']!r} the address {text!r}. "
        f"Use a whole number from 0 to {RAM_SIZE - 1} (the console's address minus 0x80)."
    )


def _categories(row: Mapping[str, Any]) -> tuple[str, ...]:
    if (names := row.get("categories", row.get("category"))) is None:
        return categories_by_variable().get(row["variable"], ())
    text = " ".join(map(str, names)) if isinstance(names, list | tuple) else str(names)
    return tuple(dict.fromkeys(re.findall(r"[^\s,;|]+", text)))


def _mapping_rows(table: Mapping[str, Any], game: str = _ANY_GAME) -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        entry = dict(value) if isinstance(value, Mapping) else {"address": value}
        if "address" not in entry and game == _ANY_GAME:
            yield from _mapping_rows(entry, name)
        else:
            yield "annotations", {"address": None} | entry | {"game": game, "variable": str(name)}


def _csv_rows(path: Path) -> Iterator[tuple[str, Any]]:
    read_small_file(path.expanduser(), _MAX_TABLE_BYTES, "an annotation table")
    table = read_table(path.expanduser(), as_text=True).rename(columns=str.casefold)
    if not {"variable", "address"} <= set(table) or table.columns.has_duplicates:
        raise InputError(
            f"{path} needs a header row that has 'variable' and 'address', and no name twice. "
            "The columns 'game' and 'categories' are optional."
        )
    for line, row in table.dropna(how="all").fillna("").to_dict("index").items():
        yield f"{path}, line {line}", row
