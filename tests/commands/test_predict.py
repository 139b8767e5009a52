import numpy as np
import pytest
import torch
from lightning import Trainer

from lightning_atlas.callbacks import KernelPCA
from lightning_atlas.commands.predict import predict
from lightning_atlas.contracts import Variable
from lightning_atlas.data import RegionsDataModule, SequenceDataModule
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.evaluation.eigenbasis import Eigenbasis
from lightning_atlas.methods import KernelContrastive

SIGNAL = 5 + np.sin(np.arange(600) / 3)[:, None] + np.random.default_rng(0).normal(size=(600, 2))


def windows(signal):
    return SequenceDataModule.from_arrays(signal, window=4, batch_size=16)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    model, data = KernelContrastive(), windows(SIGNAL)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(
        accelerator="cpu",
        default_root_dir=folder,
        max_steps=3,
        limit_val_batches=0,
        callbacks=[KernelPCA(num_components=3, max_features=8)],
        **quiet,
    )
    trainer.fit(model, data)
    trainer.save_checkpoint(folder / "checkpoints" / "last.ckpt")
    return model.eval(), data, folder / "checkpoints" / "last.ckpt"


def test_a_short_new_recording_gets_the_values_it_had_in_training(run, make_trainer, tmp_path):
    model, data, checkpoint = run
    new = windows(SIGNAL[100:110])
    output = tmp_path / "p.npz"
    predict(make_trainer(), KernelContrastive(), new, checkpoint, output)
    inputs = data.prediction_batches()[0][0][100:107]
    basis = Eigenbasis.load(checkpoint.parent.parent / "eigenbasis.pt", model)
    with np.load(output) as file, torch.no_grad():
        np.testing.assert_allclose(file["embeddings"], model(inputs), atol=1e-6)
        np.testing.assert_allclose(file["eigenfunctions"], basis(inputs), atol=1e-4)
        assert file["rows"].tolist() == list(range(2, 9))


def test_the_basis_of_other_weights_is_left_out(run, make_trainer, tmp_path):
    checkpoint = torch.load(run[2])
    checkpoint["state_dict"]["encoder.1.weight"] *= 2
    other = run[2].with_name("other.ckpt")
    torch.save(checkpoint, other)
    with pytest.warns(AtlasWarning, match="No eigenfunctions.*other weights"):
        predict(make_trainer(), KernelContrastive(), windows(SIGNAL), other, tmp_path / "p.npz")
    with np.load(tmp_path / "p.npz") as file:
        assert set(file) == {"format", "embeddings", "names", "rows"}


class LabelledRegions(RegionsDataModule):
    def label_variables(self):
        return [Variable("cell")]

    def labelled_batches(self, split):
        return [(self.grid_inputs()[0], None)]


@pytest.mark.parametrize("kind", [RegionsDataModule, LabelledRegions])
def test_data_without_names_gives_its_test_split(kind, make_trainer, tmp_path):
    model, data = KernelContrastive(), kind(batch_size=8)
    trainer = make_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(model, data)
    checkpoint = tmp_path / "checkpoints" / "last.ckpt"
    trainer.save_checkpoint(checkpoint)
    predict(make_trainer(), KernelContrastive(), data, checkpoint, tmp_path / "p.npz")
    pairs = data.pair_batches("test", len(data.pair_source("test")))
    batches = data.labelled_batches("test") if kind is LabelledRegions else pairs
    inputs = torch.cat([batch[0] for batch in batches])
    with np.load(tmp_path / "p.npz") as file, torch.no_grad():
        np.testing.assert_allclose(file["embeddings"], model(inputs), atol=1e-6)
        assert file["rows"].tolist() == list(range(len(inputs)))


def test_only_a_file_that_is_named_is_replaced(run, make_trainer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    predict(make_trainer(), KernelContrastive(), windows(SIGNAL), run[2], None)
    first = (tmp_path / "predictions.npz").read_bytes()
    with pytest.raises(InputError, match="would be overwritten"):
        predict(make_trainer(), KernelContrastive(), windows(SIGNAL[:50]), run[2], None)
    assert (tmp_path / "predictions.npz").read_bytes() == first
    predict(make_trainer(), KernelContrastive(), windows(SIGNAL[:50]), run[2], "predictions.npz")
    with np.load("predictions.npz") as file:
        assert len(file["embeddings"]) == 47


def test_what_does_not_fit_is_refused(run, make_trainer, tmp_path):
    good = {"model": KernelContrastive(), "ckpt_path": run[2], "output": tmp_path / "p.npz"}
    for change, message in [
        ({"ckpt_path": None}, "Add --ckpt_path"),
        ({"output": tmp_path / "p.csv"}, "must name a .npz"),
        ({"data": SequenceDataModule(tmp_path / "p.npz")}, "would be overwritten"),
        ({"model": KernelContrastive(embedding_dim=3)}, "do not fit this KernelContrastive"),
        ({"data": windows(SIGNAL[:, 0])}, "has 1 channels, and the model was trained on 2"),
        ({"data": RegionsDataModule()}, "does not fit inputs"),
    ]:
        with pytest.raises(InputError, match=message):
            predict(make_trainer(), **good | {"data": windows(SIGNAL)} | change)
    assert not list(tmp_path.iterdir())


def test_new_data_does_not_stand_in_for_the_scaling_of_training(run, make_trainer, tmp_path):
    checkpoint = torch.load(run[2])
    del checkpoint["SequenceDataModule"]  # As after training on one's own loaders.
    checkpoint["lightning_atlas"]["data_history"] = []
    torch.save(checkpoint, path := tmp_path / "own.ckpt")
    with pytest.raises(InputError, match="its scaling is unknown"):
        predict(make_trainer(), KernelContrastive(), windows(SIGNAL), path, tmp_path / "p.npz")
