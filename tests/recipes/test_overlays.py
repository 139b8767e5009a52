"""Every overlay, over every recipe that it is for."""

import json
from functools import cache

import pytest
import yaml

from lightning_atlas.cli import main
from lightning_atlas.commands.parser import make_parser, parse_settings
from lightning_atlas.recipes.command_line import read_options
from lightning_atlas.recipes.config_files import load_config
from lightning_atlas.recipes.finding import is_recipe, shipped_configs
from lightning_atlas.recipes.overrides import overrides_of

RECIPES = {name: load_config(path) for name, path in shipped_configs().items() if is_recipe(path)}


def recipes_with(part, *classes):
    return [name for name, r in RECIPES.items() if r[part]["class_path"].endswith(classes)]


FOR_SOME = {
    "paper/atari.yaml": recipes_with("data", "AtariARIDataModule"),
    "paper/atari_10k.yaml": recipes_with("data", "AtariARIDataModule"),
    "paper/atari_curve.yaml": recipes_with("data", "AtariARIDataModule"),
    "paper/cifar10.yaml": recipes_with("data", "CIFAR10DataModule"),
    "per_chart.yaml": recipes_with("model", "DIMUA", "MSimCLR", "SimCLRUA"),
}
FOR_ALL = ("gpu.yaml", "ddp.yaml", "wandb.yaml")
PAIRS = [(recipe, overlay) for overlay, recipes in FOR_SOME.items() for recipe in recipes]


def test_no_overlay_is_left_out():
    assert {*FOR_SOME, *FOR_ALL} == shipped_configs().keys() - RECIPES.keys()
    assert all(FOR_SOME.values())


@pytest.fixture(scope="module")
def parser():
    return make_parser("fit")


def trainer_settings(parser, *words):
    return parse_settings(parser, read_options(list(words))).trainer


@pytest.mark.parametrize(("recipe", "overlay"), PAIRS)
def test_an_overlay_sets_its_budget_and_its_measurements(parser, recipe, overlay):
    trainer = trainer_settings(parser, "-c", recipe, "-c", overlay)
    asked = load_config(shipped_configs()[overlay])["trainer"]
    assert trainer.max_steps == asked.get("max_steps", RECIPES[recipe]["trainer"]["max_steps"])
    assert trainer.max_epochs == asked.get("max_epochs")
    assert trainer.callbacks == callbacks_of_overlay_alone(overlay)


@cache
def callbacks_of_overlay_alone(overlay):
    words = ["--model=DIMUA", "--data=RegionsDataModule"]
    callbacks = load_config(shipped_configs()[overlay])["trainer"]["callbacks"]
    words.append(f"--trainer.callbacks={json.dumps(callbacks)}")
    return make_parser("fit").parse_args(words).trainer.callbacks


@pytest.mark.parametrize("way", ["config", "flag"])
@pytest.mark.parametrize(
    ("key", "kind", "needs", "argument", "value"),
    [
        ("callbacks", "lightning_atlas.callbacks.LinearProbe", {}, "max_epochs", 3),
        ("plugins", "lightning_atlas.gpu.FastPath", {}, "memory_share", 0.25),
        ("logger", "CSVLogger", {"save_dir": "logs"}, "name", "first"),
    ],
)
def test_a_list_of_the_same_length_inherits_nothing(
    parser, tmp_path, way, key, kind, needs, argument, value
):
    def after_a_first_list(items):
        first = [{"class_path": kind, "init_args": needs | {argument: value}}]
        (file := tmp_path / "later.yaml").write_text(json.dumps({"trainer": {key: items}}))
        later = [f"--trainer.{key}", json.dumps(items)] if way == "flag" else ["-c", str(file)]
        words = ["-c", "regions_spectral.yaml", f"--trainer.{key}", json.dumps(first), *later]
        return trainer_settings(parser, *words)[key][0].init_args[argument]

    assert after_a_first_list([{"class_path": kind, "init_args": needs}]) != value
    assert after_a_first_list([{"init_args": needs}]) == value


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_overlays_for_any_recipe_keep_its_budget_and_measurements(parser, recipe):
    """They set different keys, so one parse tries all three."""
    arguments = [f"--config={name}" for name in (recipe, *FOR_ALL)]
    arguments += ["--data.path=."] * (recipe in ("images.yaml", "pretrained.yaml"))
    trainer = trainer_settings(parser, *arguments)
    own = RECIPES[recipe]["trainer"]
    assert (trainer.max_steps, len(trainer.callbacks)) == (own["max_steps"], len(own["callbacks"]))
    assert trainer.strategy == "ddp"
    assert trainer.plugins[0].class_path.endswith("FastPath")
    assert trainer.logger.class_path.endswith("WandbLogger")


@pytest.mark.parametrize(
    ("flags", "epochs"),
    [
        ("{0}.LinearProbe.max_epochs 7", [7, 7]),
        ("{0}.0.max_epochs 7", [7, 2]),
        ("{0}.per_chart.init_args.max_epochs=7", [1, 7]),
        (
            "{0}.LinearProbe.max_epochs 7 {0}.0.max_epochs 8",
            [8, 7],
        ),
    ],
)
def test_a_flag_reaches_the_callbacks_that_it_names_and_no_others(parser, tmp_path, flags, epochs):
    (file := tmp_path / "probes.yaml").write_text("""
        trainer:
          callbacks:
            - {class_path: LinearProbe, init_args: {max_epochs: 1}}
            - {class_path: LinearProbe, init_args: {max_epochs: 2, name: per_chart}}
            - {class_path: KernelPCA, init_args: {num_pairs: "${trainer.max_steps}"}}
    """)
    flags = flags.format("--trainer.callbacks").split()
    words = ["-c", "manifolds.yaml", *flags, "-c", str(file), "--trainer.max_steps=99"]
    *probes, spectrum = trainer_settings(parser, *words).callbacks
    assert [probe.init_args.max_epochs for probe in probes] == epochs
    assert [probe.init_args.name for probe in probes] == [None, "per_chart"]
    assert spectrum.init_args.num_pairs == 99


def test_a_named_flag_gives_a_required_argument_and_is_printed(capsys):
    line = """fit -c regions_spectral.yaml --trainer.callbacks+=EarlyStopping --print_config
        --trainer.callbacks.EarlyStopping.monitor val/loss --trainer.callbacks.patience 9
        --trainer.callbacks.KernelPCA.compare_top [2,3]"""
    with pytest.raises(SystemExit, match="0"):
        main(line.split())
    first, _, last = yaml.safe_load(capsys.readouterr().out)["trainer"]["callbacks"]
    assert (first["init_args"]["compare_top"], first["init_args"]["solver"]) == ([2, 3], "exact")
    assert (last["init_args"]["monitor"], last["init_args"]["patience"]) == ("val/loss", 9)


def test_the_overrides_of_a_run_are_what_changed_its_experiment():
    first = "lightning-atlas fit -c dim_ua.yaml -c wandb.yaml -c gone.yaml --model.num_charts 2"
    second = """lightning-atlas fit --ckpt_path a.ckpt --config per_chart.yaml --data.game Pong
        --model.init_args.num_charts=3 --trainer '{max_steps: 5, devices: 2}'"""
    expected = ["gone.yaml", "per_chart.yaml", "model.num_charts=3", "trainer.max_steps=5"]
    assert overrides_of([first, second]) == expected
