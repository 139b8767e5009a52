"""Everyday uses of one's own Trainer, module and loaders, each against the known answer."""

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_atlas import load_run
from lightning_atlas.callbacks import KernelPCA, LinearProbe, RunReport
from lightning_atlas.errors import InputError
from tests.callbacks.strangers import SPLITS, Labelled, Stranger, Transparent, pairs, samples


@pytest.fixture(autouse=True)
def _no_pages(monkeypatch):
    monkeypatch.setattr("lightning_atlas.callbacks.run_report.write_report", lambda *_: [])


def probe(relabel=lambda classes: classes, is_sorted=False):
    made = {}
    for seed, split in enumerate(SPLITS):
        inputs, classes, _ = samples(600, seed)
        order = classes.argsort(stable=True) if is_sorted else torch.arange(600)
        data = TensorDataset(inputs[order], relabel(classes[order]))
        made[f"{split}_loader"] = DataLoader(data, 64)
    return LinearProbe(["converged"], baseline=False, **made)


def renamed(classes):
    return (classes + 1) % 3


class BestEarly(Stranger):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", abs(self.current_epoch - 1.0))


def fit(make_trainer, model, *callbacks, epochs=1, **options):
    trainer = make_trainer(
        max_epochs=epochs, callbacks=list(callbacks), enable_checkpointing=True, **options
    )
    trainer.fit(model, pairs(), pairs())
    return trainer


def test_runs_that_share_a_folder_keep_their_own_probes(make_trainer):
    for relabel in (torch.clone, renamed):
        saver = ModelCheckpoint(monitor="val_loss")
        trainer = fit(make_trainer, model := BestEarly(), probe(relabel), saver, epochs=3)
        (own,) = trainer.test(model, pairs(), "best", verbose=False)
        assert own["test/probe/accuracy"] > 0.8
    later = make_trainer(callbacks=probe())
    (other,) = later.test(BestEarly(), pairs(), saver.best_model_path, verbose=False)
    assert other["test/probe/accuracy"] < 0.2 < 0.8 < other["test/refitted/probe/accuracy"]


def test_a_new_callback_names_its_refit_also_for_weights_in_memory(make_trainer, tmp_path):
    fit(make_trainer, model := Stranger(), probe(), epochs=2)
    later = make_trainer(callbacks=probe(renamed), default_root_dir=tmp_path / "elsewhere")
    (other,) = later.test(model, pairs(), verbose=False)
    assert other["test/probe/accuracy"] < 0.2 < 0.8 < other["test/refitted/probe/accuracy"]


def test_the_start_is_found_for_a_module_loaded_from_the_trainers_checkpoint(make_trainer):
    saver = ModelCheckpoint(monitor="val_loss")
    trainer = fit(make_trainer, BestEarly(), callback := probe(), saver, epochs=3)
    by_path = trainer.test(BestEarly(), pairs(), "best", verbose=False)
    loaded = BestEarly.load_from_checkpoint(saver.best_model_path)
    assert trainer.test(loaded, pairs(), verbose=False) == by_path
    assert callback.findings.control == "starting weights"
    trainer.test(BestEarly(), pairs(), verbose=False)
    assert callback.findings.control == "random weights"


def test_runs_that_are_opened_with_one_module_keep_their_own_weights(make_trainer, tmp_path):
    class Scales(Stranger):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            batch[0] = batch[0] / 10
            return batch

    models, shared, inputs = [Scales(), Scales()], Scales(), samples(5, 0)[0]
    for number, model in enumerate(models):
        fit(make_trainer, model, RunReport(), default_root_dir=tmp_path / str(number))
    runs = [load_run(tmp_path / str(number), model=shared) for number in range(2)]
    for run, model in zip(runs, models, strict=True):
        torch.testing.assert_close(run.transform(inputs), model.eval()(inputs / 10))


def test_one_hot_labels_are_refused(make_trainer):
    trainer = make_trainer(callbacks=probe(nn.functional.one_hot))
    with pytest.raises(InputError, match=r"one-hot.*argmax"):
        trainer.test(Transparent(), pairs(), verbose=False)


def test_sorting_the_test_set_by_class_leaves_its_error_about_the_same(make_trainer):
    class SeesTwo(Stranger):
        def forward(self, inputs):
            return inputs[:, :2]

        def untrained_copy(self):
            return SeesOne()

    class SeesOne(Stranger):
        def forward(self, inputs):
            return inputs[:, :1]

    errors = []
    for is_sorted in (False, True):
        callback = probe(is_sorted=is_sorted)
        make_trainer(callbacks=callback).test(SeesTwo(), pairs(), verbose=False)
        errors.append(callback.findings.scores["probe/accuracy"].difference.error)
    assert errors[1] == pytest.approx(errors[0], rel=0.6)


def test_the_closing_table_has_the_metrics_of_several_loaders(make_trainer, capsys):
    class Logs(Stranger):
        def test_step(self, batch, batch_idx, dataloader_idx):
            self.log("test_acc", 0.25 + dataloader_idx / 2)

    make_trainer(callbacks=RunReport()).test(Logs(), [pairs(), pairs()], verbose=False)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["acc/dataloader_idx_0", "0.250"] in rows
    assert ["acc/dataloader_idx_1", "0.750"] in rows


def test_the_closing_table_says_when_its_scores_are_of_an_earlier_step(make_trainer, capsys):
    fit(make_trainer, Stranger(), probe(), RunReport(), epochs=3, check_val_every_n_epoch=2)
    assert "The validation scores are of step 16" in capsys.readouterr().out


def test_your_callbacks_record_is_not_taken_for_the_runs(make_trainer):
    class Recorder(Callback):
        def record(self): ...

    trainer = make_trainer(callbacks=[Recorder(), KernelPCA(num_components=2)])
    (scores,) = trainer.test(Stranger(), Labelled(), verbose=False)
    assert "test/spectrum/held_out_mean" in scores
