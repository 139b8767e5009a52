from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_atlas.data.atari.annotations import game_annotations, read_annotations, shipped_table
from lightning_atlas.data.atari.emulator import rom_names
from lightning_atlas.data.atari.published import published_f1
from lightning_atlas.errors import InputError

CLEAN = "variable,address,categories\nball_x,49,small_object\nspeed,7,agent misc\n"
ROWS = [("ball_x", 49, ("small_object",)), ("speed", 7, ("agent", "misc"))]


@pytest.mark.parametrize(
    "spelling",
    [
        "MsPacman",
        "ms_pacman",
        " Ms. Pac-Man",
        "ALE/MsPacman-v5",
        "ALE/MsPacman-ram-v5",
        "MsPacmanNoFrameskip-v4",
        "MsPacmanDeterministic-v0",
    ],
)
def test_spellings_name_one_game(spelling):
    assert game_annotations(spelling)[0] == "mspacman"


def test_a_wrong_game_gets_the_nearest():
    assert game_annotations("Montezuma's Revenge")[0] == "montezumarevenge"
    with pytest.raises(InputError, match=r"'Brekout-v4'.*Did you mean 'breakout'"):
        game_annotations("Brekout-v4")


def test_every_annotated_game_has_a_rom_and_22_have_published_scores():
    assert len(shipped_table()) == 24
    assert set(shipped_table()) <= set(rom_names())
    assert {game for game in shipped_table() if not published_f1(game)} == {"battlezone", "skiing"}
    assert published_f1("ALE/Pong-v5")["st_dim"] == 0.81


def test_the_table_is_atariaris():
    addresses = pytest.importorskip("atariari.benchmark.ram_annotations").atari_dict
    categories = pytest.importorskip("atariari.benchmark.categorization").summary_key_dict
    names = {
        "agent_localization": "agent",
        "small_object_localization": "small_object",
        "other_localization": "other_object",
        "score_clock_lives_display": "score_clock_lives",
        "misc_keys": "misc",
    }
    ours = shipped_table()
    assert {game: {row[0]: row[1] for row in ours[game]} for game in ours} == addresses
    for row in (row for rows in ours.values() for row in rows):
        theirs = {names[name] for name, keys in categories.items() if row.variable in keys}
        assert set(row.categories) == theirs


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        ("sep=;\n" + CLEAN.replace(",", ";") + ";;\n").encode(),
        b'My table,,,\n\nAddress,Note, Variable ,Category\n0x31,"a, b",ball_x,small_object\n'
        b'7.0,,speed,"agent, misc"',
        b"game,variable,address,categories\nPong,ball_x,49,small_object\nBoxing,clock,17,\n"
        b"ALE/Pong-v5,speed,7,agent misc\n",
    ],
)
def test_tables_saved_in_any_way_read_alike(tmp_path, content):
    (tmp_path / "table.csv").write_bytes(content)
    assert game_annotations("Pong", tmp_path / "table.csv") == ("pong", ROWS)


def test_mappings_take_the_benchmarks_categories_unless_they_give_their_own():
    table = {"ball_x": 49, "speed": {"address": 7, "categories": ["agent", "misc"]}}
    assert game_annotations("Pong", table) == ("pong", ROWS)
    assert game_annotations("Pong", {"Pong": table, "Boxing": {"clock": 17}}) == ("pong", ROWS)
    assert game_annotations("ALE/KungFuMaster-v5", table) == ("kungfumaster", ROWS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"variable,address\n", "no rows"),
        (b"variable,address\nx,128\n", r"line 2 gives 'x' the address '128'.*0 to 127"),
        (b"variable,address\nx,1.5\n", "address '1.5'"),
        (b"variable,address\nx,\ny,1\n", "address ''"),
        (b"variable,address\n,1\n", "line 2 names no variable"),
        (b"variable,address\nx,1\nx,2\n", "line 3 repeats 'x'"),
        (b"variable,address,address\nx,1,2\n", "no name twice"),
        (b"variable,address,categories\nx,1,agent,misc\n", "has 4 cell"),
        (b'variable,address\n"x,1\n', "stray quote"),
        (b"game,variable,address\nBoxing,x,1\n", "'Pong' is not in"),
        (b"game,variable,address\nPong,x,1\n,y,2\n", "line 3 names no game"),
        (b"game,variable,address\nPong,x,1\nPnog,y,2\n", "'pnog'.*Did you mean 'pong'"),
        (b"name,byte\nx,1\n", "needs a header row"),
    ],
)
def test_bad_tables_are_refused_by_name(tmp_path, content, message):
    (tmp_path / "table.csv").write_bytes(content)
    with pytest.raises(InputError, match=message) as refusal:
        game_annotations("Pong", tmp_path / "table.csv")
    assert "table.csv" in str(refusal.value)


@given(st.integers(0, len(CLEAN)), st.integers(0, 4), st.binary(max_size=6))
def test_a_mangled_table_is_read_or_refused(tmp_path_factory, position, cut, noise):
    path = tmp_path_factory.getbasetemp() / "mangled.csv"
    path.write_bytes(CLEAN[:position].encode() + noise + CLEAN[position + cut :].encode())
    with suppress(InputError):
        assert all(
            0 <= row.address < 128 for rows in read_annotations(path).values() for row in rows
        )


def test_a_table_over_the_limit_is_refused(tmp_path):
    (tmp_path / "table.csv").write_text("variable,address\n" + "x" * 10**7 + ",1\n")
    with pytest.raises(InputError, match="too large for an annotation table"):
        game_annotations("Pong", tmp_path / "table.csv")
