import csv
import json

import pytest
import yaml

from lightning_atlas.cli import main

PAPER = dict.fromkeys(["encoder", "optimizer", "lr_scheduler"])
PAPER |= {"foreground": False, "learning_rate": 3e-4}
RECIPES = {
    "dim_ua": {"num_charts": 4, "chart_dim": 4096, "dilated_targets": True},
    "dim_ua_no_dilation": {"dilated_targets": False, "uniform_prior_weight": 0},
    "dim_ua_uniform_prior": {"dilated_targets": False, "uniform_prior_weight": 1},
    "st_dim": {"feature_dim": 256},
    "st_dim_wide": {"feature_dim": 16384},
}


def resolved(capsys, *configs):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", *(f"--config={name}.yaml" for name in configs), "--print_config"])
    return yaml.safe_load(capsys.readouterr().out)


def test_the_recipes_differ_only_in_their_heads_and_losses(capsys):
    configs = [resolved(capsys, recipe) for recipe in RECIPES]
    for config in configs:
        del config["paper_model"]
        config["model"] = {name: config["model"]["init_args"][name] for name in PAPER}
    assert all(config == configs[0] for config in configs)


@pytest.mark.parametrize("overlay", ["atari", "atari_10k", "atari_curve"])
def test_under_a_papers_overlay_each_recipe_is_its_papers_model(overlay, capsys):
    for recipe, own in RECIPES.items():
        arguments = resolved(capsys, recipe, f"paper/{overlay}")["model"]["init_args"]
        assert arguments.items() >= (PAPER | own).items()


def test_a_flag_wins_over_the_papers_model_wherever_it_stands(capsys):
    flags = ["--config=dim_ua.yaml", "--model.chart_dim=64", "--config=paper/atari.yaml"]
    with pytest.raises(SystemExit, match="0"):
        main(["fit", *flags, "--print_config"])
    arguments = yaml.safe_load(capsys.readouterr().out)["model"]["init_args"]
    assert (arguments["chart_dim"], arguments["foreground"]) == (64, False)


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
@pytest.mark.usefixtures("unsaved_figures")
def test_the_papers_overlay_trains_by_epochs_and_probes_once(tmp_path, capsys):
    paper = resolved(capsys, "dim_ua", "paper/atari")
    data = paper["data"]["init_args"]
    assert (data["pretrain_steps"], data["probe_steps"]) == (100_000, 50_000)
    assert (paper["trainer"]["max_epochs"], paper["trainer"]["max_steps"]) == (100, -1)

    arguments = [
        *("fit", "--config=dim_ua.yaml", "--config=paper/atari.yaml", "--model.chart_dim=64"),
        *("--data.game=Boxing", "--data.pretrain_steps=560", "--data.probe_steps=560"),
        *("--data.num_workers=0", f"--data.data_dir={tmp_path}", "--trainer.max_epochs=2"),
        *("--trainer.accelerator=cpu", f"--trainer.default_root_dir={tmp_path}", "--run_name=run"),
    ]
    assert main(arguments) == 0
    summary = json.loads((tmp_path / "run/summary.json").read_text(encoding="utf-8"))
    assert summary["budget"]["steps"] == 2 * (summary["data"]["training_items"] // 64)
    assert "val/probe/f1" not in summary["metrics"]
    names = ["probe/f1", "untrained/probe/f1", "whitened_probe/f1", "majority/f1", "atlas/entropy"]
    names += ["spectrum/eigenvalue_02", "discrepancy/max_residual", "loss/membership"]
    assert {f"test/{name}" for name in names} <= set(summary["metrics"])
    assert "of the paper's)" in capsys.readouterr().out

    table = tmp_path / "runs.csv"
    assert main(["report", str(tmp_path / "run"), "--runs-csv", str(table)]) == 0
    (row,) = csv.DictReader(table.read_text(encoding="utf-8").splitlines())
    for column, name in (("", "probe"), ("untrained_", "untrained/probe")):
        logged = summary["metrics"][f"test/{name}/f1_by_episode"]
        assert float(row[f"{column}f1_by_episode"]) == pytest.approx(logged, rel=1e-6)
