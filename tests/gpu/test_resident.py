"""Data that is kept on the device gives the batches that streaming gives."""

import warnings
import weakref

import pytest
import torch
from lightning import LightningModule

from lightning_atlas.data.episodes.frames import Frames
from lightning_atlas.errors import AtlasWarning
from lightning_atlas.gpu import FastPath, fast_path, resident
from tests.gpu.small_data import KINDS, small_data


def only_data(memory_share=0.5):
    return FastPath(bf16=False, tf32=False, compile=False, memory_share=memory_share)


class Recorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch, batch_idx):
        self.seen += batch
        return self.weight.clone()

    def validation_step(self, batch, batch_idx):
        data = self.trainer.datamodule
        self.seen += [*batch, *data.pair_batches("test", 5)[0], *data.labelled_batches("val")[0]]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.fixture
def batches(make_trainer, accelerator):
    def run(data, plugin=None):
        options = {"max_steps": 12, "val_check_interval": 6, "check_val_every_n_epoch": None}
        trainer = make_trainer(
            accelerator=accelerator, devices=1, limit_val_batches=1, plugins=plugin, **options
        )
        trainer.fit(model := Recorder(), data)
        return [tensor.cpu() for tensor in model.seen]

    return run


@pytest.mark.parametrize("kind", KINDS)
def test_the_batches_are_the_streamed_ones(kind, batches, tmp_path, atari_cache, monkeypatch):
    data, gathers, take_rows = (
        small_data(kind, tmp_path / kind, atari_cache),
        [],
        resident.take_rows,
    )
    monkeypatch.setattr(resident, "take_rows", lambda *a: gathers.append(1) or take_rows(*a))
    monkeypatch.setattr(resident, "_BYTES_AT_ONCE", 40_000)
    streamed = batches(data)
    assert not gathers
    torch.testing.assert_close(batches(data, only_data()), streamed, rtol=0, atol=0)
    assert len(gathers) >= 12


def test_frames_are_decoded_once_and_let_go_afterwards(batches, atari_cache, monkeypatch):
    data, decoded, read = small_data("atari", None, atari_cache), [], Frames.read
    monkeypatch.setattr(Frames, "read", lambda s, i: decoded.append(len(i)) or read(s, i))
    tables, take_rows = weakref.WeakSet(), resident.take_rows
    monkeypatch.setattr(
        resident, "take_rows", lambda t, i: tables.add(t.untyped_storage()) or take_rows(t, i)
    )
    batches(data, only_data())
    budget = data.budget()
    assert sum(decoded) == budget["pretrain_frames"] + budget["probe_frames"] + 3  # For shapes.
    assert not tables
    assert len(next(iter(data.trainer.train_dataloader)).anchor) == 8
    assert data.labelled_batches("val")[0][0].is_cpu


def test_what_exceeds_the_share_is_streamed_and_said_once(batches, atari_cache, monkeypatch):
    data = small_data("atari", None, atari_cache)
    streamed = batches(data)
    room_for_one_table = 1.5 * data.budget()["pretrain_frames"] * 210 * 160
    monkeypatch.setattr(fast_path, "free_bytes", lambda *_: 4 * room_for_one_table)
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.testing.assert_close(batches(data, only_data(0.25)), streamed, rtol=0, atol=0)
    (message,) = (str(w.message) for w in caught if w.category is AtlasWarning)
    assert message.startswith(f"FastPath streams {data.budget()['probe_frames']} frames")


def test_a_recording_that_is_scaled_anew_is_kept_anew(make_trainer, tmp_path):
    """A checkpoint's scaling arrives after the first batch has been looked at."""
    data = small_data("recording", tmp_path, None)
    data.trainer = make_trainer(plugins=only_data())
    data.trainer.state.status = "running"
    before = data.labelled_batches("val")[0][0]
    state = data.state_dict()
    data.load_state_dict(state | {"scales": [2 * scale for scale in state["scales"]]})
    torch.testing.assert_close(data.labelled_batches("val")[0][0], before / 2)
