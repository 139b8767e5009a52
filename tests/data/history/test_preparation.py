"""However weights reach a Trainer, new data is prepared as it is with their whole checkpoint."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy
from PIL import Image

from lightning_atlas.data import ImageFolderDataModule, SequenceDataModule, TrajectoryDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.methods import VICReg

QUIET = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
QUIET |= {"accelerator": "cpu", "enable_model_summary": False, "limit_val_batches": 1}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def walk(seed, gain=1, columns="abc"):
    steps = np.random.default_rng(seed).normal(size=(600, len(columns)))
    return pd.DataFrame(gain * steps.cumsum(0), columns=list(columns))


def recordings(seed, gain=1, columns="abc", kind=SequenceDataModule, **options):
    options = {"window": 8, "batch_size": 8} | options
    return kind.from_arrays(walk(seed, gain, columns), **options)


def episodes(seed, gain=1):
    vectors = np.split(walk(seed, gain).to_numpy(), 10)
    return TrajectoryDataModule.from_episodes(vectors, batch_size=8)


def deep_images(seed, gain=1):
    (folder := Path(f"images_{seed}")).mkdir(exist_ok=True)
    for number, pixels in enumerate(np.random.default_rng(seed).random((40, 16, 16))):
        Image.fromarray((60_000 * gain * pixels).astype(np.uint16)).save(folder / f"{number}.png")
    return ImageFolderDataModule(folder, image_size=16, batch_size=4, num_workers=0)


def fit(data, model=None, path="whole.ckpt", **options):
    model, trainer = model or VICReg(), Trainer(max_steps=2, **QUIET, **options)
    trainer.fit(model, data)
    trainer.save_checkpoint(path)
    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    return model


def features(model, data, **options):
    return torch.cat(Trainer(**QUIET).predict(model, data, **options))


def by_hand(model, trained, raw):
    with torch.no_grad():
        return torch.cat([model.eval()(batch) for batch in trained.raw_batches(raw)])


def from_state_dict(model):
    torch.save(model.state_dict(), "bare.pt")
    (new := VICReg()).load_state_dict(torch.load("bare.pt", weights_only=True))
    return new, {}


WAYS = {
    "in memory": lambda model: (model, {}),
    "load_from_checkpoint": lambda _: (VICReg.load_from_checkpoint("whole.ckpt"), {}),
    "state_dict": from_state_dict,
    "weights only": lambda _: (VICReg(), {"ckpt_path": "weights.ckpt"}),
}


@pytest.mark.parametrize("make", [recordings, episodes, deep_images])
def test_every_way_of_loading_gives_the_checkpoints_scaling(make):
    trained = fit(make(0))
    expected = features(VICReg(), make(1, 0.05), ckpt_path="whole.ckpt")
    loss = Trainer(**QUIET).test(VICReg(), make(1, 0.05), ckpt_path="whole.ckpt", verbose=False)
    for way, load in WAYS.items():
        model, options = load(trained)
        assert features(model, make(1, 0.05), **options).equal(expected), way
        assert Trainer(**QUIET).test(model, make(1, 0.05), verbose=False, **options) == loss, way
    trained.data_history = []
    assert not features(trained, make(1, 0.05)).allclose(expected)


def test_columns_are_taken_by_name_and_a_subclass_follows_too():
    class Mine(SequenceDataModule):
        pass

    model = fit(trained := recordings(0))
    expected = by_hand(model, trained, walk(1, 5, "dcba"))
    assert features(model, recordings(1, 5, "dcba")).equal(expected)
    subclass = recordings(1, 5, "cba", Mine)
    assert features(VICReg(), subclass, ckpt_path="whole.ckpt").equal(
        by_hand(model, trained, walk(1, 5, "cba"))
    )


@pytest.mark.parametrize(
    ("options", "cause"), [({"columns": "xyz"}, "lacks a, b, c"), ({"window": 6}, "window = 8")]
)
def test_data_that_cannot_be_prepared_so_is_refused(options, cause):
    model = fit(recordings(0))
    with pytest.raises(InputError, match=cause):
        features(model, recordings(1, **options))


def test_one_module_takes_the_checkpoints_of_several_data_sets_in_turn():
    names, model = ("abc", "xyz"), VICReg()
    trained = {name: fit(recordings(0, columns=name), path=f"{name}.ckpt") for name in names}
    for name in names:
        found = features(model, recordings(1, 5, name), ckpt_path=f"{name}.ckpt")
        assert found.equal(by_hand(trained[name], recordings(0, columns=name), walk(1, 5, name)))


def test_after_two_fits_each_data_set_keeps_its_scaling_and_new_data_gets_the_last():
    first, second = recordings(0), recordings(1, 5)
    model = fit(second, fit(first))
    assert features(model, recordings(0)).equal(by_hand(model, first, walk(0)))
    assert features(model, recordings(2)).equal(by_hand(model, second, walk(2)))
    assert features(fit(first, model), recordings(2)).equal(by_hand(model, first, walk(2)))


def test_a_borrowed_scaling_does_not_reach_the_next_model():
    features(fit(recordings(0)), data := recordings(1, 5))
    fit(data)
    assert data.state_dict()["scales"] == recordings(1, 5).state_dict()["scales"]


def test_a_checkpoint_that_the_parent_of_a_spawned_fit_saves_has_the_scaling():
    model = fit(recordings(0), strategy=DDPStrategy(start_method="spawn"), devices=1)
    found = features(VICReg(), recordings(1, 5), ckpt_path="whole.ckpt")
    assert found.equal(by_hand(model, recordings(0), walk(1, 5)))
