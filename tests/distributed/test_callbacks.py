"""Callbacks give the same numbers on any number of processes, and change nothing in training."""

import os
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from lightning import Callback, Trainer, seed_everything
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from lightning_atlas import callbacks, distributed
from lightning_atlas.callbacks import (
    AtlasMonitor,
    Discrepancy,
    DistributionShift,
    FeatureMonitor,
    FilterMonitor,
    KernelPCA,
    LinearProbe,
)
from lightning_atlas.callbacks.base import Measurement
from lightning_atlas.callbacks.base.ddp_spawn_metrics import fit_metrics_into_pipe
from lightning_atlas.commands.check_ddp.local_processes import on_processes
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.methods import SimCLRUA
from lightning_atlas.networks.encoders import MLP
from tests.callbacks.rings import SIZE, VIEWS, GridRing, KernelTable, Table, draw_pairs
from tests.callbacks.signals import Listener, Signal
from tests.callbacks.strangers import (
    Episodes,
    Labelled,
    Stranger,
    Subjects,
    TwoCharts,
    loaders,
    pairs,
)
from tests.callbacks.test_controls import Slow, trained


@contextmanager
def trainer_here(folder, chosen, accelerator="cpu", **options):
    """A Trainer for the present process group, if any. Figures are too slow, and tested apart."""
    is_grouped = torch.distributed.is_initialized()
    options = {
        "strategy": "ddp" if is_grouped else "auto",
        "devices": distributed.world_size(),
    } | options
    with warnings.catch_warnings(action="ignore"), mock.patch.object(Measurement, "draw"):
        yield Trainer(
            accelerator=accelerator,
            callbacks=chosen,
            default_root_dir=folder,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )


def spectrum(solver="rayleigh_ritz", num_components=4, **options):
    sizes = {"num_pairs": 5003, "num_held_out_pairs": 211, "num_landmarks": 61}
    return KernelPCA(solver, num_components, **sizes | options)


def every_solver():
    few = {"train_loader": draw_pairs(307, 0), "test_loader": draw_pairs(53, 1)}
    chosen = [
        spectrum("exact"),
        spectrum("nystrom", name="nystrom"),
        spectrum(num_components=32, max_features=33, cca=True, name="reduced"),
        spectrum(name="few", **few),
        Discrepancy("reduced"),
    ]
    return KernelTable(kernel_has_scale=False), GridRing(), chosen


def labelled_data():
    probes = LinearProbe(max_epochs=5), LinearProbe(["whitened"], 5, per_chart=True, name="charts")
    monitors = AtlasMonitor(), FeatureMonitor(bank_size=101)
    meaning = spectrum(num_components=3, num_pairs=67, num_held_out_pairs=31)
    return TwoCharts(), Subjects(are_held_out=True), [*probes, *monitors, meaning]


def a_filter_bank():
    return Listener(), Signal(), [FilterMonitor(101)]


def unlabelled_data():
    return TwoCharts(), Labelled(False), [AtlasMonitor(num_samples=7), FeatureMonitor()]


def shuffled_loaders_and_a_seed_for_each_process():
    model, own = Stranger(), loaders(shuffle=True)
    seed_everything(5 + distributed.rank(), verbose=False)
    chosen = [
        LinearProbe(max_epochs=5, **own),
        FeatureMonitor(bank_size=101, **own),
        AtlasMonitor(67, own["val_loader"]),
        DriftingStatistics(),
    ]
    return model, Labelled(), chosen


def episodes():
    return Stranger(), Episodes(), [LinearProbe(max_epochs=2)]


class DriftingStatistics(Callback):
    """As after a step without SyncBatchNorm."""

    def on_test_start(self, trainer, module):
        module.layers[1].running_mean += trainer.global_rank


class RingOfPairs(GridRing):
    def pair_batches(self, split, num_pairs, part=(0, 1)):
        return super().pair_batches(split, min(num_pairs, 1009), part)


def our_method_without_a_seed():
    """Each process draws its own weights, and DDP keeps the first's."""
    torch.manual_seed(distributed.rank())
    model = SimCLRUA(3, 5, encoder=MLP(SIZE, [8]), input_shape=[1, 6, 6])
    digits = [(views, views.flatten(1).argmax(1) // 12) for views in VIEWS[:31].split(16)]
    own = {f"{split}_loader": digits for split in ("train", "val", "test")}
    probe = LinearProbe(["whitened"], 5, eigenfunctions=3, **own)
    other = [((views, views.roll(1, 3)), labels) for views, labels in digits]
    shift = DistributionShift(other, other, other)
    return model, RingOfPairs(), [spectrum(num_components=3), probe, AtlasMonitor(211), shift]


SCENES = (
    every_solver,
    labelled_data,
    episodes,
    unlabelled_data,
    a_filter_bank,
    our_method_without_a_seed,
    shuffled_loaders_and_a_seed_for_each_process,
)


def measure_every_scene(folder, accelerator="cpu"):
    """Every size is prime, and the held-out splits have fewer batches than three."""
    results = {}
    for scene in SCENES:
        torch.manual_seed(0)
        model, data, chosen = scene()
        with trainer_here(folder, chosen, accelerator, precision="64-true") as trainer:
            (metrics,) = trainer.test(model, data, verbose=False)
        # Lightning's sampler deals out and pads the plain loader that the loss comes from.
        results[scene.__name__] = {n: v for n, v in metrics.items() if "/loss" not in n}
        scores = [s for c in chosen if hasattr(c, "findings") for s in c.findings.scores.items()]
        errors = {f"{n} error": s.difference.error or 0.0 for n, s in scores if s.difference}
        results[scene.__name__] |= errors
        patterns = chosen[0].findings.tables.get("filters_patterns", [])  # It logs no metric.
        for row in patterns + chosen[0].findings.tables.get("filters", []):
            results[scene.__name__] |= {
                f"{row.get('channel', row.get('band'))}/{name}": value
                for name, value in row.items()
                if isinstance(value, float)
            }
    return results


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    with mock.patch.dict(os.environ):
        return measure_every_scene(tmp_path_factory.mktemp("alone"))


def test_the_scenes_hold_every_callback():
    with mock.patch.dict(os.environ):
        kinds = {type(callback) for scene in SCENES for callback in scene()[2]}
    exported = [getattr(callbacks, name) for name in callbacks.__all__]
    assert {kind for kind in exported if issubclass(kind, Measurement)} <= kinds


@pytest.mark.parametrize("count", [2, 3])
def test_every_process_gets_the_numbers_of_one(alone, tmp_path, count):
    for together in on_processes(count, measure_every_scene, tmp_path):
        for scene, metrics in alone.items():
            assert len(metrics) >= 10
            assert together[scene] == pytest.approx(metrics, abs=1e-9), scene


@pytest.mark.gpu
def test_every_callback_passes_through_nccl_on_one_gpu(alone, tmp_path):
    (found,) = on_processes(1, measure_every_scene, tmp_path, "cuda", accelerator="cuda")
    for scene, metrics in alone.items():
        assert found[scene].keys() == metrics.keys()
    scores = (
        {n: v for n, v in r["every_solver"].items() if "eigenvalue_0" in n} for r in (found, alone)
    )
    assert next(scores) == pytest.approx(next(scores), abs=1e-4)


def count_encoded(folder):
    labelled = [(views, views.flatten(1).argmax(1) % 2) for views in [VIEWS] * 30]
    own = {f"{split}_loader": labelled for split in ("train", "val", "test")}
    counts = []
    for callback in (
        LinearProbe(["whitened"], 1, **own),
        FeatureMonitor(**own),
        AtlasMonitor(loader=labelled),
        spectrum(num_pairs=18_000, num_held_out_pairs=6_000),
    ):
        Table.encoded = 0
        with trainer_here(folder, [callback]) as trainer:
            trainer.test(Table(), GridRing(), verbose=False)
        counts.append(Table.encoded)
    return torch.tensor(counts)


def test_the_processes_split_the_encoding(tmp_path):
    whole = count_encoded(tmp_path)
    for share in on_processes(3, count_encoded, tmp_path):
        assert ((0.28 * whole < share) & (share < 0.4 * whole)).all()


class Views(torch.utils.data.Dataset):
    """Pairs with noise from the global stream, and a label."""

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        view = VIEWS[index].flatten()
        return (view + 0.1 * torch.randn(SIZE), view + 0.1 * torch.randn(SIZE)), index % 3


def train_with_and_without_callbacks(folder):
    """They all read the very loader that training is in the middle of."""
    states = []
    for measuring in (False, True):
        seed_everything(1, verbose=False)
        sampler = RandomSampler(Views(), generator=torch.Generator().manual_seed(2))
        loader = DataLoader(Views(), batch_sampler=BatchSampler(sampler, 6, drop_last=True))
        encoder = nn.Sequential(nn.Linear(SIZE, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))
        model = SimCLRUA(2, 6, encoder=encoder)
        own = {"train_loader": loader, "val_loader": loader}
        chosen = [
            spectrum(num_components=3, **own),
            Discrepancy(),
            LinearProbe(max_epochs=2, eigenfunctions=2, **own),
            FeatureMonitor(3, **own),
            AtlasMonitor(loader=loader),
        ]
        options = {"max_steps": 9, "val_check_interval": 4, "use_distributed_sampler": False}
        with trainer_here(folder, chosen if measuring else [], **options) as trainer:
            trainer.fit(model, loader, DataLoader(Views(), 12))
        assert ("val/probe/f1" in trainer.callback_metrics) == measuring
        states.append([dict(model.state_dict()), torch.get_rng_state()])
    return states


def test_training_is_bit_identical_with_every_callback_on_or_off(tmp_path):
    results = on_processes(2, train_with_and_without_callbacks, tmp_path)
    for without, measured in [train_with_and_without_callbacks(tmp_path), *results]:
        torch.testing.assert_close(measured, without, rtol=0, atol=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda loader: LinearProbe(train_loader=loader, val_loader=pairs()),
        lambda loader: FeatureMonitor(train_loader=pairs(), val_loader=loader),
        lambda loader: AtlasMonitor(loader=loader),
        lambda loader: KernelPCA(train_loader=loader),
    ],
)
def test_a_loader_that_is_already_sharded_is_refused(make):
    with pytest.raises(InputError, match="loader has a DistributedSampler"):
        make(DataLoader(Views(), sampler=DistributedSampler(Views(), 2, 0)))


class Talkative(Measurement):
    def measure(self, subject, split):
        return {"summary": 1.0} | {f"spectrum/eigenvalue_{i:03}": i for i in range(500)}


def fork_with_many_metrics(folder):
    del os.environ["LOCAL_RANK"]
    with trainer_here(folder, [Talkative()], strategy="ddp_fork", devices=2) as trainer:
        (returned,) = trainer.validate(Table(), GridRing(), verbose=False)
    return returned, list(trainer.callback_metrics)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_processes_end_however_many_metrics_were_logged(tmp_path):
    ((returned, kept),) = on_processes(1, fork_with_many_metrics, tmp_path, accelerator=None)
    assert len(returned) == 501
    assert 50 < len(kept) < 501
    assert "val/summary" in kept


def test_the_loss_of_detail_is_announced(make_trainer):
    trainer = make_trainer(strategy="ddp_spawn", devices=2)
    trainer.callback_metrics.update({f"val/value_{i}": torch.tensor(0.0) for i in range(500)})
    with pytest.warns(AtlasWarning, match="Read the loggers"):
        fit_metrics_into_pipe(trainer, "fit")


def fork_fit_then_test(folder):
    del os.environ["LOCAL_RANK"]
    options = {"strategy": "ddp_fork", "devices": 2, "max_steps": 1, "limit_val_batches": 0}
    with trainer_here(folder, [FeatureMonitor(**loaders())], **options) as trainer:
        trainer.fit(model := trained(Slow), pairs())
        return trainer.test(model, pairs(), verbose=False)[0]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_starting_weights_outlive_forked_processes(tmp_path):
    (found,) = on_processes(1, fork_fit_then_test, tmp_path, accelerator=None)
    assert found["test/untrained/knn/accuracy"] == pytest.approx(
        found["test/knn/accuracy"], abs=0.03
    )
    assert found["test/knn/accuracy"] > 0.85
