"""What `report` makes for a paper: intervals, paired differences, labels and figure files."""

import csv
import io
from pathlib import Path
from xml.etree import ElementTree

import pytest
from scipy import stats

from lightning_atlas.cli import main
from lightning_atlas.reporting.compare.figures import figures_of
from lightning_atlas.reporting.compare.groups import group_runs
from lightning_atlas.reporting.compare.runs import find_runs
from lightning_atlas.reporting.compare.sections import sections_of
from lightning_atlas.reporting.style import as_tick
from lightning_atlas.results import RANDOM_WEIGHTS, Score
from lightning_atlas.runs.provenance import Stage, Training
from lightning_atlas.runs.record_files import load_record, save_record
from tests.reporting.stored_runs import HOSTILE, Page, record_of, stored_run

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


def keep(name, score, **fields):
    record = record_of({"probe/f1": score, "other/f1": Score(0.3, "", True, 1)}, **fields)
    save_record(record, Path("runs", name))


def test_runs_of_an_older_release_get_their_own_row(report):
    add("a", "pong", 0, 0.2)
    old = load_record(Path("runs/apong0"))
    assert [row["overrides"] for row in rows(report("--csv=-"))] == [""]
    for stage in (old.scored_on, *old.training.stages):
        del stage.settings["scored_by"]
    old.seed = old.training.seed = 1
    save_record(old, Path("runs/new"))
    found = {(row["overrides"], row["seeds"]) for row in rows(report("--csv=-"))}
    assert found == {("", "1"), ("scored_by=first_release", "0")}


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


def test_labels_leave_out_what_all_share_and_can_be_renamed(report):
    shared = ["--config=one.yaml", "--trainer.max_steps=5", "--data.note=two words"]
    add("a", "pong", 0, 0.5, [*shared, "--config=two.yaml", "--model.note=other words"])
    add("b", "pong", 0, 0.6, shared)
    table, _, notes = report("--wide", "--metrics=probe/f1").partition("All runs have")
    assert "a two.yaml model.note=other words  random weights  " in table
    assert "one.yaml" not in table
    assert notes.startswith(" one.yaml data.note=two words trainer.max_steps=5.")
    names = ["--rename", "b", HOSTILE, "--rename", "a two.yaml model.note=other words", "Ours"]
    report(*names, "--against=b", "--metrics=probe/f1", "--html=page.html")
    page = Page(Path("page.html"))
    assert {row[1] for row in page.rows if row[0] == "pong"} == {"Ours", HOSTILE}
    assert f"probe/f1 minus {HOSTILE}" in page.text
    assert report(*names, "--csv=-") == report("--csv=-")
    assert "trainer.max_steps=5" in report("--csv=-")


def test_a_published_score_stands_only_beside_scores_that_follow_its_protocol(report):
    full, capped = (Score(0.5, "", True, 0, follows_benchmark=flag) for flag in (True, False))
    keep("full", full)
    for flags in ([], ["--wide"]):
        (table,) = (t for t in report(*flags).split("Arcade, test split") if "published" in t)
        header, row = table.splitlines()[2:4]
        assert (header.split(), row.split()[-2:]) == (
            ["game", "mine", "published", "ST-DIM"],
            ["0.500", "0.81"],
        )
    assert rows(report("--csv=-"))[0]["published_mean"] == "0.81"
    keep("capped", capped, recipe="quick")
    for flags in ([], ["--wide"], ["--csv=-"], ["--latex=-"]):
        assert "published" not in report(*flags)


def test_a_model_of_another_task_has_no_published_score(report):
    score = Score(0.5, "", True, 0, follows_benchmark=True)
    keep("own", score), keep("other", score, trained_on="boxing")
    found = [(row["overrides"], row["published_mean"]) for row in rows(report("--csv=-"))]
    assert found == [("", "0.81"), ("trained_on=boxing", "")]


def test_cells_say_what_the_control_has_and_what_was_refitted(report):
    keep("a", Score(0.5, "", True, 0, control=0.25))
    text = report()
    assert "probe/f1  starting weights" in text
    assert "Held out: episodes." in text
    refit = Score(0.9, "", True, 0, control=0.75, origin="refitted")
    keep("b", refit, trained_on="boxing", control=RANDOM_WEIGHTS)
    for flags in ([], ["--wide"]):
        text = report(*flags)
        for part in ("0.250 (starting weights)", "0.900 (refitted)", "0.750 (random weights)"):
            assert part in text
    for export in ("--csv=-", "--runs-csv=-"):
        found = [(row["control"], row["origins"]) for row in rows(report(export))]
        assert found == [("starting weights", ""), ("random weights", "f1: refitted")]


def test_the_modules_own_score_and_the_probes_get_a_column_each(report):
    scores = {"probe/accuracy": Score(0.25, headline=0), "accuracy": Score(0.5, headline=1)}
    save_record(record_of(scores), Path("runs/a"))
    for export, end in (("--csv=-", "_mean"), ("--runs-csv=-", "")):
        (row,) = rows(report(export))
        assert (row[f"accuracy{end}"], row[f"module_accuracy{end}"]) == ("0.25", "0.5")


def test_figures_draw_the_intervals_of_the_tables(report):
    add("a", "pong", 0, 0.5), add("a", "pong", 1, 0.6)
    (section,) = sections_of(group_runs(find_runs([Path("runs")])), ["probe/f1"], True)
    for (_, figure, _), mean in zip(figures_of(section), (0.55, 0.55 - 0.4037), strict=True):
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


def test_runs_are_paired_within_their_environment(report):
    for recipe, gain in (("a", 0.25), ("b", 0)):
        for env, r2 in (("Pendulum-v1", 0.5), ("CartPole-v1", 0.125)):
            stage = Stage("Trajectory", None, {"data.env": env, "model": recipe})
            facts = {"scored_on": stage, "training": Training(3, True, [stage]), "benchmark": None}
            scores = {"r2": Score(r2 + gain, higher_is_better=True, headline=1)}
            record = record_of(scores, recipe=recipe, overrides=[f"data.env={env}"], **facts)
            save_record(record, Path("runs", recipe + env))
    text = report("--against", "b", "--differences-csv", "-")
    found = [(row["data"], row["difference"]) for row in csv.DictReader(io.StringIO(text))]
    assert found == [("CartPole-v1", "0.25"), ("Pendulum-v1", "0.25")]


def test_means_over_different_games_are_not_passed_off_as_comparable(report):
    add("a", "pong", 0, 0.8), add("a", "hero", 0, 0.3)
    add("b", "pong", 0, 0.7), add("b", "freeway", 0, 0.9)
    assert "The means cover different games" in report()
    add("a", "freeway", 0, 0.9), add("b", "hero", 0, 0.3)
    assert "The means cover" not in report()


def test_long_labels_of_a_figure_keep_what_tells_them_apart(report):
    for recipe, rate in (("a", 0.01), ("b", 0.001)):
        flags = [f"--data.{'x' * 60}=0", f"--model.lr={rate}", f"--trainer.{'y' * 60}=1"]
        add(recipe, "pong", 0, 0.5, flags)
    add("c", "pong", 0, 0.5)
    (section,) = sections_of(group_runs(find_runs([Path("runs")])), ["probe/f1"])
    first, second, _ = next(figures_of(section))[1].axes[0].get_yticklabels()
    assert "model.lr=0.01" in first.get_text()
    assert "model.lr=0.001" in second.get_text()
    left, right = (f"joint_angular_velocity_ankle_{side}" for side in ("left", "right"))
    assert as_tick(left) != as_tick(right)
