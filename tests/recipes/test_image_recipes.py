import json

import numpy as np
import pytest
import yaml
from PIL import Image

from lightning_atlas.callbacks import LinearProbe
from lightning_atlas.cli import main
from lightning_atlas.commands.train import TrainerCLI
from lightning_atlas.runs.signals import StopSignals

PAPER = ["--config", "paper/cifar10.yaml"]


def fill(folder, counts):
    rng = np.random.default_rng(0)
    for name, count in counts.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = rng.integers(256, size=(32, 32, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return str(folder)


def fit(tmp_path, *arguments):
    quiet = ["--trainer.enable_checkpointing=false", "--trainer.accelerator=cpu", "--run_name=run"]
    where = f"--trainer.default_root_dir={tmp_path}"
    assert main(["fit", *arguments, "--trainer.max_steps=2", where, *quiet]) == 0
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text(encoding="utf-8"))
    return config, json.loads((tmp_path / "run/summary.json").read_text(encoding="utf-8"))


def test_the_papers_model_trains(tmp_path):
    data = fill(tmp_path / "data", {"train/a": 2, "train/b": 2, "test/a": 1, "test/b": 1})
    tiny = ["--data.data_dir", data, "--data.batch_size=2", "--data.val_fraction=0.5"]
    config, summary = fit(
        tmp_path, "--config", "simclr_ua.yaml", *PAPER, *tiny, "--trainer.callbacks=[]"
    )
    model = config["model"]["init_args"]
    assert (model["backbone"], model["num_charts"], model["chart_dim"]) == ("resnet50", 8, 512)
    assert np.isfinite(summary["metrics"]["test/loss"])


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
@pytest.mark.parametrize(("recipe", "per_chart"), [("simclr", False), ("msimclr", True)])
def test_the_papers_measurements_suit_each_model(tmp_path, monkeypatch, recipe, per_chart):
    monkeypatch.chdir(tmp_path)
    data = fill(tmp_path / "data", {"train/a": 2, "train/b": 2, "test/a": 1, "test/b": 1})
    tiny = [f"--data.data_dir={data}", "--data.batch_size=2", "--data.val_fraction=0.5"]
    tiny += ["--model.backbone=small", "--trainer.accelerator=cpu"]
    cli = TrainerCLI(["fit", f"--config={recipe}.yaml", *PAPER, *tiny], StopSignals())
    (probe,) = (own for own in cli.trainer.callbacks if isinstance(own, LinearProbe))
    cli.trainer.datamodule = cli.datamodule
    probe.setup(cli.trainer, cli.model, "fit")
    assert probe.inputs.per_chart is per_chart


@pytest.mark.parametrize(("recipe", "width"), [("simclr", "feature_dim"), ("msimclr", "chart_dim")])
def test_the_overlay_fits_the_other_recipes(recipe, width, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--config", f"{recipe}.yaml", *PAPER, "--print_config"])
    config = yaml.safe_load(capsys.readouterr().out)
    model = config["model"]["init_args"]
    assert (model["backbone"], model[width], model["lr_scheduler"]) == ("resnet50", 512, None)
    assert config["trainer"]["max_epochs"] == 1000
    probe = config["trainer"]["callbacks"][0]["init_args"]
    assert (probe["protocols"][0], probe["max_epochs"]) == ("msimclr", 1000)
    assert probe.get("per_chart") is None


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
def test_a_path_to_unlabelled_images_is_enough(tmp_path):
    path = fill(tmp_path / "data", {".": 80})
    small = ["--data.image_size=8", "--model.feature_dim=16"]
    _, summary = fit(tmp_path, "--config", "images.yaml", "--data.path", path, *small)
    assert {"test/effective_rank", "test/spectrum/eigenvalue_02"} <= set(summary["metrics"])
