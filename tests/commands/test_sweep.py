import csv
import json
import shlex
import signal
import subprocess
import sys
from collections import Counter
from itertools import product
from pathlib import Path

import pytest
import yaml
from filelock import FileLock

from lightning_atlas.cli import main
from lightning_atlas.commands.parser import make_parser, parse_settings
from lightning_atlas.commands.sweep import check as sweep_check
from lightning_atlas.commands.sweep import runner as sweep_runner
from lightning_atlas.commands.sweep.check import check_runs
from lightning_atlas.commands.sweep.file import read_grids, shipped_grids
from lightning_atlas.commands.sweep.plan import plan_runs
from lightning_atlas.data.atari.games import plain_name
from lightning_atlas.data.atari.published import published_games
from lightning_atlas.recipes.command_line import read_options
from lightning_atlas.runs.record_files import load_record
from tests import tiny

GRID = """
recipes: [dim_ua.yaml, dim_ua_no_dilation]
games: [Pong, Boxing]
seeds: [0, 1]
overrides:
  model.num_charts: [2, 4]
  trainer: {max_steps: -1}
"""
# Stands in for `lightning-atlas`, and ends in the way that its seed says.
FAKE_FIT = """
import json, os, pathlib, signal, sys
flags = dict(zip(sys.argv[2::2], sys.argv[3::2]))
with open("calls", "a") as calls:
    print(json.dumps(flags), file=calls)
folder = pathlib.Path(flags["--trainer.default_root_dir"], flags["--run_name"])
(folder / "checkpoints").mkdir(parents=True, exist_ok=True)
seed = None if "--ckpt_path" in flags else flags["--seed_everything"]
if seed == "11":
    sys.exit("warning: first\\nerror: the cause\\nthe cure")
(folder / "checkpoints/last.ckpt").touch()
if seed == "12":
    os.kill(os.getpid(), signal.SIGKILL)
if seed == "13":
    sys.exit(0)
if seed == "14":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.kill(os.getppid(), signal.SIGTERM)
    if signal.sigtimedwait([signal.SIGTERM], 120):
        pathlib.Path("was_told").touch()
    sys.exit(143)
(folder / "summary.json").touch()
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("grid.yaml").write_text(GRID)


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(sweep_check, "check_runs", lambda runs: None)


@pytest.fixture
def calls(monkeypatch, unchecked):
    """The flags of each run since the last look."""
    monkeypatch.setattr(sweep_runner, "_PROGRAM", (sys.executable, "-S", "-c", FAKE_FIT))
    Path("grid.yaml").write_text("recipes: regions_spectral")

    def read():
        Path("calls").touch()
        lines = Path("calls").read_text().splitlines()
        Path("calls").unlink()
        return [json.loads(line) for line in lines]

    return read


@pytest.fixture
def plan(capsys, unchecked):
    def commands(*arguments):
        assert main(["sweep", *arguments, "--dry-run"]) == 0
        lines = capsys.readouterr().out.splitlines()
        return [line for line in lines if not line.startswith("#")]

    return commands


def flag(command, name):
    words = shlex.split(command)
    return words[words.index(name) + 1]


def names(commands):
    return [flag(command, "--run_name") for command in commands]


def test_a_grid_is_every_combination_with_the_seed_slowest(plan):
    commands = plan("--data.data_dir", "my frames", "grid.yaml")
    keys = ("--seed_everything", "--data.game", "--config", "--model.num_charts")
    assert [tuple(flag(command, key) for key in keys) for command in commands] == list(
        product("01", ["Pong", "Boxing"], ["dim_ua.yaml", "dim_ua_no_dilation"], "24")
    )
    assert len(set(names(commands))) == 16
    assert all("--trainer.max_steps -1 --data.data_dir 'my frames'" in c for c in commands)
    assert not Path("runs").exists()


def test_inner_grids_take_what_they_do_not_set_and_files_lie_beside_the_grid(plan):
    Path("away").mkdir()
    Path("away/long.yaml").write_text("trainer: {max_steps: 9}")
    Path("away/grid.yaml").write_text(
        "recipes: sequence\nseeds: 5\noverlays: [long.yaml]\noverrides: {data.window: 8}\n"
        "grids:\n- overrides: {data.label_columns: [[a, b], null]}\n"
        "- {seeds: 6, overlays: [], overrides: {data.window: 4}}\n"
        "- {seeds: 6, overlays: [], overrides: {data.init_args.window: 4}}"
    )
    first, second, third = plan("away/grid.yaml")
    assert [flag(c, "--data.label_columns") for c in (first, second)] == ['["a","b"]', "null"]
    assert [flag(c, "--data.window") for c in (first, third)] == ["8", "4"]
    assert [flag(c, "--seed_everything") for c in (first, third)] == ["5", "6"]
    assert ["away/long.yaml" in command for command in (first, third)] == [True, False]


def test_a_name_changes_with_the_experiment_and_with_nothing_else(plan):
    before = names(plan("grid.yaml"))
    for flags in ("--data.data_dir d", "--config wandb.yaml", "--trainer.default_root_dir r"):
        assert names(plan("grid.yaml", *flags.split())) == before
    for flags in ("--data.game pong", "--seeds 1", "--model.num_charts 2", "--experiment dim_ua,*"):
        fewer = names(plan("grid.yaml", *flags.split()))
        assert len(fewer) == 8
        assert set(fewer) < set(before)
    for flags in ("--trainer.max_steps 5", "--config paper/atari.yaml", "--trainer.devices 2"):
        assert not set(names(plan("grid.yaml", *flags.split()))) & set(before)

    Path("mine.yaml").write_text("recipes: own.yaml")
    versions = []
    for text in (
        "trainer: {max_steps: 1}",
        "trainer: {max_steps: 1} # Why",
        "trainer: {max_steps: 2}",
    ):
        Path("own.yaml").write_text(text)
        versions += names(plan("mine.yaml"))
    assert versions[0] == versions[1] != versions[2]


def test_a_name_follows_the_files_and_variables_that_settings_come_from(plan, monkeypatch):
    found = []
    for steps, rate in ((1, "0.1"), (1, "0.1"), (2, "0.1"), (2, "0.2")):
        Path("t.yaml").write_text(f"max_steps: {steps}\nlog_every_n_steps: {len(found) + 1}")
        monkeypatch.setenv("RATE", rate)
        flags = "--trainer", "t.yaml", "--model.learning_rate", "${oc.env:RATE}"
        found.append(names(plan("grid.yaml", *flags))[0])
    assert found[0] == found[1]
    assert len(set(found)) == 3


@pytest.mark.parametrize(
    ("overlay", "edited", "old", "new"),
    [
        ("trainer: {callbacks: [Discrepancy]}", "more.yaml", "callbacks", "callbacks+"),
        ("trainer: part.yaml", "part.yaml", "1", "2"),
        ("model: {init_args: {encoder: encoder.yaml}}", "encoder.yaml", "1", "2"),
        ("model: parts/model.yaml", "encoder.yaml", "1", "2"),
    ],
)
def test_an_edit_that_changes_the_run_changes_its_name(plan, overlay, edited, old, new):
    Path("more.yaml").write_text(overlay)
    Path("part.yaml").write_text("max_steps: 1")
    Path("parts").mkdir()
    Path("parts/model.yaml").write_text(
        "{class_path: VICReg, init_args: {encoder: ../encoder.yaml}}"
    )
    Path("encoder.yaml").write_text("{class_path: MLP, init_args: {in_features: 1}}")
    before = names(plan("grid.yaml", "--config", "more.yaml"))
    Path(edited).write_text(Path(edited).read_text().replace(old, new))
    assert not set(before) & set(names(plan("grid.yaml", "--config", "more.yaml")))


def test_a_run_whose_config_is_edited_before_its_turn_is_not_started(calls, monkeypatch, capsys):
    Path("more.yaml").write_text("trainer: {max_steps: 1}")
    edit = "open('more.yaml', 'w').write('trainer: {max_steps: 2}')"
    monkeypatch.setattr(sweep_runner, "_PROGRAM", (sys.executable, "-c", FAKE_FIT + edit))
    assert main(["sweep", "grid.yaml", "--config", "more.yaml", "--seed", "0", "1"]) != 0
    assert [flags["--seed_everything"] for flags in calls()] == ["0"]
    assert "edited meanwhile" in "".join(capsys.readouterr())


def test_a_released_sweeps_runs_keep_their_names(plan):
    Path("own.yaml").write_text(
        "model: {class_path: DIMUA}\ndata: {init_args: {num_workers: 1}}\n"
        "trainer: {enable_progress_bar: false, callbacks: [ModelCheckpoint, AtlasMonitor]}"
    )
    Path("grid.yaml").write_text(
        "recipes: own.yaml\ngames: Pong\nseeds: 3\noverrides: {model.num_charts: 2}"
    )
    assert names(plan("grid.yaml")) == ["own-pong-num_charts_2-seed3-93546651"]


def test_an_override_reaches_a_callback_by_its_name(capsys):
    Path("grid.yaml").write_text(
        "recipes: regions_spectral\noverrides: {trainer.callbacks.KernelPCA.num_components: [3, 4]}"
    )
    assert main(["sweep", "grid.yaml", "--dry-run"]) == 0
    commands = capsys.readouterr().out.splitlines()[:2]
    for command, count in zip(commands, (3, 4), strict=True):
        settings = parse_settings(make_parser("fit"), read_options(shlex.split(command)[2:]))
        assert settings.trainer.callbacks[0].init_args.num_components == count
    assert len(set(names(commands))) == 2


@pytest.mark.parametrize(("count", "first"), [(1, 1), (3, 1), (3, 0)])
def test_shards_share_the_grid_without_gap_or_overlap(plan, count, first):
    shards = [plan("grid.yaml", "--shard", f"{i + first}/{count}") for i in range(count)]
    assert sorted(command for shard in shards for command in shard) == sorted(plan("grid.yaml"))
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_sweep_goes_on_past_failures_and_then_resumes_them(calls, capsys):
    sweep = ["sweep", "grid.yaml", "--seed", "0", "11", "12", "13", "1"]
    assert main(sweep) == 1
    assert len(calls()) == 5
    printed = capsys.readouterr()
    assert "5 run(s): 2 finished now, 3 failed." in printed.out
    assert "warning: first\nerror: the cause\nthe cure" in printed.err
    failures = printed.err.split("Failed: ")[1:]
    causes = [("seed11", "error: the cause"), ("seed12", "signal 9"), ("seed13", "stopped early")]
    for text, (name, cause) in zip(failures, causes, strict=True):
        assert name in text
        assert cause in text

    assert main(sweep) == 1
    again = {flags["--seed_everything"]: flags for flags in calls()}
    assert {seed: "--ckpt_path" in flags for seed, flags in again.items()} == {
        "11": False,
        "12": True,
        "13": True,
    }
    folder = Path("runs/grid", again["12"]["--run_name"])
    assert Path(again["12"]["--ckpt_path"]) == folder / "checkpoints/last.ckpt"
    assert "2 finished before, 1 failed, 2 finished now" in capsys.readouterr().out

    assert main(["sweep", "grid.yaml", "--seed", "0,12"]) == 0
    assert calls() == []


@pytest.mark.skipif(not hasattr(signal, "sigtimedwait"), reason="needs signals")
def test_sigterm_reaches_the_run_and_starts_no_other(calls, capsys):
    handler = signal.getsignal(signal.SIGTERM)
    assert main(["sweep", "grid.yaml", "--seed", "14", "0"]) == 143
    assert len(calls()) == 1
    assert Path("was_told").exists()
    assert "2 left to do" in capsys.readouterr().out
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_run_that_another_sweep_holds_is_left_to_it(calls, plan, capsys):
    taken, _ = names(plan("grid.yaml", "--seed", "0", "1"))
    with FileLock(Path("runs/grid/.sweep", taken, ".lock")):
        assert main(["sweep", "grid.yaml", "--seed", "0", "1"]) == 0
    assert [flags["--seed_everything"] for flags in calls()] == ["1"]
    assert "1 left to another sweep" in capsys.readouterr().out


@pytest.mark.parametrize(
    "grid",
    [
        "recipes: [dim_ua, st_dim]\ngames: [Pong, Hero]\nseeds: [0, 1]",
        "recipes: [regions_spectral]\noverrides: {model.x: [[1], [2]]}",
        "grids: [{recipes: dim_ua, games: [Pong, Hero]}, {recipes: simclr, seeds: [1, 2]}]",
    ],
)
def test_wandb_agents_would_run_the_same_grid(plan, capsys, grid):
    agent = pytest.importorskip("wandb.sdk.launch.sweeps.utils")
    Path("grid.yaml").write_text(grid)
    shared = ["grid.yaml", "--data.data_dir", "my frames"]
    assert main(["sweep", *shared, "--wandb"]) == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["method"], config["program"]) == ("grid", "lightning-atlas")
    assert config["command"][:3] + config["command"][-1:] == [
        "${env}",
        "${program}",
        "sweep",
        "${args}",
    ]
    commands = []
    for values in product(*(axis["values"] for axis in config["parameters"].values())):
        chosen = {key: {"value": v} for key, v in zip(config["parameters"], values, strict=True)}
        words = agent.create_sweep_command_args({"args": chosen})["args"]
        (command,) = plan(*config["command"][3:-1], *words)
        commands.append(command)
    assert sorted(commands) == sorted(plan(*shared, "--config", "wandb.yaml"))


@pytest.mark.parametrize(
    ("grid", "flags", "message"),
    [
        ("recipe: [dim_ua]", "", "Did you mean 'recipes'"),
        ("seeds: [0]", "", "has no recipe"),
        ("recipes: []", "", "`recipes` is empty"),
        ("recipes: [dim_au.yaml]", "", "Did you mean 'dim_ua.yaml'"),
        ("recipes: [3]", "", "no file '3'"),
        ("recipes: dim_ua\nseeds: 0-4", "", "a seed cannot be '0-4'"),
        ("recipes: dim_ua\nseeds: [true]", "", "a seed cannot be True"),
        ("recipes: dim_ua\nseeds: [0]\nseeds: [1]", "", "line 3"),
        ("recipes: dim_ua\ngames: Pong, Hero", "", "'Pong, Hero' is not"),
        ("recipes: dim_ua\nmodel.num_charts: 2", "", "under `overrides:`"),
        ("recipes: dim_ua\noverrides: [a]", "", "indented lines"),
        ("recipes: dim_ua\noverrides: {data.game: [Pong]}", "", "under `games:`"),
        ("recipes: dim_ua\noverrides: {data.data_dir: [a, b]}", "", "give it one value"),
        ("recipes: dim_ua\ngrids: [a]", "", "each item of `grids`"),
        ("recipes: dim_ua\noverrides:\n  trainer.max_steps:", "", "line 3 has no value"),
        ("model: {}", "", "in a recipe"),
        (
            f"recipes: dim_ua\noverrides: {dict.fromkeys('abcdefghijklmnopq', '[1,2]')}".replace(
                "'", ""
            ),
            "",
            "131,072 runs",
        ),
        (GRID, "--shard 5/4", "1/4 to 4/4"),
        (GRID, "--shard 1/0", "1/4 to 4/4"),
        (GRID, "--shard 1/2 --wandb", "Leave out --shard"),
        (GRID, "--dryrun", "Did you mean '--dry-run'"),
        (GRID, "--run_name a", "takes no --run_name"),
        (GRID, "--experiment st_dim", "no experiment 'st_dim'"),
        # These take fit's own parser, and only the last run is wrong.
        ("recipes: [dim_ua, st_dim]\noverrides: {model.num_charts: 2}", "", "num_charts"),
        ("recipes: dim_ua\noverrides: {model.num_charts: [2, many]}", "", "num_charts=many"),
        ("recipes: dim_ua\ngames: [Pong, Boxnig]", "", "Did you mean"),
    ],
)
def test_a_mistake_is_refused_before_any_run(capsys, monkeypatch, grid, flags, message):
    monkeypatch.setattr(sweep_runner.Runner, "run", lambda *_: pytest.fail("A run was started."))
    Path("grid.yaml").write_text(grid)
    assert main(["sweep", "grid.yaml", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def shipped_runs(name):
    flags = [("data.path", "pneumoniamnist.npz")] if name == "pneumonia.yaml" else []
    return plan_runs(read_grids(shipped_grids()[name]), (), flags, Path())


def test_the_arguments_of_every_shipped_grid_parse(plan):
    check_runs([run for name in shipped_grids() for run in shipped_runs(name)])
    counts = {name.removesuffix(".yaml"): len(plan(name)) for name in shipped_grids()}
    assert counts == {
        "atari": 19 * 3 * 3,
        "atari_19_games": 19 * 2,
        "atari_ablations": 19 * 3 * 6 * 3,
        "atari_charts": 3 * 2,
        "atari_dim_ua": 19 * 2,
        "atari_headline": 19 * 2,
        "atari_long": 2,
        "atari_width": 19 * 4 * 6 * 3,
        "cifar10": 3 * 3,
        "cifar10_charts": 2,
        "manifold_charts": 5 + 3 + 3 * 3 + 2,
        "mnist": 2 * 3 * 3,
        "pneumonia": 3,
        "regions": 10 * 3,
        "trajectories": 6,
    }


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
@pytest.mark.parametrize("name", ["regions.yaml", "manifold_charts.yaml"])
def test_the_narrowest_model_of_a_synthetic_grid_can_be_measured(name, tmp_path, monkeypatch):
    def sizes(run):
        return [int(v) for key, v in run.flags if key.startswith("model.") and v.isdigit()] or [99]

    monkeypatch.chdir(tmp_path)
    run = min(shipped_runs(name), key=sizes)
    assert sizes(run)[0] <= 4
    assert not main([*run.arguments(), *tiny.FEW_STEPS])
    assert load_record(run.folder).budget.steps == 4


def test_the_shipped_grids_are_the_papers():
    games = set(published_games()) - {"berzerk", "riverraid", "yarsrevenge"}
    for name in ("atari", "atari_width", "atari_ablations", "atari_dim_ua", "atari_headline"):
        assert {plain_name(run.game) for run in shipped_runs(f"{name}.yaml")} == games
    sizes = Counter()
    for run in {run.label: run for run in shipped_runs("atari_width.yaml")}.values():
        flags = {key[6:]: int(value) for key, value in run.flags if key.startswith("model.")}
        charts = flags.get("num_charts", 1)
        sizes[charts, charts * flags.get("chart_dim", flags.get("feature_dim"))] += 1
    assert sizes == Counter(product([1, 2, 4, 8], [2**power for power in range(9, 15)]))


def test_a_real_run_is_resumed_in_place_and_compared(plan, capsys):
    Path("grid.yaml").write_text(
        "recipes: regions_spectral\nseeds: [0, 1]\noverrides:\n  model.lr_scheduler: null\n"
        "  trainer: {max_steps: 4, accelerator: cpu, callbacks: [[]], limit_val_batches: 0}\n"
        "  trainer.limit_test_batches: 1"
    )
    first, second = plan("grid.yaml")
    whole, broken = (Path("runs/grid", name) for name in names([first, second]))
    assert main(shlex.split(first)[1:]) == 0
    assert main([*shlex.split(second)[1:], "--trainer.max_steps=2"]) == 0
    (broken / "summary.json").unlink()
    finished_at = (whole / "summary.json").stat().st_mtime_ns

    assert main(["sweep", "grid.yaml"]) == 0
    assert (whole / "summary.json").stat().st_mtime_ns == finished_at
    record = load_record(broken)
    assert (record.budget.steps, len(record.commands)) == (4, 2)
    assert "1 finished before, 1 finished now" in capsys.readouterr().out
    assert main(["report", "runs/grid", "--csv", "-"]) == 0
    (row,) = csv.DictReader(capsys.readouterr().out.splitlines())
    assert (row["recipe"], row["seeds"]) == ("regions_spectral", "0 1")


def test_a_sweep_takes_the_short_class_names_that_fit_takes(tmp_path):
    (tmp_path / "own.yaml").write_text("model: lightning.pytorch.demos.BoringModel")
    (grid := tmp_path / "grid.yaml").write_text("recipes: [own.yaml]")
    sweep = ["sweep", str(grid), "--dry-run", "--trainer.callbacks=[LinearProbe]"]
    subprocess.run([sys.executable, "-m", "lightning_atlas", *sweep], check=True, cwd=tmp_path)
