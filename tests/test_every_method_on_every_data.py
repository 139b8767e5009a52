import inspect
from functools import cache, partial

import pytest
import torch

from lightning_atlas import data, methods
from lightning_atlas.errors import InputError
from tests import tiny

SMALL = {"chart_dim": 8, "num_charts": 2, "feature_dim": 8, "num_eigenfunctions": 3}
SMALL |= {"backbone": "small", "num_edges": 32, "num_fitted_frames": 32}
TRAINABLE = [name for name in methods.__all__ if name != "Pretrained"]
NOT_IMAGES = ("ManifoldsDataModule", "RegionsDataModule", "SequenceDataModule")
REFUSED = {"EdgePrediction": NOT_IMAGES}


@pytest.fixture(scope="module")
def make_data(tmp_path_factory, atari_cache):
    folder = tmp_path_factory.mktemp("data")
    images = tiny.write_images(folder / "images", ["train/a", "train/b", "test/a", "test/b"])
    makers = {
        "AtariARIDataModule": {"data_dir": atari_cache, **tiny.BOXING},
        "CIFAR10DataModule": {"data_dir": images},
        "ImageFolderDataModule": {"path": images, "num_workers": 0},
        "MNISTDataModule": {"data_dir": tiny.write_mnist(folder), "num_images": 64},
        "ManifoldsDataModule": {},
        "RegionsDataModule": {},
        "SequenceDataModule": {
            "path": tiny.write_heartbeats(folder / "recording.csv"),
            "label_columns": ["beat_phase"],
        },
        "TrajectoryDataModule": {"path": tiny.write_episodes(folder / "e.npz"), "image_size": 32},
    }
    return cache(lambda name: getattr(data, name)(batch_size=8, **makers[name]))


def small(name, **options):
    kind = getattr(methods, name)
    accepted = inspect.signature(kind).parameters
    return kind(**{key: value for key, value in SMALL.items() if key in accepted}, **options)


@pytest.mark.parametrize("source", data.__all__)
@pytest.mark.parametrize("name", TRAINABLE)
def test_it_trains_and_its_checkpoint_loads_alone(name, source, make_data, make_trainer, tmp_path):
    model, pairs = small(name), make_data(source)
    trainer = make_trainer(max_steps=2, val_check_interval=2, limit_val_batches=1)
    if source in REFUSED.get(name, ()):
        with pytest.raises(InputError, match="images"):
            trainer.fit(model, pairs)
        return
    trainer.fit(model, pairs)
    assert trainer.global_step == 2
    assert trainer.callback_metrics["val/loss"].isfinite()
    start = dict(model.untrained_copy().encoder.named_parameters())
    assert any(not now.equal(start[key]) for key, now in model.encoder.named_parameters())

    trainer.save_checkpoint(tmp_path / "last.ckpt")
    loaded = type(model).load_from_checkpoint(tmp_path / "last.ckpt", weights_only=True)
    inputs = next(iter(pairs.pair_batches("val", 4))).anchor
    features = model.eval()(inputs)
    assert features.ndim == 2
    torch.testing.assert_close(loaded.cpu().eval()(inputs), features)


@pytest.mark.parametrize("name", TRAINABLE)
def test_it_keeps_torchs_optimizer_and_exports_for_any_batch(
    name, make_data, make_trainer, tmp_path
):
    pairs = make_data("CIFAR10DataModule")
    model = small(name, optimizer=partial(torch.optim.SGD, lr=1e-3, momentum=0.5))
    trainer = make_trainer(max_steps=2, limit_val_batches=0)
    trainer.fit(model, pairs)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    loaded = type(model).load_from_checkpoint(tmp_path / "last.ckpt").cpu().eval()
    assert loaded.make_optimizer().defaults["momentum"] == 0.5

    images = next(iter(pairs.pair_batches("val", 5))).anchor
    any_batch = [{0: torch.export.Dim.AUTO}]
    program = torch.export.export(loaded, (images[:2].clone(),), dynamic_shapes=any_batch)
    torch.testing.assert_close(program.module()(images), model.eval()(images), atol=1e-4, rtol=1e-4)


def test_a_loader_that_can_be_read_once_loses_no_batch(make_trainer):
    def batches():
        return (torch.randn(2, 8, 3).unbind() for _ in range(3))

    trainer = make_trainer(max_epochs=1, limit_val_batches=0)
    trainer.fit(methods.VICReg(input_shape=[3]), batches())
    assert trainer.global_step == 3
    with pytest.raises(InputError, match="input_shape"):
        make_trainer(max_epochs=1).fit(methods.VICReg(), batches())
