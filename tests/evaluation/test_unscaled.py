import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view

from lightning_atlas.callbacks import Eigenbasis, KernelPCA
from lightning_atlas.data import SequenceDataModule
from lightning_atlas.errors import AtlasWarning
from lightning_atlas.evaluation.unscaled import TrainingUnits
from lightning_atlas.methods import KernelContrastive, SpIN

RELEASED = Path(__file__).parents[1] / "formats" / "format_1" / "run"
NOISE = np.random.default_rng(0).normal(size=(20_000, 3))
SIGNALS = {
    "volts": 1e-5 * NOISE,
    "microvolts": 15 * NOISE,
    "counts": 1000 + 200 * NOISE,
    "millivolts": 0.08 * NOISE - 0.33,
    "drift": NOISE.cumsum(0)[:, :1] / 2000,
    "bursts": 0.02 * NOISE * np.exp(3 * np.sin(np.arange(len(NOISE)) / 500))[:, None],
}


def units_and_windows(signal):
    low, centres, high = np.quantile(signal, [0.25, 0.5, 0.75], axis=0)
    scales = (high - low) / 1.349
    both = signal, ((signal - centres) / scales).clip(-20, 20)
    units = TrainingUnits(tuple(centres), tuple(scales))
    return units, *(sliding_window_view(values, 32, axis=0) for values in both)


def batches(windows):
    rng = np.random.default_rng(0)
    for size in (1, 1, 1, 8, 64, 256) * 3:
        yield windows[rng.integers(len(windows), size=size)]
        yield windows[rng.integers(len(windows) - size) :][:size]


@pytest.mark.parametrize("name", SIGNALS)
def test_raw_windows_are_noticed_and_scaled_ones_never_are(name):
    units, raw, scaled = units_and_windows(SIGNALS[name])
    assert units.look_raw(raw[np.random.default_rng(0).integers(len(raw), size=128)])
    for batch in batches(scaled):
        assert not units.look_raw(batch)
        assert not replace(units, is_by_recording=True).look_raw(batch)
        spiked = batch.copy()
        spiked[..., 5:8] = 500
        assert not units.look_raw(spiked)


@pytest.mark.parametrize("name", ["volts", "counts"])
def test_plainly_raw_units_show_in_any_batch_even_if_training_had_other_units(name):
    units, raw, _ = units_and_windows(SIGNALS[name])
    data = SequenceDataModule.from_arrays(NOISE, scale_by="recording")
    for known in (units, TrainingUnits.in_checkpoint({"data": data.state_dict()})):
        assert all(map(known.look_raw, batches(raw)))
        assert not known.look_raw(np.zeros((4, 3, 32)))
        assert not known.look_raw(np.full((4, 3, 32), 20.0))


def test_a_real_ecg_in_millivolts(real_data):
    signal = np.loadtxt(real_data / "ecg_mitbih_100.csv", delimiter=",", skiprows=1)[:, 1:3]
    units, raw, scaled = units_and_windows(signal)
    assert units.look_raw(raw[::200])
    assert units.look_raw(raw[:2000:4])
    assert not any(map(units.look_raw, batches(scaled)))


def test_a_released_checkpoint_tells_its_model_and_its_basis_the_units(tmp_path):
    checkpoint = torch.load(RELEASED / "checkpoints/last.ckpt")
    checkpoint["SequenceDataModule"] |= {"centres": [1000.0] * 2, "scales": [200.0] * 2}
    torch.save(checkpoint, tmp_path / "counts.ckpt")
    model = SpIN.load_from_checkpoint(tmp_path / "counts.ckpt")
    basis, scaled = Eigenbasis.load(RELEASED / "eigenbasis.pt", model), torch.randn(6, 2, 4)
    for function in (model, basis):
        with pytest.warns(AtlasWarning, match="look like the raw recording.*load_run") as caught:
            function(1000 + 200 * scaled)
        assert len(caught) == 1
        with warnings.catch_warnings(action="error"):
            function(scaled)
    exported = torch.export.export(model, (scaled,)).module()
    torch.testing.assert_close(exported(scaled), model(scaled))
    assert torch.func.vmap(torch.func.jacrev(model))(scaled[:, None]).isfinite().all()


@pytest.mark.parametrize("is_still_attached", [True, False])
def test_the_basis_of_a_model_in_memory_warns_too(is_still_attached, make_trainer, tmp_path):
    signal, model = SIGNALS["volts"][:600], KernelContrastive()
    callbacks = [KernelPCA(num_components=3, max_features=8)]
    options = {
        "max_steps": 2,
        "limit_val_batches": 0,
        "enable_checkpointing": not is_still_attached,
    }
    trainer = make_trainer(callbacks=callbacks, **options)
    trainer.fit(model, SequenceDataModule.from_arrays(signal, window=4, batch_size=16))
    model.trainer = trainer if is_still_attached else None
    with pytest.warns(AtlasWarning, match="look like the raw recording"):
        Eigenbasis.load(tmp_path / "eigenbasis.pt", model)(torch.tensor(signal[:4].T[None]))
