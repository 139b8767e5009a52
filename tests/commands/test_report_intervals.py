"""What `report` makes for a paper: intervals, paired differences, labels and figure files."""

import csv
import io
from pathlib import Path
from xml.etree import ElementTree

import pytest
from scipy import stats

from lightning_atlas.cli import main
from lightning_atlas.reporting.compare.groups import group_runs
from lightning_atlas.reporting.compare.page import figures_of
from lightning_atlas.reporting.compare.tables import sections_of
from lightning_atlas.runs.finished import find_runs
from tests.reporting.stored_runs import HOSTILE, Page, stored_run

pytestmark = pytest.mark.filterwarnings("always::lightning_atlas.errors.AtlasWarning")


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def printed(*flags, status=0):
        assert main(["report", "runs", *flags]) == status
        out, printed.err = capsys.readouterr()
        return out

    return printed


def add(recipe, game, seed, f1, flags=(), scores=None, **entries):
    def edit(summary):
        summary["metrics"] |= {f"test/{name}": value for name, value in (scores or {}).items()}

    model = {"num_charts": ord(recipe)}
    folder = Path("runs", f"{recipe}{game}{seed}")
    stored_run(folder, seed, game, f1, flags, model, edit, recipe=recipe, **entries)


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def ends(row, prefix=""):
    return float(row[f"{prefix}low"]), float(row[f"{prefix}high"])


def test_differences_pair_runs_by_game_and_seed(report):
    add("a", "pong", 0, 0.2, scores={"untrained/probe/f1": 0.1})
    add("a", "pong", 1, 0.8, scores={"untrained/probe/f1": 0.5})
    add("a", "pong", 2, 0.9), add("a", "hero", 0, 0.5), add("a", "qbert", 0, 0.5)
    add("b", "pong", 1, 0.83, scores={"untrained/probe/f1": 0.4})
    add("b", "pong", 0, 0.21, scores={"untrained/probe/f1": 0.1})
    add("b", "hero", 0, 0.6), add("b", "tennis", 0, 0.9)
    found = rows(report("--metrics=probe/f1", "--against=a", "--differences-csv=-"))
    assert "b on tennis" in report.err
    found = {(row["against"], row["data"]): row for row in found if row["recipe"] == "b"}
    for against, theirs in (("a", [0.2, 0.8]), ("untrained", [0.1, 0.4])):
        expected = stats.ttest_rel([0.21, 0.83], theirs).confidence_interval()
        assert ends(found[against, "pong"]) == pytest.approx(expected)
    assert (found["a", "hero"]["low"], found["a", "hero"]["pairs"]) == ("", "1")
    pooled = found["a", "mean of 2 games"]
    assert float(pooled["difference"]) == pytest.approx((0.02 + 0.1) / 2)
    assert (pooled["pairs"], pooled["resampled"]) == ("3", "games and seeds")
    for flags in ([], ["--wide"]):
        assert "(3 of 4 runs)" in report("--against=a", *flags)


def test_the_two_whitened_probes_are_not_subtracted(report):
    add("a", "pong", 0, 0.2)
    add("b", "pong", 0, 0.3, training={"seed": 0, "is_final": True, "stages": []}, scored_on={})
    found = rows(report("--against=a", "--differences-csv=-"))
    assert [row["metric"] for row in found if row["against"] == "a"] == ["probe/f1"]
    assert "whitened_probe/f1" in report.err


@pytest.mark.parametrize(
    ("runs", "note"),
    [
        ([("pong", 0)], "give no interval"),
        ([("pong", 0), ("pong", 1)], "seeds are resampled"),
        ([("pong", 0), ("hero", 0)], "only games are resampled"),
        ([("pong", 0), ("pong", 1), ("hero", 0)], "games, then their seeds"),
    ],
)
def test_a_table_says_what_was_resampled(report, runs, note):
    for index, (game, seed) in enumerate(runs):
        add("a", game, seed, 0.5 + index / 10)
    text = " ".join(report("--intervals").split())
    assert note in text
    assert ("[" in text) == ("95%" in text) == (len(runs) > 1)
    assert "±" not in text


def test_intervals_only_add_to_the_csv(report):
    add("a", "pong", 0, 0.5), add("a", "pong", 1, 0.6)
    (plain,), (more,) = rows(report("--csv=-")), rows(report("--csv=-", "--intervals"))
    assert plain.items() < more.items()
    assert ends(more, "f1_") == pytest.approx(stats.t.interval(0.95, 1, 0.55, 0.05))
    assert more["published_st_dim_f1_low"] == ""


def test_labels_leave_out_what_all_share_and_can_be_renamed(report):
    shared = ["--config=one.yaml", "--trainer.max_steps=5", "--data.note=two words"]
    add("a", "pong", 0, 0.5, [*shared, "--config=two.yaml", "--model.note=other words"])
    add("b", "pong", 0, 0.6, shared)
    table, _, notes = report("--wide", "--metrics=probe/f1").partition("All runs have")
    assert "a two.yaml model.note=other words  untrained  " in table
    assert "one.yaml" not in table
    assert notes.startswith(" one.yaml data.note=two words trainer.max_steps=5.")
    names = ["--rename", "b", HOSTILE, "--rename", "a two.yaml model.note=other words", "Ours"]
    report(*names, "--against=b", "--metrics=probe/f1", "--html=page.html")
    page = Page(Path("page.html"))
    assert {row[1] for row in page.rows if row[0] == "pong"} == {"Ours", HOSTILE}
    assert f"probe/f1 minus {HOSTILE}" in page.text
    assert report(*names, "--csv=-") == report("--csv=-")
    assert "trainer.max_steps=5" in report("--csv=-")


def test_published_scores_stand_beside_the_f1_by_episode_if_all_runs_have_it(report):
    def with_published():
        tables = report("--wide").split("AtariARI, test split: ")
        (table,) = (table for table in tables if "published/" in table)
        return table

    scores = {"probe/f1_by_episode": 0.55, "untrained/probe/f1_by_episode": 0.45}
    add("a", "pong", 0, 0.5, scores=scores)
    assert with_published().startswith("probe/f1_by_episode\n")
    assert "as probe/f1_by_episode does" in with_published()
    assert "changed since then in: pong." in with_published()
    assert rows(report("--csv=-"))[0]["f1_mean"] == "0.5"
    add("a", "pong", 1, 0.5)
    assert with_published().startswith("probe/f1\n")
    assert "probe/f1 weights frames" in with_published()
    found = [
        (r["f1_by_episode"], r["untrained_f1_by_episode"]) for r in rows(report("--runs-csv=-"))
    ]
    assert found == [("0.55", "0.45"), ("", "")]


def test_figures_draw_the_intervals_of_the_tables(report):
    add("a", "pong", 0, 0.5), add("a", "pong", 1, 0.6)
    (section,) = sections_of(group_runs(find_runs([Path("runs")])), ["probe/f1"], True)
    for (_, figure, _), mean in zip(
        figures_of(section, ["probe/f1"]), (0.55, 0.55 - 0.4037), strict=True
    ):
        (bar,) = figure.axes[0].containers[0].lines[2][0].get_segments()
        assert tuple(bar[:, 0]) == pytest.approx(stats.t.interval(0.95, 1, mean, 0.05))


def test_figures_are_saved_as_pdf_or_svg(report):
    add("a", "pong", 0, 0.5)
    report("--metrics=probe/f1", "--figures=out")
    pdf = Path("out/atariari-test-split-probe-f1.pdf").read_bytes()
    assert pdf.startswith(b"%PDF")
    assert b"/Type3" not in pdf
    report("--metrics=probe/f1", "--figures=out", "--figure-format=svg")
    assert ElementTree.parse("out/atariari-test-split-probe-f1.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--against c", "The rows are 'a', 'b'"),
        ("--rename c d", "no row is called 'c'"),
        ("--rename a b", "Two rows would be called 'b'"),
        ("--figures figure.pdf", "takes a folder"),
        ("--figure-format svg", "Add --figures"),
        ("--metrics majority/f1 --differences-csv d.csv", "no differences"),
    ],
)
def test_bad_arguments_are_refused(report, flags, message):
    add("a", "pong", 0, 0.5), add("b", "pong", 0, 0.6)
    report(*flags.split(), status=2)
    assert message in report.err
