import csv
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lightning_atlas.cli import main
from lightning_atlas.results import Score
from lightning_atlas.runs.record_files import load_record, save_record
from tests.reporting.stored_runs import HOSTILE, Page, record_of, stored_run

pytestmark = pytest.mark.filterwarnings("always::lightning_atlas.errors.AtlasWarning")
RUNS = Path("runs")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rows(capsys):
    def read(export="--csv", *flags):
        assert main(["report", "runs", *flags, export, "-"]) == 0
        printed = capsys.readouterr()
        read.warnings = printed.err
        return list(csv.DictReader(io.StringIO(printed.out)))

    return read


def test_means_and_spreads_are_numpys(rows):
    scores = np.random.default_rng(0).uniform(size=(2, 2, 3))  # Recipe, game, seed.
    for (recipe, game, seed), f1 in np.ndenumerate(scores):
        stored_run(
            RUNS / f"deeper{game}" / f"{recipe}{seed}",
            seed,
            ["boxing", "pong"][game],
            float(f1),
            model={"num_charts": 2 + recipe},
            recipe="ab"[recipe],
        )
    found = {(row["recipe"], row["data"]): row for row in rows()}
    assert len(found) == 6
    for recipe, own in zip("ab", scores, strict=True):
        expected = {"boxing": own[0], "pong": own[1], "mean of 2 games": own.mean(0)}
        for data, values in expected.items():
            row = found[recipe, data]
            assert float(row["f1_mean"]) == pytest.approx(values.mean())
            assert float(row["f1_std"]) == pytest.approx(values.std(ddof=1))
            assert float(row["untrained_f1_mean"]) == pytest.approx(0.4037)
            assert (row["seeds"], row["steps"], row["batch_size"]) == ("0 1 2", "800.0", "64")


def test_games_weigh_the_same_however_many_seeds_they_have(rows):
    for name, (seed, game, f1) in enumerate([(0, "pong", 0.1), (1, "pong", 0.3), (0, "hero", 0.8)]):
        stored_run(RUNS / str(name), seed, game, f1)
    hero, _, pooled = rows()
    assert float(pooled["f1_mean"]) == pytest.approx(0.5)
    assert hero["f1_std"] == pooled["f1_std"] == ""


@pytest.mark.parametrize(
    ("flags", "overrides"),
    [
        ("--data.game Pong --data.init_args.game=Pong --data.seed 0", ""),
        ("--data.data_dir d --trainer.default_root_dir=r --run_name n --ckpt_path c", ""),
        ("--config wandb.yaml --trainer.logger.project p --trainer.log_every_n_steps 1", ""),
        ("--trainer.callbacks+ LearningRateMonitor --trainer.enable_progress_bar false", ""),
        ('--data {"init_args":{"game":"Pong","batch_size":8}}', "data.batch_size=8"),
        ("--trainer.max_steps 5 --trainer.max_steps -1", "trainer.max_steps=-1"),
        ("--model.init_args.chart_dim=8 -c paper/atari.yaml", "paper/atari.yaml model.chart_dim=8"),
        ("--config gone.yaml", "gone.yaml"),
    ],
)
def test_only_what_changes_the_experiment_is_an_override(rows, flags, overrides):
    stored_run(RUNS / "a", seed=3, flags=flags.split())
    (row,) = rows("--runs-csv")
    assert (
        row.items()
        >= {
            "recipe": "dim_ua",
            "overrides": overrides,
            "game": "pong",
            "seed": "3",
            "steps": "800",
            "f1": "0.6657",
            "accuracy": "0.6861",
            "untrained_f1": "0.4037",
            "whitened_f1": "0.7933",
            "untrained_whitened_f1": "0.8155",
            "majority_f1": "0.1174",
        }.items()
    )


def test_a_resumed_run_keeps_its_overrides(rows):
    stored_run(RUNS / "a", earlier_commands=["lightning-atlas fit -c dim_ua --model.chart_dim 8"])
    assert rows()[0]["overrides"] == "model.chart_dim=8"


def test_the_config_decides_what_is_a_repeat_and_not_the_command(rows):
    stored_run(RUNS / "plain", 0)
    stored_run(RUNS / "said_again", 1, flags=["--model.num_charts=4"])
    stored_run(RUNS / "edited_recipe", 2, model={"num_charts": 16})
    stored_run(RUNS / "ddp", 3, edit=lambda summary: summary["hardware"].update(processes=2))
    assert [(row["overrides"], row["seeds"]) for row in rows()] == [
        ("model.num_charts=4", "0 1"),
        ("model.num_charts=16", "2"),
        ("processes=2", "3"),
    ]


def test_a_released_run_that_was_resumed_on_another_game_has_its_own_row(rows):
    stored_run(RUNS / "own", f1=0.9)
    stored_run(
        RUNS / "boxing", f1=0.2, notes=["After step 800: data.game = PONG in place of Boxing."]
    )
    assert [(row["data"], row["overrides"], row["f1_mean"]) for row in rows()] == [
        ("pong", "", "0.9"),
        ("pong", "trained_on=boxing", "0.2"),
    ]


def test_other_data_is_never_taken_for_a_repeat(rows):
    for name, setting in enumerate(["k: 10", "k: 50", "path: a.csv", "path: b.csv"]):
        folder = stored_run(RUNS / str(name), game="", data_module="MNISTDataModule")
        data = f"{{class_path: MNISTDataModule, init_args: {{{setting}}}}}"
        (folder / "config.yaml").write_text(f"seed_everything: 0\ndata: {data}")
    assert [row["data"] for row in rows()] == ["MNIST k=10", "MNIST k=50", "a.csv", "b.csv"]


def test_a_seed_counts_once_and_what_is_left_out_is_named(rows):
    os.utime(stored_run(RUNS / "older", f1=0.1) / "summary.json", (0, 0))
    stored_run(RUNS / "newer", f1=0.2)
    (stored_run(RUNS / "killed", 1) / "summary.json").unlink()
    (RUNS / "circle").symlink_to(".")
    (row,) = rows("--csv", "runs/newer")
    assert (row["f1_mean"], row["runs"]) == ("0.2", "1")
    assert "older" in rows.warnings
    assert "killed" in rows.warnings


def test_a_folder_that_cannot_be_opened_is_named(rows, monkeypatch):
    def scandir(path, listing=os.scandir):  # Whoever runs the tests may read everything.
        if str(path).endswith("private"):
            raise PermissionError(13, "Permission denied", path)
        return listing(path)

    stored_run(RUNS / "open", 0)
    stored_run(RUNS / "private", 1)
    monkeypatch.setattr(os, "scandir", scandir)
    assert rows("--csv")[0]["runs"] == "1"
    assert "private: Permission denied. Its runs are left out." in rows.warnings


def test_a_mean_says_when_it_lacks_runs(capsys):
    stored_run(RUNS / "a", 0, f1=0.2)
    stored_run(RUNS / "b", 1, f1=0.4, warnings=["Not to be trusted."])
    stored_run(RUNS / "c", 2, edit=lambda summary: summary["metrics"].pop("test/probe/f1"))
    assert main(["report", "runs", "--digits", "2"]) == 0
    header, row = capsys.readouterr().out.splitlines()[2:4]
    assert "0.30 ± 0.14 (2 of 3 runs)" in row
    assert (header.split()[-1], row.split()[-1]) == ("warned", "1")


def test_chosen_metrics_bring_their_controls(rows):
    stored_run(RUNS / "a")
    (row,) = rows("--csv", "--metrics", "test/loss,atlas/*entropy", "probe/f1/agent")
    assert [name.removesuffix("_mean") for name in row if name.endswith("_mean")] == [
        *("loss", "atlas_entropy", "untrained_atlas_entropy", "f1_agent", "untrained_f1_agent")
    ]


def test_the_wide_table_has_games_down_and_recipes_across(capsys):
    for name, (game, charts, f1) in enumerate(
        [("pong", 4, 0.1), ("pong", 16, 0.2), ("hero", 4, 0.5)]
    ):
        flags, model = [f"--model.num_charts={charts}"], {"num_charts": charts}
        stored_run(RUNS / str(name), 0, game, f1, flags, model)
    assert main(["report", "runs", "--wide", "--metrics", "probe/f1", "--markdown", "-"]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    assert header[1::2] == ["dim_ua model.num_charts=4", "dim_ua model.num_charts=16"]
    assert rows == [
        ["hero", "0.500", "0.404", "–", "–"],
        ["pong", "0.100", "0.404", "0.200", "0.404"],
        ["mean of 2 games", "0.300", "0.404", "–", "–"],
    ]


def test_every_export_keeps_a_users_text_and_needs_no_torch():
    folder = stored_run(RUNS / "a #1", recipe=f"={HOSTILE}", warnings=[HOSTILE])
    (folder / "report.html").touch()
    exports = [f"--{kind}=out/{kind}" for kind in ("csv", "runs-csv", "markdown", "latex", "html")]
    program = (
        "import sys; from lightning_atlas.cli import main; status = main(sys.argv[1:]); "
        "sys.exit(status or 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", program, "report", "runs", "--metrics=probe/f1", *exports]
    ascii_terminal = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, capture_output=True, text=True, env=ascii_terminal, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    page = Page(Path("out/html"))
    assert page.row("pong")[1] == f"={HOSTILE}"
    assert "script" not in page.tags
    assert [a for a in page.addresses if not a.startswith("data:")] == [
        "../runs/a%20%231/report.html"
    ]
    for kind in ("csv", "runs-csv"):
        (row,) = csv.DictReader(Path("out", kind).read_text(encoding="utf-8").splitlines())
        assert row["recipe"] == f"'={HOSTILE}"
    assert r"\<script\>" in Path("out/markdown").read_text(encoding="utf-8")
    assert r"\textless{}script" in Path("out/latex").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere", "There is no folder nowhere"),
        ("empty", "There is no run in empty"),
        ("runs --metrics probe/f2", "Did you mean 'probe/f1'"),
        ("runs --metrics val/probe/f1", "Did you mean 'probe/f1'"),
        ("runs --csv runs", "is a folder"),
        ("runs --csv t --latex ./t", "Two exports"),
        ("runs --csv runs/a/metrics.csv", "belongs to a run"),
    ],
)
def test_bad_arguments_are_refused(capsys, arguments, message):
    stored_run(RUNS / "a")
    Path("empty").mkdir()
    assert main(["report", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("summary.json", '{"format": 1, "metr', "is damaged"),
        ("summary.json", '{"format": 1}', "is damaged"),
        ("summary.json", '{"format": 99}', "Upgrade"),
        ("summary.json", "[]", "is damaged"),
        ("config.yaml", "a: [", "missing or damaged"),
    ],
)
def test_a_damaged_run_is_named(capsys, name, content, message):
    (stored_run(RUNS / "a") / name).write_text(content)
    assert main(["report", "runs"]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert str(RUNS / "a" / name) in error


@pytest.mark.parametrize(
    "entries",
    [{"metrics": {"test/loss": "low"}}, {"budget": {}}, {"hardware": None}, {"warnings": 3}],
)
def test_an_edited_summary_is_refused(capsys, entries):
    stored_run(RUNS / "a", **entries)
    assert main(["report", "runs"]) == 2
    assert "summary.json is damaged" in capsys.readouterr().err


def test_rows_added_in_turn_make_the_table_of_all_runs(capsys):
    stored_run(RUNS / "a", game="pong", f1=-0.25)
    stored_run(RUNS / "=b", game="boxing", f1=0.1 + 0.2, recipe="-odd")
    assert main(["report", "runs", "--runs-csv", "whole.csv"]) == 0
    for name in ("a", "=b", "a", "=b"):
        assert main(["report", f"runs/{name}", "--runs-csv", "added.csv", "--keep-rows"]) == 0
    assert Path("added.csv").read_text() == Path("whole.csv").read_text()


def test_an_old_run_keeps_its_one_row_and_its_columns_beside_a_new_run():
    stored_run(RUNS / "old")
    assert main(["report", "runs", "--runs-csv", "all.csv"]) == 0
    scores = {"probe/r2": Score(0.5), "probe/r2/speed": Score(0.25), "spectrum/value_02": Score(1)}
    save_record(record_of(scores), RUNS / "new")
    assert main(["report", "runs", "--runs-csv", "all.csv", "--keep-rows"]) == 0
    old, new = csv.DictReader(Path("all.csv").read_text().splitlines())
    assert float(old["atlas_entropy"]) == load_record(RUNS / "old").metrics["test/atlas/entropy"]
    assert (new["r2_speed"], "spectrum_value_02" in new) == ("0.25", False)


@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n", b"\xff\xfe", b"recipe;overrides;data"])
def test_a_file_that_is_no_table_of_runs_is_left_alone(content, capsys):
    stored_run(RUNS / "a")
    Path("mine.csv").write_bytes(content)
    assert main(["report", "runs", "--runs-csv", "mine.csv", "--keep-rows"]) == 2
    assert "mine.csv is not a table" in capsys.readouterr().err
    assert Path("mine.csv").read_bytes() == content


def test_a_run_from_before_a_setting_existed_repeats_one_with_its_default(rows):
    stored_run(RUNS / "old", seed=0)
    stored_run(RUNS / "new", seed=1, model={"specialise": False})
    stored_run(RUNS / "other", seed=2, model={"specialise": True})
    assert sorted(row["seeds"] for row in rows()) == ["0 1", "2"]
