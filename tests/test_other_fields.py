"""The habits of MONAI, PyTorch Geometric, xarray, pynapple and netCDF."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Fabric, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from lightning_atlas.callbacks import FeatureMonitor, LinearProbe
from lightning_atlas.data import SequenceDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.estimators import PairEigenfunctions
from lightning_atlas.evaluation.loaders import each_row_once, one_pass
from lightning_atlas.methods import SimCLRUA, VICReg
from lightning_atlas.methods.base import peeking
from lightning_atlas.raw_inputs import as_samples
from tests.test_other_tools import ROWS, Classifier, X

PLAIN = DataLoader(ROWS, 32)
BALANCED = WeightedRandomSampler(1 + 9 * ROWS[:][1], len(X))
SIGNAL = np.random.default_rng(0).normal(size=(600, 2))


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Augmented(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, row):
        time.sleep(1e-4)  # So that a thread that reads ahead is still drawing when we go on.
        return X[row] + torch.rand(()), ROWS[row][1]


class OwnConstructor(DataLoader):
    def __init__(self, rows, **options):
        super().__init__(rows, 40, collate_fn=lambda rows: 2 * default_collate(rows)[0], **options)


class ReadsAhead(DataLoader):
    """Its thread makes one more batch before it stops."""

    def __iter__(self):
        batches = super().__iter__()
        with ThreadPoolExecutor(1) as thread:
            try:
                while (batch := thread.submit(next, batches, None).result()) is not None:
                    yield batch
            finally:
                thread.submit(next, batches, None)


def trained(loader, *callbacks):
    seed_everything(0)
    Trainer(max_epochs=2, callbacks=[*callbacks]).fit(model := Classifier(), loader, PLAIN)
    return model.layer.weight


def test_a_loader_that_reads_ahead_trains_alike_with_a_callback():
    alone, shared = (ReadsAhead(Augmented(), 32) for _ in range(2))
    probe = LinearProbe("converged", train_loader=shared, val_loader=PLAIN, baseline=False)
    assert trained(alone).equal(trained(shared, probe))


def test_finding_the_shape_draws_no_numbers(monkeypatch):
    monkeypatch.setattr(peeking, "upcoming_loader", lambda _: ReadsAhead(Augmented(), 8))
    (trainer := Trainer()).strategy.connect(VICReg())
    before = torch.get_rng_state()
    assert peeking.peek_input_shape(trainer) == (4,)
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize("sampler", [None, BALANCED])
def test_a_subclass_of_dataloader_gives_each_row_once(sampler):
    loader = OwnConstructor(ROWS, sampler=sampler, drop_last=True)
    assert torch.cat(list(each_row_once(loader))).equal(2 * X)
    assert len(loader) == 2


def test_weights_are_refused_where_a_loader_iterates_in_its_own_way():
    with pytest.raises(InputError, match="ReadsAhead would give some labelled rows twice"):
        each_row_once(ReadsAhead(ROWS, 40, sampler=BALANCED))
    assert each_row_once(loader := ReadsAhead(ROWS, 40, drop_last=True)) is loader


def test_a_sampler_may_be_an_array_of_rows():
    loader = DataLoader(ROWS, 8, sampler=np.arange(20, 40))
    assert torch.cat([inputs for inputs, _ in each_row_once(loader)]).equal(X[20:40])


def test_weights_inside_a_batch_sampler_give_each_row_once():
    loader = DataLoader(ROWS, batch_sampler=BatchSampler(BALANCED, 40, drop_last=True))
    assert torch.cat([inputs for inputs, _ in each_row_once(loader)]).equal(X)


@pytest.mark.parametrize("order", [BALANCED, range(len(ROWS))])
def test_a_data_set_that_is_asked_for_whole_batches_gives_each_row_once(order):
    loader = DataLoader(ROWS, None, sampler=BatchSampler(order, 40, drop_last=True))
    assert torch.cat([inputs for inputs, _ in each_row_once(loader)]).equal(X)


def test_weights_over_ready_made_batches_give_each_batch_once():
    loader = DataLoader(list(PLAIN), None, sampler=WeightedRandomSampler([1.0] * len(PLAIN), 9))
    assert torch.cat([inputs for inputs, _ in each_row_once(loader)]).equal(X)


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(list(PLAIN), None, sampler=[0, 1, 1]),
        lambda: DataLoader(ROWS, None, sampler=BatchSampler([0, 1, 1, 2], 2, drop_last=False)),
        lambda: Fabric(accelerator="cpu").setup_dataloaders(DataLoader(ROWS, 40, sampler=BALANCED)),
        lambda: DataLoader(ROWS, 40, sampler=RandomSampler(ROWS, replacement=True)),
        lambda: DataLoader(ROWS, 40, sampler=RandomSampler(ROWS, num_samples=2 * len(ROWS))),
        lambda: DataLoader(ROWS, batch_sampler=[[0, 1], [1, 2]]),
    ],
)
def test_any_other_sampler_that_repeats_rows_is_refused(make):
    with pytest.raises(InputError, match="labelled rows twice"):
        each_row_once(make())


@pytest.mark.parametrize("kind", [RandomSampler, SubsetRandomSampler])
def test_looking_for_repeats_leaves_a_shuffling_loader_as_it_was(kind):
    generator = torch.Generator().manual_seed(1)
    sampler = kind(range(len(ROWS)), generator=generator)
    loader = DataLoader(ROWS, 40, sampler=sampler, generator=generator)
    states = loader.generator.get_state(), torch.get_rng_state()
    assert each_row_once(loader) is loader
    assert loader.generator.get_state().equal(states[0])
    assert torch.get_rng_state().equal(states[1])


def test_a_loader_may_offer_a_position_that_it_does_not_have():
    class Adapter(DataLoader):
        def state_dict(self):
            return self.position

        def load_state_dict(self, state):
            self.position = state

    assert torch.cat([inputs for inputs, _ in one_pass(Adapter(ROWS, 40), "val")]).equal(X)


def test_a_loader_keeps_an_iterator_of_its_own():
    class Doubling(DataLoader):
        def _get_iterator(self):
            return (2 * inputs for inputs, _ in super()._get_iterator())

    assert torch.cat(list(each_row_once(Doubling(ROWS, 32, drop_last=True)))).equal(2 * X)


class Tagged(torch.Tensor):
    def new_empty(self, size, dtype=None):
        return super().new_empty(size, dtype=dtype)


def test_a_subclass_of_tensor_is_measured_and_stays_out_of_checkpoints():
    def fitted(inputs):
        seed_everything(0)
        rows, pairs = [(inputs, ROWS[:][1])], DataLoader([(inputs, inputs + 1)], None)
        saver = ModelCheckpoint(monitor="val/loss")
        monitor = FeatureMonitor(train_loader=rows, val_loader=rows)
        trainer = Trainer(max_epochs=1, callbacks=[monitor, saver], enable_checkpointing=True)
        trainer.fit(SimCLRUA(2, 4, encoder=torch.nn.Linear(4, 4)), pairs, pairs)
        torch.load(saver.best_model_path, weights_only=True)
        return trainer.callback_metrics["val/effective_rank"]

    assert fitted(X.as_subclass(Tagged)) == fitted(X)


def test_what_lies_under_a_mask_is_not_read():
    masked = np.ma.masked_greater(SIGNAL, 2)
    with pytest.raises(InputError, match="masked"):
        PairEigenfunctions(2, max_steps=0).fit(masked)
    with pytest.raises(InputError, match="masked"):
        as_samples(masked, [2], "rows")
    assert as_samples(np.ma.masked_greater(SIGNAL, 99), [2], "rows").shape == SIGNAL.shape


@pytest.mark.parametrize("form", ["to_pandas", "index"])
def test_an_array_with_a_clock_and_names_keeps_them(form):
    times = np.r_[:200, 1000:1400] / 100
    frame = pd.DataFrame(SIGNAL, times, ["b", "a"])
    parts = {
        "to_pandas": {"to_pandas": lambda _: frame},
        "index": {"index": times, "columns": frame.columns},
    }
    array = type("Labelled", (), {"ndim": 2, "__array__": lambda *_, **__: SIGNAL, **parts[form]})
    data = SequenceDataModule.from_arrays(array(), window=8, batch_size=16)
    assert data.channel_names == ["b", "a"]
    assert sum(len(batch[0]) for batch in data.prediction_batches()) == 600 - 2 * 7


def like_xarray(frame):
    parts = {"ndim": 2, "dtype": float, "to_pandas": lambda _: frame}
    return type("Labelled", (), parts)()


def test_a_labelled_array_with_time_last_needs_time_axis():
    with pytest.raises(InputError, match="Set time_axis"):
        SequenceDataModule.from_arrays(like_xarray(pd.DataFrame(SIGNAL.T))).setup("fit")


def test_an_array_with_a_clock_and_no_names_has_the_channels_of_training():
    data = SequenceDataModule.from_arrays(pd.DataFrame(SIGNAL, columns=["b", "a"]), window=8)
    data.setup("fit")
    array = like_xarray(pd.DataFrame(SIGNAL, np.r_[:200, 1000:1400] / 100))
    assert sum(map(len, data.raw_batches(array))) == 600 - 2 * 7


def test_a_series_of_vectors_is_an_array():
    parts = {"dtype": list, "__array__": lambda *_, **__: SIGNAL}
    series = type("Series", (), {"to_pandas": lambda _: pd.Series(list(SIGNAL)), **parts})
    assert len(SequenceDataModule.from_arrays(series(), window=8).channel_names) == 2


def test_weights_that_forward_constrains_find_their_start(tmp_path):
    class MaxNorm(Classifier):
        def forward(self, inputs):
            self.layer.weight.data.clamp_(-0.01, 0.01)
            return self.layer(inputs)

    loaders = {f"{split}_loader": PLAIN for split in ("train", "val", "test")}
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_weights_only=True, save_top_k=-1)
    callbacks = [probe := LinearProbe("converged", **loaders), saver]
    trainer = Trainer(max_epochs=2, callbacks=callbacks, enable_checkpointing=True)
    trainer.fit(MaxNorm(), PLAIN, PLAIN)
    (first := MaxNorm()).load_state_dict(torch.load(tmp_path / "epoch=0.ckpt")["state_dict"])
    Trainer(callbacks=probe).test(first, PLAIN)
    assert probe.findings.control == "starting weights"


def test_a_traced_subclass_of_tensor_is_left_as_it_is():
    model = VICReg(input_shape=[4]).eval()
    assert torch.export.export(model, (X,)).module()(X).allclose(model(X))


def test_a_parameter_as_input_compiles_whole():
    model = VICReg(input_shape=[4]).eval()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert compiled(torch.nn.Parameter(X)).allclose(model(X))


def test_an_encoder_may_take_what_is_no_tensor():
    class Bag:
        dtype = X.dtype

        def to(self, _):
            return X

    model = VICReg(input_shape=[4]).eval()
    assert model(Bag()).equal(model(X))
