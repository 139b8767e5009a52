"""Which RAM byte holds which state variable.

`ram_annotations.csv` restates the table of the `atariari` package (Anand, Racah, Ozair, Bengio,
Côté and Hjelm, 2019; MIT licence, see `NOTICE`).
"""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from lightning_atlas.data.atari.emulator import RAM_SIZE, rom_names
from lightning_atlas.data.atari.games import find_game, plain_name
from lightning_atlas.data.recordings.table import clean_text
from lightning_atlas.errors import InputError
from lightning_atlas.storage import UNDECODED, read_small_file

Annotations = str | Path | Mapping[str, Any]

_ANY_GAME = ""
_COLUMNS = ("game", "variable", "address", "categories")
_MAX_TABLE_BYTES = 10_000_000


class Annotation(NamedTuple):
    variable: str
    address: int
    categories: tuple[str, ...]


class _Row(NamedTuple):
    where: str
    game: str
    variable: str
    address: Any
    categories: Any
    """None when the table does not say, which is not the same as no category."""


def game_annotations(game: str, table: Annotations | None = None) -> tuple[str, list[Annotation]]:
    """The plain name of `game` and its variables, from the benchmark's table or from `table`."""
    if table is None:
        shipped = shipped_table()
        name = find_game(game, shipped, f"one of the {len(shipped)} annotated games")
        return name, list(shipped[name])
    name = plain_name(game)
    if name not in shipped_table():
        find_game(game, rom_names(), "one that the emulator has")
    games = read_table(table)
    if _ANY_GAME in games:
        return name, games[_ANY_GAME]
    for other in sorted(games.keys() - shipped_table().keys()):  # A typo would lose its row.
        find_game(other, rom_names(), f"one that the emulator has, but {_source(table)} names it")
    return name, games[find_game(game, games, f"in {_source(table)}")]


@cache
def shipped_table() -> dict[str, list[Annotation]]:
    return read_table(Path(__file__).with_name("ram_annotations.csv"))


def categories_by_variable(
    table: Annotations | None = None, game: str = _ANY_GAME
) -> dict[str, tuple[str, ...]]:
    """The categories of each name in `table`. Where its games disagree, `game` decides."""
    games = shipped_table() if table is None else read_table(table)
    rows = chain(*games.values(), games.get(game, []))
    return {row.variable: row.categories for row in rows}


def read_table(table: Annotations) -> dict[str, list[Annotation]]:
    """Each game's variables. A table that names no game has the one key `""`."""
    if not isinstance(table, str | Path | Mapping):
        raise InputError(f"annotations must be a CSV file or a mapping, but it is {table!r}.")
    rows = list(_mapping_rows(table) if isinstance(table, Mapping) else _csv_rows(Path(table)))
    if not rows:
        raise InputError(f"{_source(table)} lists no variable. Add one.")
    names_games = any(row.game for row in rows)
    games: dict[str, dict[str, Annotation]] = {}
    for row in rows:
        if not row.variable or (names_games and not row.game):
            raise InputError(f"{row.where} names no {'game' if row.variable else 'variable'}.")
        variables = games.setdefault(row.game, {})
        if row.variable in variables:
            raise InputError(f"{row.where} repeats {row.variable!r}. Rename or remove one.")
        variables[row.variable] = Annotation(row.variable, _address(row), _categories(row))
    return {game: list(variables.values()) for game, variables in games.items()}


def _source(table: Annotations) -> str:
    return "annotations" if isinstance(table, Mapping) else str(table)


def _address(row: _Row) -> int:
    text = str(row.address).strip()
    with suppress(ValueError):
        is_hex = text.casefold().startswith("0x")
        address = int(text, 16) if is_hex else float(text.replace(",", "."))
        if address in range(RAM_SIZE):
            return int(address)
    raise InputError(
        f"{row.where} gives {row.variable!r} the address {text!r}. "
        f"Use a whole number from 0 to {RAM_SIZE - 1} (the console's address minus 0x80)."
    )


def _categories(row: _Row) -> tuple[str, ...]:
    if row.categories is None:
        return categories_by_variable().get(row.variable, ())
    names = row.categories if isinstance(row.categories, list | tuple) else [row.categories]
    return tuple(dict.fromkeys(re.findall(r"[^\s,;|]+", " ".join(map(str, names)))))


def _mapping_rows(table: Mapping[str, Any], game: str = _ANY_GAME) -> Iterator[_Row]:
    for name, value in table.items():
        if isinstance(value, Mapping) and "address" not in value and game == _ANY_GAME:
            yield from _mapping_rows(value, plain_name(name))
        else:
            entry = value if isinstance(value, Mapping) else {"address": value}
            yield _Row(
                "annotations", game, str(name), entry.get("address"), entry.get("categories")
            )


def _csv_rows(path: Path) -> Iterator[_Row]:
    text = read_small_file(path.expanduser(), _MAX_TABLE_BYTES, "a table of annotations")
    if UNDECODED in text:
        raise InputError(f"{path.expanduser()} is not Unicode text. Save it as 'CSV UTF-8'.")
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
        rows = ([clean_text(cell) for cell in row] for row in reader)
        try:
            header = next(filter(_is_header, rows), None)  # Title rows may precede the header.
        except csv.Error:
            continue
        if header is not None:
            break
    else:
        raise InputError(
            f"{path} has no header row with the columns 'variable' and 'address'. "
            "Add one; 'game' and 'categories' are optional."
        )
    names = [_column_name(cell) for cell in header]
    if repeated := [name for name in _COLUMNS if names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {repeated[0]!r}. Remove one.")
    try:
        for row in rows:
            where = f"{path}, line {reader.line_num}"
            if any(row[len(names) :]):
                raise InputError(f"{where} has more cells than the header. Quote the categories.")
            if any(row) and not _is_header(row):
                cells = dict.fromkeys(names, "") | dict(zip(names, row, strict=False))
                game = plain_name(cells.get("game", _ANY_GAME))
                yield _Row(
                    where, game, cells["variable"], cells["address"], cells.get("categories")
                )
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num} is not CSV: {error}.") from error


def _column_name(cell: str) -> str:
    return "categories" if cell.casefold() == "category" else cell.casefold()


def _is_header(row: list[str]) -> bool:
    return {"variable", "address"} <= set(map(_column_name, row))
