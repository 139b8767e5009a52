"""No shipped recipe warns on its own data, unless it exists to show that warning.

A shortened run would prove nothing, since most warnings are about a poorly trained model. So each
recipe runs whole: the quickest always, and the rest, for hours, with `scripts/test -m whole_run`.
"""

import json
import shutil

import pytest

from lightning_atlas.cli import main
from lightning_atlas.recipes.config_files import load_config
from lightning_atlas.recipes.finding import is_recipe, shipped_configs

QUICKEST = ("regions_spectral.yaml",)
SHOWN_ON_PURPOSE = {"regions_fixed_norm.yaml": "kernel_pca", "regions_no_bias.yaml": "kernel_pca"}
"""For each recipe that exists to show a failure, the name of the measurement that warns of it."""
TRUE_OF_THE_DATA = {"pneumoniamnist.npz": "8 of the images"}
"""The published file has copies of training images among its validation images."""
RECIPES = [
    pytest.param(name, marks=() if name in QUICKEST else pytest.mark.whole_run)
    for name, path in shipped_configs().items()
    if is_recipe(path)
]


@pytest.fixture(scope="module")
def unpacked(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for archive in ("cifar10-jpeg.tar.gz", "ssvep.tar.gz"):
        shutil.unpack_archive(real_data / archive, folder, filter="data")
    shutil.copytree(real_data / "MNIST", folder / "MNIST")
    for name in ("ecg_mitbih_100.csv", "pneumoniamnist.npz"):
        shutil.copy(real_data / name, folder)
    return folder


def data_flags(recipe):
    """The data on which the manual runs the recipe. Paths start from the folder `{data}`."""
    if recipe.startswith("eeg"):
        return ["--data.path={data}/ssvep"]
    return {
        "MNISTDataModule": ["--data.data_dir={data}"],
        "CIFAR10DataModule": ["--data.data_dir={data}"],
        "ImageFolderDataModule": ["--data.path={data}/pneumoniamnist.npz"],
        "TrajectoryDataModule": ["--data.env=Pendulum-v1"],
        "SequenceDataModule": [
            "--data.path={data}/ecg_mitbih_100.csv",
            "--data.label_columns=[beat_phase]",
        ],
    }.get(load_config(shipped_configs()[recipe])["data"]["class_path"].rpartition(".")[2], [])


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_recipe_gives_no_warning_but_the_one_that_it_shows(recipe, request, tmp_path, capsys):
    flags = data_flags(recipe)
    if any("{data}" in flag for flag in flags):
        flags = [flag.format(data=request.getfixturevalue("unpacked")) for flag in flags]
    command = "test" if recipe == "pretrained.yaml" else "fit"
    where = [f"--trainer.default_root_dir={tmp_path}", "--run_name=run"]
    assert main([command, f"--config={recipe}", *flags, *where]) == 0

    recorded = json.loads((tmp_path / "run/summary.json").read_bytes())["warnings"]
    lines = capsys.readouterr().err.splitlines()
    shown = [line.removeprefix("warning: ") for line in lines if line.startswith("warning: ")]
    assert set(shown) <= set(recorded)
    of_data = (text for name, text in TRUE_OF_THE_DATA.items() if name in "".join(flags))
    wanted = SHOWN_ON_PURPOSE.get(recipe) or next(of_data, None)
    assert [text for text in recorded if not (wanted and text.startswith(wanted))] == []
    assert bool(recorded) == bool(wanted)
