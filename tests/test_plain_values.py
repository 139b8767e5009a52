"""Values as a sweep over `np.logspace`, a Hydra config or a DataFrame gives them."""

import inspect
from collections import Counter, UserDict, UserList
from enum import Enum
from functools import partial

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR

from lightning_atlas import load_run
from lightning_atlas.callbacks import Discrepancy, FeatureMonitor, KernelPCA, LinearProbe, RunReport
from lightning_atlas.contracts import Variable
from lightning_atlas.data import ImageFolderDataModule, RegionsDataModule, SequenceDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.estimators import PairEigenfunctions
from lightning_atlas.methods import KernelContrastive, VICReg
from lightning_atlas.networks.temporal import TemporalConvNet
from lightning_atlas.runs.record_files import load_record
from lightning_atlas.storage import load_tensors, save_tensors
from tests.callbacks.strangers import Episodes, Labelled, Stranger

NOISE = np.random.default_rng(0).normal(size=(1500, 2))


def with_numpy(kind, **given):
    """With NumPy's type for every number, the defaults too."""
    parameters = inspect.signature(kind).parameters.items()
    arguments = {name: own.default for name, own in parameters if own.default is not own.empty}
    numbers = {n: np.array(v)[()] for n, v in (arguments | given).items() if np.isscalar(v)}
    return kind(**given | numbers)


def plainly(kind, **given):
    return kind(**given)


def fitted(folder, model, data, callbacks, **options):
    steps = {"max_steps": 2, "val_check_interval": 2, "limit_val_batches": 1}
    trainer = L.Trainer(
        default_root_dir=folder, logger=False, callbacks=callbacks, **steps, **options
    )
    trainer.fit(model, data)
    return trainer


@pytest.fixture(autouse=True)
def _no_pages(monkeypatch):
    monkeypatch.setattr("lightning_atlas.callbacks.run_report.write_report", lambda *_: [])
    monkeypatch.setattr("lightning_atlas.callbacks.base.Measurement.draw", lambda *_, **__: None)


def test_a_run_is_the_same_and_opens_again(tmp_path):
    table = pd.DataFrame(NOISE, columns=["a", "b"]).assign(stage=np.arange(1500) // 50 % 2)
    table.to_csv(path := tmp_path / "table.csv", index=False)
    runs = []
    for make in (plainly, with_numpy):
        L.seed_everything(0)
        options = {"label_columns": "stage", "window": 4, "batch_size": 16, "sampling_rate": 50.0}
        data = make(SequenceDataModule, path=path, **options)
        callbacks = [*map(make, (LinearProbe, KernelPCA, Discrepancy)), report := RunReport()]
        fitted(folder := tmp_path / make.__name__, make(KernelContrastive), data, callbacks)
        runs.append((load_run(folder), report.record.stored()))
    (plain, its_record), (other, record) = runs
    assert other.metrics == plain.metrics
    assert (record["config"], record["data"]) == (its_record["config"], its_record["data"])


def test_a_method_loads_from_a_checkpoint_of_weights_alone(tmp_path):
    trainer = fitted(tmp_path, with_numpy(KernelContrastive), RegionsDataModule(), [])
    trainer.save_checkpoint(path := tmp_path / "weights.ckpt", weights_only=True)
    loaded = KernelContrastive.load_from_checkpoint(path, weights_only=True)
    assert loaded.hparams == trainer.lightning_module.hparams


@pytest.mark.parametrize("callback", [RunReport, LinearProbe])
def test_a_users_schedule_may_give_numpy_rates(tmp_path, callback):
    class Scheduled(Stranger):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            return [optimizer], [LambdaLR(optimizer, lambda step: np.cos(step))]

    trainer = fitted(tmp_path, Scheduled(), Labelled(), [callback()])
    stored = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)
    (group,) = stored["optimizer_states"][0]["param_groups"]
    assert group["lr"] == trainer.optimizers[0].param_groups[0]["lr"]


def test_a_stored_file_needs_no_pickle(tmp_path):
    save_tensors({"classes": tuple(np.unique(["b", "a"]))}, tmp_path / "probe.pt")
    assert load_tensors(tmp_path / "probe.pt") == {"classes": ("a", "b")}


def test_arrays_and_indexes_are_lists():
    table = pd.DataFrame(NOISE, columns=["a", "b"])
    options = {"feature_columns": table.columns[:1], "missing_values": np.array([-9, -99])}
    data = SequenceDataModule.from_arrays(table, **options)
    assert data.state_dict()["stated"]["marks"] == {"a": [-9, -99]}
    assert ImageFolderDataModule("a", intensity_range=np.arange(2)).intensity_range == [0, 1]


def test_the_estimator_gives_the_same():
    options = {"window": 2, "max_steps": 5, "random_state": 0}
    plain, other = (make(PairEigenfunctions, **options) for make in (plainly, with_numpy))
    assert np.array_equal(other.fit_transform(NOISE), plain.fit_transform(NOISE))


@pytest.mark.parametrize("size", [(8, 8), "8"])
def test_what_is_not_one_number_is_refused(size):
    with pytest.raises(InputError, match="image_size must be one number"):
        ImageFolderDataModule("a", image_size=size)


@pytest.mark.parametrize("widths", [UserList([8]), range(8, 9), np.array([8])])
def test_a_method_given_any_sequence_opens_again(tmp_path, widths):
    """Like OmegaConf's containers, UserList and UserDict are no list and no dict."""
    fitted(tmp_path, VICReg(hidden_widths=widths), RegionsDataModule(), [RunReport()])
    load_run(tmp_path)


def test_the_datas_arguments_are_stored(tmp_path):
    table = pd.DataFrame(NOISE, columns=["a", "b"]).assign(visit=np.arange(1500) // 250)
    table.to_csv(path := tmp_path / "table.csv", index=False)
    given = {
        "recording_columns": UserList(["visit"]),
        "feature_columns": {"b", "a"},
        "missing_values": UserDict(a=UserList([-9])),
        "scale_by": Enum("By", {"OWN": "recording"}, type=str).OWN,
    }
    data = SequenceDataModule(path, window=4, batch_size=16, **given)
    fitted(tmp_path, VICReg(), data, [report := RunReport()])
    stored = report.record.config["data"]["init_args"]
    assert [stored[name] for name in given] == [["visit"], ["a", "b"], {"a": [-9]}, "recording"]
    assert len(load_run(tmp_path).transform(table))


def test_an_encoder_and_an_optimizer_of_a_sweep_are_rebuilt():
    encoder = TemporalConvNet(2, widths=list(np.array([4, 4])))
    optimizer = partial(torch.optim.SGD, lr=np.float64(0.1))
    model = VICReg(encoder=encoder, optimizer=optimizer, input_shape=(2, 8))
    model.configure_optimizers()
    assert model.hparams.keys() >= {"encoder", "optimizer"}


def test_a_datamodule_may_answer_with_pandas_and_numpy(tmp_path):
    class FromTable(Episodes):
        def label_variables(self):
            return [
                Variable("class", UserList("x"), classes=np.array([*"abc"])),
                Variable("sum", task="regression"),
            ]

        def label_episodes(self, split):
            return pd.Series(super().label_episodes(split)).rename(lambda row: row + 7)

        def budget(self):
            return {"classes": Counter("aab"), "fingerprint": 123}

    fitted(tmp_path, Stranger(), FromTable(), [LinearProbe(), RunReport()])
    assert load_record(tmp_path).data["classes"] == {"a": 2, "b": 1}
    load_tensors(tmp_path / "probes/probe.pt")


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (FeatureMonitor, "num_samples"),
        (KernelPCA, "num_pairs"),
        (LinearProbe, "max_epochs"),
        (VICReg, "embedding_dim"),
    ],
)
def test_a_count_written_as_a_float_is_refused_at_once(kind, name):
    with pytest.raises(InputError, match=f"{name} must be a whole number"):
        kind(**{name: 1e4})
