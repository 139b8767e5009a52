"""Weights get the control and the probe of their own fit, however they are loaded."""

import csv
from argparse import Namespace
from copy import deepcopy
from itertools import repeat
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from lightning_atlas import load_run
from lightning_atlas.callbacks import FeatureMonitor, LinearProbe, RunReport
from lightning_atlas.cli import main
from lightning_atlas.contracts import Variable
from lightning_atlas.copies import unsaved_tensors
from lightning_atlas.errors import InputError
from lightning_atlas.runs.observed import plain

AUC, CONTROL = "test/probe/auc", "test/untrained/probe/auc"


class Fold(L.LightningDataModule):
    def __init__(self, sign=1):
        super().__init__()
        inputs = torch.randn(3, 200, 6, generator=torch.Generator().manual_seed(0))
        parts = [TensorDataset(x, (sign * x[:, :3].sum(1) > 0).long()) for x in inputs]
        self.parts = dict(zip(("train", "val", "test"), parts, strict=True))

    def label_variables(self):
        return [Variable("side")]

    def labelled_batches(self, split):
        return DataLoader(self.parts[split], 50)

    def train_dataloader(self):
        return self.labelled_batches("train")

    val_dataloader = test_dataloader = train_dataloader


class Mine(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 1)

    def forward(self, inputs):
        return self.layer(inputs)

    def training_step(self, batch, _):
        return (self(batch[0])[:, 0] - batch[1]).square().mean()

    def validation_step(self, batch, _):
        self.log("epoch_number", float(self.current_epoch))

    def test_step(self, batch, batch_idx): ...

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def auc(model, sign=1):
    """That of a probe on one feature, fitted on `Fold(1)` and scored on `Fold(sign)`."""
    (x, y), (new, truth) = Fold().parts["train"].tensors, Fold(sign).parts["test"].tensors
    way = 1 if roc_auc_score(y, model(x).detach()) > 0.5 else -1
    return pytest.approx(roc_auc_score(truth, way * model(new).detach()), abs=1e-3)


@pytest.fixture
def trainer(tmp_path):
    L.seed_everything(0)

    def make(*more):
        callbacks = [LinearProbe("converged", baseline=False), *more]
        return L.Trainer(max_epochs=2, logger=CSVLogger(tmp_path), callbacks=callbacks)

    return make


def first_epoch(**options):
    return ModelCheckpoint(monitor="epoch_number", **options)


def test_a_new_trainer_scores_loaded_weights_with_their_own_probe(trainer):
    start = deepcopy(model := Mine())
    (fitting := trainer()).fit(model, Fold())
    loaded = Mine.load_from_checkpoint(fitting.checkpoint_callback.best_model_path)
    (found,) = trainer().test(loaded, Fold(-1))
    assert (found[AUC], found[CONTROL]) == (auc(model, -1), auc(start, -1))


@pytest.mark.parametrize("by_hand", [False, True])
def test_weights_of_an_earlier_fold_get_its_control(trainer, by_hand):
    start, saver = deepcopy(model := Mine()), first_epoch(save_weights_only=True)
    trainer(saver).fit(model, Fold())
    (second := trainer()).fit(model := Mine(), Fold(-1))
    if by_hand:
        model.load_state_dict(torch.load(saver.best_model_path)["state_dict"])
    (found,) = second.test(model, Fold(), ckpt_path=None if by_hand else saver.best_model_path)
    assert (found[AUC], found[CONTROL]) == (auc(model), auc(start))


def test_an_earlier_fold_is_not_given_a_probe_of_the_last_folds_data(trainer):
    trainer(saver := first_epoch()).fit(Mine(), Fold())
    (second := trainer()).fit(model := Mine(), Fold(-1))
    other = Fold()
    other.parts["train"], other.parts["val"] = other.parts["val"], other.parts["train"]
    (found,) = second.test(model, other, ckpt_path=saver.best_model_path)
    assert AUC not in found or found[AUC] == auc(model)


def test_load_run_finds_the_control_of_a_checkpoint_of_weights_only(trainer):
    start, inputs = deepcopy(model := Mine()), torch.randn(4, 6)
    trainer(report := RunReport(), ModelCheckpoint(save_weights_only=True)).fit(model, Fold())
    control = load_run(report.folder, model=Mine(), data=Fold(), untrained=True)
    torch.testing.assert_close(control.transform(inputs), start(inputs))


def test_a_trainers_second_model_has_its_start_as_control(trainer):
    (both := trainer()).fit(Mine(), Fold())
    both.fit_loop.max_epochs, start = 4, deepcopy(model := Mine())
    both.fit(model, Fold())
    assert both.test(model, Fold())[0][CONTROL] == auc(start)


@pytest.mark.parametrize("seed", range(4))
def test_a_balancing_sampler_does_not_change_the_commonest_class(trainer, seed):
    inputs = torch.randn(300, 6, generator=torch.Generator().manual_seed(seed))
    rows = TensorDataset(inputs, labels := (inputs[:, 0] > 1.3).long())
    sampler, plain = WeightedRandomSampler(1 / labels.bincount()[labels], 300), DataLoader(rows, 50)
    balanced = DataLoader(rows, 50, sampler=sampler)
    probe = LinearProbe(train_loader=balanced, val_loader=plain, test_loader=plain)
    (testing := trainer()).callbacks[0] = probe
    (found,) = testing.test(Mine(), plain)
    assert found["test/majority/accuracy"] == pytest.approx(1 - labels.float().mean())


def test_without_checkpoints_no_weights_are_written_and_the_probe_is_still_found(trainer, tmp_path):
    fitting = L.Trainer(
        max_epochs=1,
        logger=CSVLogger(tmp_path),
        callbacks=LinearProbe("converged", baseline=False),
        enable_checkpointing=False,
    )
    fitting.fit(model := Mine(), Fold())
    (path,) = tmp_path.rglob("start.pt")
    assert [start["weights"] for start in torch.load(path).values()] == [{}]
    (found,) = (testing := trainer()).test(deepcopy(model), Fold(-1))
    assert found[AUC] == auc(model, -1)
    assert testing.callbacks[0].findings.control == "random weights"


class Unsupervised(Mine):
    def training_step(self, batch, _):
        return (self(batch[0])[:, 0] - batch[0][:, :3].sum(1)).square().mean()


@pytest.mark.parametrize("sign", [1, -1])
def test_equal_weights_do_not_get_a_probe_of_another_fits_labels(trainer, sign):
    start = Unsupervised()
    for own in (1, -1):
        trainer().fit(model := deepcopy(start), Fold(own))
    (found,) = trainer().test(deepcopy(model), Fold(sign))
    assert (found[AUC], found[CONTROL]) == (auc(model), auc(start))


def test_a_fit_does_not_claim_the_weights_that_it_left_unchanged(trainer):
    start = deepcopy(model := Mine())
    trainer().fit(model, Fold())
    frozen = deepcopy(model)
    frozen.configure_optimizers = lambda: torch.optim.SGD(frozen.parameters(), 0.0)
    (second := trainer()).fit(frozen, Fold(-1))
    (found,) = second.test(frozen, Fold(-1))
    assert (found[AUC], found[CONTROL]) == (auc(model), auc(model))
    (found,) = trainer().test(deepcopy(model), Fold())
    assert (found[AUC], found[CONTROL]) == (auc(model), auc(start))


def test_a_checkpoint_that_your_callback_saved_keeps_its_start(trainer, tmp_path):
    class Saver(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.save_checkpoint(tmp_path / "mine.ckpt")

    start, inputs, report = deepcopy(model := Mine()), torch.randn(4, 6), RunReport()
    (fitting := trainer(Saver(), report)).callbacks.pop()
    assert not fitting.checkpoint_callbacks
    fitting.fit(model, Fold())
    path = tmp_path / "mine.ckpt"
    assert trainer().test(Mine(), Fold(), ckpt_path=path)[0][CONTROL] == auc(start)
    control = load_run(report.folder, model=Mine(), data=Fold(), checkpoint=path, untrained=True)
    torch.testing.assert_close(control.transform(inputs), start(inputs))


def test_going_on_after_a_checkpoint_without_a_start_makes_none(trainer):
    (plain := trainer()).callbacks.pop(0)
    plain.fit(Mine(), Fold())
    model, resumed = Mine(), trainer()
    for epochs, path in ((3, plain.checkpoint_callback.best_model_path), (4, None)):
        resumed.fit_loop.max_epochs = epochs
        resumed.fit(model, Fold(), ckpt_path=path)
    assert resumed.callbacks[0].findings.control == "random weights"


def test_a_measurement_within_another_callback_measures(trainer):
    probe, outer = (fitting := trainer()).callbacks[0], L.Callback()
    for hook in ("setup", "on_fit_start", "on_validation_epoch_end", "teardown"):
        setattr(outer, hook, getattr(probe, hook))
    fitting.callbacks[0] = outer
    fitting.fit(Mine(), Fold())
    assert "val/probe/auc" in fitting.callback_metrics


def test_predicting_leaves_a_measurement_its_folder(trainer):
    (fitting := trainer()).fit(model := Mine(), Fold())
    fitting.predict(model, DataLoader(torch.randn(4, 6)))
    assert (fitting.callbacks[0].folder / "probes").is_dir()


def test_a_fast_dev_run_writes_no_weights(tmp_path):
    probe = LinearProbe("converged", baseline=False)
    L.Trainer(fast_dev_run=True, default_root_dir=tmp_path, callbacks=probe).fit(Mine(), Fold())
    (path,) = tmp_path.rglob("start.pt")
    assert [start["weights"] for start in torch.load(path).values()] == [{}]


def test_a_second_trainer_knows_how_the_weights_that_it_tests_were_trained(trainer):
    trainer(RunReport()).fit(model := Mine(), Fold())
    trainer(report := RunReport()).test(model, Fold())
    assert (report.record.budget.steps, report.record.training.seed) == (8, 0)
    inputs, run = torch.randn(4, 6), load_run(report.folder, model=Mine(), data=Fold())
    torch.testing.assert_close(run.transform(inputs), model(inputs))
    nn.init.ones_(model.layer.weight)
    trainer(report := RunReport()).test(model, Fold())
    assert report.record.budget.steps is None


def test_a_second_trainer_keeps_the_names_of_a_new_tasks_scores(trainer):
    class Task(Fold):
        pass

    trainer(RunReport()).fit(model := Mine(), Fold())
    (scores,) = trainer(LinearProbe(name="new"), RunReport()).test(model, Task(-1))
    assert "test/new/probe/auc" in scores


def test_a_reused_trainers_second_model_counts_only_its_own_steps(trainer):
    (reused := trainer(report := RunReport())).fit(Mine(), Fold())
    model = Mine()
    for epochs, steps in ((3, 4), (5, 12)):
        reused.fit_loop.max_epochs = epochs
        reused.fit(model, Fold())
        assert report.record.budget.steps == steps
    path = reused.checkpoint_callback.best_model_path
    assert load_run(report.folder, model=Mine(), data=Fold()).metrics
    (resumed := trainer(report := RunReport())).fit_loop.max_epochs = 6
    resumed.fit(Mine(), Fold(), ckpt_path=path)
    assert report.record.budget.steps == 16


@pytest.mark.parametrize("call", ["validate", "test"])
@pytest.mark.parametrize("with_record", [False, True])
def test_neighbours_are_a_refit_on_other_rows_alone(trainer, call, with_record):
    def without_probe():
        made = trainer(FeatureMonitor(baseline=False), *[RunReport()] * with_record)
        made.callbacks.pop(0)
        return made

    (fitting := without_probe()).fit(Mine(), Fold())
    path = fitting.checkpoint_callback.best_model_path
    for sign, name in ((1, "knn/accuracy"), (-1, "refitted/knn/accuracy")):
        (found,) = getattr(without_probe(), call)(Mine(), Fold(sign), ckpt_path=path)
        names = {key.partition("/")[2] for key in found if "knn" in key}
        assert names == {name, f"untrained/{name}"}


def test_a_fit_refuses_endless_neighbours(trainer):
    class Endless(IterableDataset):
        def __iter__(self):
            return repeat((torch.ones(5000, 6), torch.arange(5000) % 2))

    rows = Fold().labelled_batches("val")
    monitor = FeatureMonitor(train_loader=DataLoader(Endless(), None), val_loader=rows)
    with pytest.raises(InputError, match="has not ended"):
        trainer(monitor).fit(Mine(), Fold())


def test_another_batch_size_makes_no_other_data_under_drop_last(trainer):
    def dropping(size):
        data = Fold()
        data.labelled_batches = lambda split: DataLoader(data.parts[split], size, drop_last=True)
        return data

    (fitting := trainer(FeatureMonitor())).fit(Mine(), dropping(32))
    path = fitting.checkpoint_callback.best_model_path
    (found,) = trainer(FeatureMonitor()).test(Mine(), dropping(50), ckpt_path=path)
    assert not any("refitted" in name for name in found)


class WithTeacher(Mine):
    """It is measured by an average of its weights, which the state dict leaves out."""

    def __init__(self, place):
        super().__init__()
        teacher = deepcopy(self.layer).requires_grad_(False)
        self.frozen = [nn.Linear(2, 2)]
        if place == "buffer":
            self.register_buffer("average", teacher.weight.data, persistent=False)
        self.kept = {"list": [teacher], "object": SimpleNamespace(ema=teacher)}.get(place)

    def weight(self):
        if self.kept is None:
            return self.average
        return (self.kept[0] if isinstance(self.kept, list) else self.kept.ema).weight

    def forward(self, inputs):
        return self.layer(inputs) if self.training else inputs @ self.weight().T

    def on_train_batch_end(self, *_):
        self.weight().data.lerp_(self.layer.weight.data, 0.5)


@pytest.mark.parametrize("place", ["list", "object", "buffer"])
def test_the_control_has_the_start_of_weights_outside_the_state_dict(trainer, place):
    start = deepcopy(model := WithTeacher(place)).eval()
    (fitting := trainer()).fit(model, Fold())
    for path in (None, fitting.checkpoint_callback.best_model_path):
        (found,) = trainer().test(model, Fold(), ckpt_path=path)
        assert (found[AUC], found[CONTROL]) == (auc(model.eval()), auc(start))
    stored = torch.load(path)["lightning_atlas_start"]["weights"]
    assert not any("frozen" in name for name in stored)


@pytest.fixture
def exported(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("lightning_atlas.callbacks.run_report.write_report", lambda *_: [])

    def rows(export, *flags, split="test"):
        capsys.readouterr()
        assert main(["report", str(tmp_path), export, "-", *flags]) == 0
        found = csv.DictReader(capsys.readouterr().out.splitlines())
        return [row for row in found if row["split"] == split]

    return rows


def fit_and_test(trainer, model, data, **options):
    trainer.fit(model, data)
    return trainer.test(model, data, **options)[0]


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_a_second_fit_of_a_module_is_no_seed_of_the_first(trainer, exported, is_reloaded):
    for seed in (0, 1):
        L.seed_everything(seed)
        model = Mine()
        for _ in range(3):
            fit_and_test(trainer(RunReport()), model, Fold())
            if is_reloaded:  # As in another script, or after ddp_spawn.
                weights, model = model.state_dict(), Mine()
                model.load_state_dict(weights)
    found = [(row["overrides"].partition("=")[0], row["seeds"]) for row in exported("--csv")]
    assert found == [("", "0 1"), ("after_fit", "0 1"), ("after_fit", "0 1")]


@pytest.mark.parametrize("by_sampler", [False, True])
def test_a_probe_of_fewer_rows_is_another_experiment(trainer, exported, by_sampler):
    for seed, count in enumerate((20, 20, 200, 200)):
        L.seed_everything(seed)
        data, rows = Fold().parts["train"], range(count)
        few = DataLoader(data, 50, sampler=SubsetRandomSampler(rows))
        few = few if by_sampler else DataLoader(Subset(data, rows), 50)
        rest = {f"{split}_loader": Fold().labelled_batches(split) for split in ("val", "test")}
        probe = LinearProbe("converged", train_loader=few, name="few", baseline=False, **rest)
        fit_and_test(trainer(probe, RunReport()), Mine(), Fold())
    assert sorted(row["seeds"] for row in exported("--csv")) == ["0 1", "2 3"]


@pytest.mark.parametrize("top_k", [1, 3])
def test_the_best_of_several_checkpoints_is_the_runs_result(trainer, exported, top_k):
    savers = [first_epoch(save_top_k=top_k), *[ModelCheckpoint(filename="last")] * (top_k == 1)]
    fit_and_test(trainer(RunReport(), *savers), Mine(), Fold(), ckpt_path="best")
    assert [(row["overrides"], row["steps"]) for row in exported("--csv")] == [("", "4.0")]


def test_no_table_has_only_the_seeds_whose_best_checkpoint_is_not_the_last(trainer, exported):
    class Lucky(Mine):
        def validation_step(self, batch, _):
            self.log("epoch_number", self.current_epoch * (-1.0) ** seed)

    for seed in range(3):
        L.seed_everything(seed)
        fit_and_test(trainer(RunReport(), first_epoch()), Lucky(), Fold(), ckpt_path="best")
    L.seed_everything(3)
    trainer(RunReport(), first_epoch()).fit(Lucky(), Fold())
    assert [row["seeds"] for row in exported("--csv")] == ["0 1 2"]
    assert [row["seeds"] for row in exported("--csv", split="val")] == ["3"]


@pytest.mark.parametrize(("export", "end"), [("--runs-csv", ""), ("--csv", "_mean")])
def test_a_modules_metric_does_not_take_a_callbacks_column(trainer, exported, export, end):
    model = Mine()
    model.test_step = lambda *_: model.log("test_knn_accuracy", 0.125)
    found = fit_and_test(trainer(FeatureMonitor(baseline=False), RunReport()), model, Fold())
    (row,) = exported(export, "--metrics", "knn*")
    assert float(row[f"knn_accuracy{end}"]) == pytest.approx(found["test/knn/accuracy"])
    assert float(row[f"module_knn_accuracy{end}"]) == 0.125


def test_a_search_for_the_rate_is_no_earlier_fit(trainer):
    model, report = Mine(), RunReport()
    model.lr = 0.1
    Tuner(fitting := trainer(report)).lr_find(model, Fold(), num_training=20, update_attr=False)
    fitting.fit(model, Fold())
    assert report.record.budget.steps
    assert report.record.training.after_fit is None


def test_runs_with_different_names_share_no_row(trainer, exported):
    for seed, name in enumerate("aabb"):
        L.seed_everything(seed)
        fit_and_test(trainer(RunReport(name)), Mine(), Fold())
    found = [(row["recipe"], row["seeds"]) for row in exported("--csv")]
    assert found == [("a", "0 1"), ("b", "2 3")]


class Shared(SimpleNamespace):
    def __deepcopy__(self, memo):
        return self


@pytest.mark.parametrize("is_fitted", [False, True])
def test_the_control_leaves_weights_that_a_copy_shares(trainer, is_fitted):
    model = Mine()
    model.kept = Shared(ema=(ema := nn.Linear(6, 1)))
    if is_fitted:
        trainer().fit(model, Fold())
    ema.weight.data.fill_(7)
    trainer().test(model, Fold())
    assert (ema.weight == 7).all()


def test_weights_that_a_wrapper_renames_are_not_kept_twice():
    assert not unsaved_tensors(nn.Sequential(checkpoint_wrapper(nn.Linear(2, 2))))


@pytest.mark.usefixtures("exported")
def test_folds_that_reload_one_pretrained_state_share_their_mark(trainer):
    trainer(RunReport()).fit(model := Mine(), Fold())
    pretrained, marks = deepcopy(model.state_dict()), []
    for _ in range(3):
        model.load_state_dict(pretrained)
        trainer(report := RunReport()).fit(model, Fold())
        marks.append(report.record.training.after_fit)
    assert marks[0]
    assert marks == marks[:1] * 3


def test_the_samplers_of_folds_may_differ_by_a_row():
    samplers = (SubsetRandomSampler(range(count)) for count in (133, 134))
    first, second = (plain(DataLoader(Fold().parts["train"], sampler=own)) for own in samplers)
    assert first == second


class ByHand(Mine):
    """It learns a tensor that is neither a parameter nor a buffer."""

    def __init__(self):
        super().__init__()
        self.layer.direction = torch.randn(6, 1, requires_grad=True)

    def forward(self, inputs):
        return inputs @ self.layer.direction

    def configure_optimizers(self):
        return torch.optim.SGD([self.layer.direction], 0.1)


@pytest.mark.parametrize("path", [None, "best"])
def test_the_control_has_the_start_of_a_plain_tensor(trainer, path):
    start = deepcopy(model := ByHand())
    found = fit_and_test(trainer(), model, Fold(), ckpt_path=path)
    assert (found[AUC], found[CONTROL]) == (auc(model), auc(start))
    assert found[AUC] > found[CONTROL] + 0.1


@pytest.mark.usefixtures("exported")
def test_a_run_opens_with_a_path_and_parsed_arguments_as_hyperparameters(tmp_path):
    class Configured(Mine):
        def __init__(self, folder, options):
            super().__init__()
            self.save_hyperparameters()

    given = tmp_path, Namespace(rate=0.1)
    fitting = L.Trainer(max_epochs=1, logger=CSVLogger(tmp_path), callbacks=(report := RunReport()))
    fitting.fit(model := Configured(*given), Fold().train_dataloader())
    inputs = torch.randn(3, 6)
    assert load_run(report.folder, model=Configured(*given)).transform(inputs).equal(model(inputs))


def test_plain_tensors_that_are_no_weights_stay_out_of_checkpoints(trainer, tmp_path):
    model = Mine()
    model.template = torch.empty(6, device="meta")
    model.table = torch.tensor([1, torch.nan])
    model.shown = pytest.importorskip("torchvision.tv_tensors").Image(torch.zeros(3, 2, 2))
    (fitting := trainer()).fit(model, Fold())
    model.shown += 1
    fitting.save_checkpoint(path := tmp_path / "a.ckpt")
    assert torch.load(path)["lightning_atlas_start"]["weights"].keys() == model.state_dict().keys()
