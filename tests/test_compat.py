"""Canaries: each fails when a library changes a private name that `compat.py` relies on."""

from pathlib import Path

import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ModelPruning, WeightAveraging
from lightning.pytorch.demos.boring_classes import BoringDataModule, BoringModel
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_atlas import compat


def test_torch_batchnorm_base_class():
    assert all(map(compat.is_batch_norm, [nn.BatchNorm1d(2), nn.LazyBatchNorm2d()]))
    assert not compat.is_batch_norm(nn.InstanceNorm1d(2, track_running_stats=True))


def test_torch_attention_reset_parameters():
    layer = nn.MultiheadAttention(4, 2)
    nn.init.zeros_(layer.in_proj_weight)
    for reset in compat.weight_resets(layer):
        reset()
    assert layer.in_proj_weight.all()


def test_lightning_weight_averaging_use_buffers_and_kwargs():
    for use_buffers in (True, False):
        trainer = Trainer(callbacks=WeightAveraging(None, use_buffers, avg_fn=max), logger=False)
        assert compat.averaging_options(trainer) == [{"avg_fn": max}] * use_buffers


def test_torch_torchdynamo_orig_callable():
    step = BoringModel().training_step
    assert compat.before_compiling(torch.compile(step, backend="eager")) == step


def test_torch_dataloader_iterator():
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True)
    under_way = iter(loader)
    next(under_way)
    assert len(list(compat.with_own_position(loader))) == 4
    assert next(under_way) == 1


def test_lightning_module_trainer(make_trainer):
    model = BoringModel()
    assert compat.trainer_of(model) is None
    model.trainer = trainer = make_trainer()
    assert compat.trainer_of(model) is trainer


def test_lightning_strategy_start_method():
    assert compat.trains_in_copies(DDPStrategy(start_method="spawn"))
    assert not compat.trains_in_copies(DDPStrategy())


@pytest.mark.parametrize(
    ("command", "split"),
    [("fit", "train"), ("validate", "val"), ("test", "test"), ("predict", "predict")],
)
def test_lightning_loop_data_source(command, split, make_trainer):
    seen, data = [], BoringDataModule()

    class Peeks(BoringModel):
        def configure_model(self):
            seen.append(compat.upcoming_loader(self.trainer).dataset)

    getattr(make_trainer(fast_dev_run=True), command)(Peeks(), data)
    assert seen == [getattr(data, f"random_{split}")]


def test_the_validation_loader_is_known_before_fitting(make_trainer):
    seen, data = [], BoringDataModule()

    class Peeks(BoringModel):
        def on_fit_start(self):
            seen.append(compat.evaluation_loader(self.trainer).dataset)

    make_trainer(fast_dev_run=True).fit(Peeks(), data)
    assert seen == [data.random_val]


class Events(Callback):
    def __init__(self):
        self.foretold, self.validated = [], []

    def on_train_batch_end(self, trainer, *_):
        self.foretold += [trainer.global_step] * compat.validation_follows(trainer)

    def on_validation_start(self, trainer, module):
        self.validated.append(trainer.global_step)


def test_lightning_should_check_val_fx(make_trainer):
    events = Events()
    make_trainer(max_steps=7, val_check_interval=3, callbacks=[events]).fit(BoringModel())
    assert events.foretold == events.validated == [3, 6]


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
@pytest.mark.parametrize(("is_pending", "expected"), [(True, [3, 6]), (False, [6])])
def test_lightning_loop_counters(is_pending, expected, make_trainer, tmp_path):
    """The counters alone decide whether a resumed run repeats the validation of step 3."""
    path, options = tmp_path / "step3.ckpt", {"val_check_interval": 3, "limit_val_batches": 1}

    class Saves(Callback):
        def on_validation_start(self, trainer, module):
            trainer.save_checkpoint(path)

        def on_save_checkpoint(self, trainer, module, checkpoint):
            compat.store_position(checkpoint, compat.loop_position(trainer, is_pending))

    make_trainer(max_steps=3, callbacks=[Saves()], **options).fit(BoringModel())
    assert compat.validation_is_pending(compat.stored_position(torch.load(path))) == is_pending
    events = Events()
    make_trainer(max_steps=6, callbacks=[events], **options).fit(BoringModel(), ckpt_path=path)
    assert events.validated == expected


def test_lightning_wandb_logger_attributes(tmp_path):
    logger = WandbLogger(save_dir=tmp_path, log_model=True, mode="disabled")
    assert compat.wandb_logs_model(logger)
    assert compat.wandb_is_offline(WandbLogger(offline=True))
    assert not compat.wandb_is_offline(logger)
    assert not compat.wandb_has_started(logger)
    compat.wandb_options(logger)["id"] = "changed"
    run = logger.experiment
    try:
        assert (run.id, compat.wandb_has_started(logger)) == ("changed", True)
    finally:
        run.finish()


def test_lightning_data_source_instance(make_trainer):
    seen, data = [], BoringDataModule()

    class Peeks(BoringModel):
        def on_test_start(self):
            seen.append(compat.leftover_datamodule(self.trainer))

    trainer = make_trainer(fast_dev_run=True)
    trainer.test(Peeks(), data)
    trainer.test(Peeks(), data.test_dataloader())
    assert seen == [None, data]


def test_lightning_batches_that_stepped(make_trainer, tmp_path):
    class Jumps(BoringModel):
        def on_train_batch_start(self, *_):
            compat.set_logged_step(self.trainer, 41)
            self.log("value", 1.0)

    logger = CSVLogger(tmp_path)
    make_trainer(max_steps=1, log_every_n_steps=1, logger=logger).fit(Jumps())
    assert Path(logger.log_dir, "metrics.csv").read_text().split()[1] == "0,41,1.0"


def test_forward_hooks_are_the_tables_that_a_call_reads():
    layer, calls = torch.nn.Identity(), []
    layer.register_forward_pre_hook(print)
    layer.register_forward_hook(print)
    for number, table in enumerate(compat.forward_hooks(layer)):
        (key,) = table
        table[key] = lambda *_, number=number: calls.append(number)
    layer(torch.ones(1))
    assert calls == [0, 1]


def test_torch_dataloader_get_iterator():
    class Constant(DataLoader):
        def _get_iterator(self):
            return iter([7])

    assert list(Constant(range(3))) == [7]
    assert not compat.iterates_plainly(Constant(range(3)))
    assert compat.iterates_plainly(DataLoader(range(3)))


def test_lightning_pruning_parameters_to_prune():
    pruning, model = ModelPruning("l1_unstructured"), BoringModel()
    assert not compat.pruned_layers(pruning)
    pruning.setup(Trainer(logger=False), model, "fit")
    assert compat.pruned_layers(pruning) == {model.layer}
