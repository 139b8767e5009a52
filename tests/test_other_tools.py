"""The habits of torchdata, litdata, webdataset, Hydra, Optuna, Fabric and fsspec."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Thread

import pytest
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_atlas import compat, distributed
from lightning_atlas.callbacks import KernelPCA, LinearProbe, RunReport
from lightning_atlas.commands.check_ddp.local_processes import on_processes
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.evaluation.loaders import one_pass
from lightning_atlas.methods import KernelContrastive, MSimCLR, VICReg
from lightning_atlas.networks import MLP, AtlasHead, FilterBank
from lightning_atlas.runs import observed

X = torch.randn(96, 4, generator=torch.Generator().manual_seed(0))
ROWS = TensorDataset(X, (X[:, 0] > 0).long())


class Classifier(LightningModule):
    def __init__(self, config=None):
        super().__init__()
        self.layer, self.config = nn.Linear(4, 2), config

    def forward(self, inputs):
        return self.layer(inputs)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx): ...

    def test_step(self, batch, batch_idx): ...

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Resumable(DataLoader):
    """Its state is that of its latest pass, and a loaded one decides where the next begins."""

    _iterator, first = None, 0

    def __iter__(self):
        self._iterator, self.first = [self.first], 0
        return self._batches(self._iterator)

    def _batches(self, position):
        for batch in list(super().__iter__())[position[0] :]:
            position[0] += 1
            yield batch

    def state_dict(self):
        return {"batches": self._iterator[0] if self._iterator else self.first}

    def load_state_dict(self, state):
        self._iterator, self.first = None, state["batches"]


class OwnIterator(IterableDataset):
    row = 0

    def __iter__(self):
        self.row = 0
        return self

    def __next__(self):
        if self.row == len(ROWS):
            raise StopIteration
        self.row += 1
        return ROWS[self.row - 1]

    def state_dict(self):
        return {"row": self.row}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make", [lambda: Resumable(ROWS, 16), lambda: DataLoader(OwnIterator(), 16)]
)
def test_a_loader_with_a_position_may_serve_both_trainer_and_callback(make, make_trainer):
    def run(make):
        torch.manual_seed(0)
        train, val = make(), make()
        probe = LinearProbe(["converged"], train_loader=train, val_loader=val)
        trainer = make_trainer(max_epochs=2, val_check_interval=2, callbacks=probe)
        trainer.fit(Classifier(), train, val)
        return trainer.global_step, trainer.callback_metrics

    assert run(make) == run(lambda: DataLoader(ROWS, 16))


class KeepsItsIterator(DataLoader):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._iterator = super().__iter__()

    def __iter__(self):
        yield from self._iterator


def test_a_loader_without_a_position_is_not_copied():
    assert len(list(one_pass(KeepsItsIterator(ROWS, 16), "val"))) == 6


def test_a_pass_is_no_epoch_for_a_loader_that_counts_them():
    class Counting(DataLoader):
        epoch = 0

        def __iter__(self):
            self.epoch += 1
            return super().__iter__()

    assert len(list(one_pass(loader := Counting(ROWS, 16), "val"))) == 6
    assert loader.epoch == 0


def test_a_streams_copy_shares_only_what_cannot_be_changed_or_copied():
    stream = OwnIterator()
    stream.rows, stream.files, stream.order = X.clone().numpy(), [""] * 2000, torch.arange(96)
    stream.rows.flags.writeable = False
    twin = compat.with_own_position(DataLoader(stream)).dataset
    assert [name for name, own in vars(stream).items() if vars(twin)[name] is own] == ["rows"]
    stream.epoch = multiprocessing.Value("i")
    assert len(list(one_pass(DataLoader(stream, 16), "val"))) == 6


class Stream(IterableDataset):
    def __init__(self, divides):
        self.part = (distributed.rank(), 96, distributed.world_size()) if divides else (96,)

    def __iter__(self):
        return (ROWS[row] for row in range(*self.part))


def measure_streams(folder):
    def measured(kind, divides):
        loader = DataLoader(Stream(divides), 8)
        callback = kind(train_loader=loader, val_loader=loader)
        settings = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "logger": False}
        trainer = Trainer(callbacks=callback, default_root_dir=folder, **settings)
        trainer.validate(Classifier(), DataLoader(ROWS, 16), verbose=False)
        return callback

    for kind in (LinearProbe, partial(KernelPCA, num_components=2)):
        with pytest.raises(InputError, match="differs between processes"):
            measured(kind, divides=True)
    assert len(measured(LinearProbe, divides=False).data.labels("train")) == 96


def test_a_stream_that_divides_itself_among_processes_is_refused(tmp_path):
    on_processes(2, measure_streams, tmp_path)


def test_a_configs_lists_are_resolved_and_its_gaps_are_passed_over():
    def settings(alpha):
        model = {"weights": [1, "${alpha}"], "later": "???", "path": "${oc.env:NEVER_SET}"}
        module = Classifier(OmegaConf.create({"alpha": alpha, "model": model}).model)
        return observed.of_model(module)

    assert settings(1) == settings(1) != settings(2)


def test_a_configs_plain_list_is_recorded_as_in_stored_runs():
    assert observed.plain(OmegaConf.create({"weights": [1, 2]})) == {"weights": "[1, 2]"}


@pytest.mark.filterwarnings("ignore:.*does not have many workers")
def test_results_follow_a_file_address_and_another_is_named(make_trainer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report, loader = RunReport(), DataLoader(ROWS, 16)
    trainer = make_trainer(max_epochs=1, default_root_dir=f"file://{tmp_path}/a", callbacks=report)
    trainer.fit(Classifier(), loader, loader)
    assert report.folder == tmp_path / "a"
    trainer.save_checkpoint(path := f"file://{tmp_path}/a/last.ckpt")
    trainer.test(Classifier(), loader, path)
    assert (report.folder / report.record.checkpoint).exists()
    with pytest.warns(AtlasWarning, match="go to the local folder"):
        make_trainer(default_root_dir="memory://a", callbacks=report).test(Classifier(), loader)


def test_a_loop_of_ones_own_needs_the_layers_before_its_optimizer():
    model = VICReg(MLP(4, [8]))
    for train in (
        lambda: model.loss_at(0, X, X),
        lambda: model.training_step((X, X), 0),
        KernelContrastive().configure_optimizers,
    ):
        with pytest.raises(InputError, match="without a Trainer"):
            train()


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
def test_without_a_trainer_each_batch_has_its_own_noise():
    model, noise = MSimCLR(2, chart_dim=4, encoder=MLP(4, [8]), input_shape=[4]), []
    for index in range(2):
        model.training_step((X, X), index)
        noise.append(model.uniform_noise(2, 2))
    assert not torch.equal(*noise)


@pytest.mark.filterwarnings("ignore")
def test_runs_in_threads_may_follow_one_another_but_not_overlap(make_trainer):
    def fit(*callbacks):
        trainer = make_trainer(max_steps=1, callbacks=[RunReport(), *callbacks])
        trainer.fit(Classifier(), DataLoader(ROWS, 16))
        return trainer

    with ThreadPoolExecutor(1) as pool:
        finished = [pool.submit(fit).result(), fit()]
        with pytest.raises(InputError, match="own process"):
            fit(LambdaCallback(on_train_start=lambda *_: pool.submit(fit).result()))
        finished.append(pool.submit(fit).result())
    assert [trainer.global_step for trainer in finished] == [1, 1, 1]


@pytest.mark.filterwarnings("ignore")
def test_a_forked_process_does_not_count_its_parents_threads(make_trainer):
    def test(*callbacks):
        make_trainer(callbacks=[*callbacks, RunReport()]).test(Classifier(), DataLoader(ROWS, 16))

    def fork():
        (child := multiprocessing.get_context("fork").Process(target=test)).start()
        child.join()
        codes.append(child.exitcode)

    codes, thread = [], Thread(target=fork)
    test(LambdaCallback(on_test_start=lambda *_: (thread.start(), thread.join())))
    assert codes == [0]


@pytest.mark.parametrize("channels", [3, 140])
def test_a_filter_bank_exports_for_any_batch(channels):
    bank, windows = FilterBank(channels, 100.0, 4, 4).eval(), torch.randn(9, channels, 64)
    any_batch = [{0: torch.export.Dim.AUTO}]
    program = torch.export.export(bank, (windows[:2].clone(),), dynamic_shapes=any_batch)
    torch.testing.assert_close(program.module()(windows), bank(windows), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_a_traced_atlas_picks_charts_for_any_batch():
    head = AtlasHead(4, 4, 3)
    torch.testing.assert_close(torch.jit.trace(head, X[:1])(X), head(X))
