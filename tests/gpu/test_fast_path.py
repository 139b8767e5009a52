"""The fast path against the default one. On the CPU, graphs are traced but mostly not lowered."""

import copy
import csv
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, TensorDataset

from lightning_atlas.commands.check_ddp.cases import CASES, GPU_CASES, INPUT_SHAPE
from lightning_atlas.data import RegionsDataModule
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.gpu import FastPath
from lightning_atlas.methods import KernelContrastive
from lightning_atlas.methods.base.divergence import Diverged
from lightning_atlas.networks.encoders import MLP

COMPILED = "the compiled step"
# Lowering a graph takes seconds, so on a GPU each method is tried with one of its options.
ON_GPU = [name for name in CASES if "," not in name] + ["KernelContrastive, both losses"]


def traced(backend="aot_eager", **options):
    plugin = FastPath(**{"bf16": False, "tf32": False, "on_cpu": True} | options)
    plugin.backend = backend
    return plugin


def pairs(count=32):
    generator = torch.Generator().manual_seed(0)
    return DataLoader(TensorDataset(*torch.rand(2, count, *INPUT_SHAPE, generator=generator)), 8)


@pytest.fixture
def fit(make_trainer):
    """Trains a copy, and gives it back with our warnings."""

    def run(model, plugin=None, data=None, ckpt_path=None, **options):
        options = {"max_steps": 6, "limit_val_batches": 0, "devices": 1} | options
        model, trainer = copy.deepcopy(model), make_trainer(plugins=plugin, **options)
        torch.manual_seed(1)
        with warnings.catch_warnings(record=True, action="always") as caught:
            trainer.fit(model, data or pairs(), ckpt_path=ckpt_path)
        return model, [str(w.message) for w in caught if w.category is AtlasWarning]

    return run


def assert_same_weights(left, right, tolerance=1e-5):
    states = left.state_dict(), right.state_dict()
    torch.testing.assert_close(*states, rtol=100 * tolerance, atol=tolerance)


@pytest.mark.parametrize("name", CASES | GPU_CASES)
def test_every_method_learns_the_same_when_compiled(name, fit):
    model = (CASES | GPU_CASES)[name]()
    fast, said = fit(model, plugin := traced(), max_steps=3)
    assert (said, plugin.in_use) == ([], {COMPILED})
    assert_same_weights(fast, fit(model, max_steps=3)[0])


@pytest.mark.parametrize(
    ("name", "accelerator"),
    [("DIMUA", "cpu"), *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ON_GPU)],
)
def test_the_real_compiler_in_bf16_follows_the_eager_step(name, accelerator, fit):
    start = CASES[name]()
    options = {"accelerator": accelerator, "log_every_n_steps": 2}
    fast, said = fit(start, plugin := traced("inductor", bf16=True), **options)
    assert said == []
    assert plugin.in_use == {"bf16", COMPILED} | (
        {"CUDA graphs"} if accelerator != "cpu" else set()
    )
    eager, exact = fit(start, traced(bf16=True, compile=False), **options)[0], fit(start)[0]

    def distance(left, right):
        return sum(
            (left.state_dict()[key] - weight).square().sum()
            for key, weight in right.named_parameters()
        ).sqrt()

    moved = distance(exact, fit(start, max_steps=1)[0])
    assert distance(fast, exact) < 4 * distance(eager, exact) + 0.05 * moved


@pytest.mark.parametrize("accumulated", [1, 2])
def test_lightnings_loop_still_does_its_part(accumulated, accelerator, fit):
    """With dropout, a schedule, clipping, and a last batch of another size."""
    encoder = nn.Sequential(nn.Flatten(), nn.Linear(400, 16), nn.Dropout(0.3))
    model = CASES["VICReg"](encoder=encoder, lr_scheduler=partial(StepLR, step_size=2))
    options = {"gradient_clip_val": 0.5, "accumulate_grad_batches": accumulated}
    options |= {"data": pairs(29), "accelerator": accelerator}
    plugin = traced("inductor" if accelerator == "cuda" else "aot_eager")
    assert_same_weights(fit(model, plugin, **options)[0], fit(model, **options)[0])
    assert COMPILED in plugin.in_use
    assert ("CUDA graphs" in plugin.in_use) == (accelerator == "cuda" and accumulated == 1)


def test_the_compiled_graph_is_what_trains(fit):
    calls = []

    def counting(graph, _):
        return lambda *inputs: calls.append(1) or graph(*inputs)

    fit(CASES["STDIM"](), traced(counting), max_steps=5)
    assert len(calls) == 5 + 3  # Three belong to the check.


class AsOnAGPU(FastPath):
    """Chooses its parts as for an H100, and then runs them on the CPU."""

    backend = "eager"

    def convert_module(self, module):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(module.trainer.strategy, "_root_device", torch.device("cuda", 0))
            patch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
            return super().convert_module(module)


class KeepsGradients(KernelContrastive):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=False)


@pytest.mark.parametrize(
    ("kind", "options", "replayed_batches"),
    [
        (KernelContrastive, {}, 8),
        (KernelContrastive, {"accumulate_grad_batches": 2}, 0),
        (KernelContrastive, {"callbacks": [GradientAccumulationScheduler({0: 2})]}, 0),
        (KernelContrastive, {"callbacks": [GradientAccumulationScheduler({1: 2})]}, 4),
        (KeepsGradients, {}, 0),
    ],
)
def test_no_graph_is_replayed_over_kept_gradients(
    kind, options, replayed_batches, fit, monkeypatch
):
    replays, model = [], kind(MLP(400, [8]), embedding_dim=4)
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", lambda: replays.append(1))
    options = options | {"max_steps": -1, "max_epochs": 2}
    plugin = AsOnAGPU(bf16=False, tf32=False, memory_share=0)
    fast, said = fit(model, plugin, **options)
    assert len(replays) == replayed_batches + (3 if replayed_batches else 0)  # The check's three.
    assert ["leaves off CUDA graphs" in each for each in said] == [True] * (replayed_batches < 8)
    assert COMPILED in plugin.in_use
    assert_same_weights(fast, fit(model, **options)[0])


def test_static_inputs_keep_their_address(fit):
    """At a new address, torch would record the CUDA graphs again."""
    seen = []

    def forward(graph, _):
        static = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        return lambda *inputs: seen.append([inputs[index] for index in static]) or graph(*inputs)

    fit(CASES["MSimCLR"](), traced(aot_autograd(fw_compiler=forward, bw_compiler=lambda g, _: g)))
    assert torch.int64 in {tensor.dtype for tensor in seen[0]}  # The key of the noise.
    assert len({tuple(tensor.data_ptr() for tensor in step) for step in seen}) == 1


def off_by(factor):
    """A compiler whose loss is right, and whose gradients are wrong."""

    def backend(graph, _):
        return lambda *inputs: [
            factor * out - (factor - 1) * out.detach() for out in graph(*inputs)
        ]

    return backend


def replaying(graph, _):
    """A compiler that ignores new inputs, like a CUDA graph that was not given them."""
    first = []
    return lambda *inputs: graph(*(first or first.extend(inputs) or first))


def broken(graph, _):
    raise OSError("No C++ compiler")


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    ("backend", "reason"),
    [(off_by(1.3), "in the gradient of"), (replaying, "is off by"), (broken, "No C++ compiler")],
)
def test_a_faulty_compiler_is_caught_before_it_trains(backend, reason, bf16, fit):
    model = CASES["EdgePrediction" if backend is replaying else "SimCLR"]()
    fast, (message,) = fit(model, plugin := traced(backend, bf16=bf16))
    assert message.startswith("FastPath leaves off the compiled step: ")
    assert reason in message
    assert COMPILED not in plugin.in_use
    assert_same_weights(fast, fit(model, traced(bf16=bf16, compile=False))[0], tolerance=0)


class Annealed(KernelContrastive):
    weight = 1.0

    def on_train_batch_start(self, batch, batch_idx):
        self.weight = 1.0 if self.global_step < 3 else 0.1

    def loss_terms(self, anchor, positive):
        return {k: self.weight * v for k, v in super().loss_terms(anchor, positive).items()}


class Branching(KernelContrastive):
    def loss_terms(self, anchor, positive):
        if anchor.sum() > positive.sum():
            anchor, positive = positive, anchor
        return super().loss_terms(anchor, positive)


@pytest.mark.parametrize("kind", [Annealed, Branching])
def test_a_loss_that_cannot_stay_one_graph_runs_eagerly(kind, fit):
    model = kind(MLP(400, [8]), embedding_dim=4, optimizer=partial(torch.optim.SGD, lr=0.01))
    fast, (message,) = fit(model, traced())
    assert ("has changed since it was compiled" in message) == (kind is Annealed)
    assert_same_weights(fast, fit(model)[0])


def test_on_a_cpu_it_says_what_it_left_off_and_changes_nothing(fit):
    model = CASES["DIMUA"]()
    fast, said = fit(model, FastPath())
    assert said == [
        "FastPath leaves off bf16, TF32 and the compiled step: this run is on the CPU, not a "
        "CUDA GPU."
    ]
    assert fast.trainer.precision == "32-true"
    assert_same_weights(fast, fit(model)[0], tolerance=0)


@pytest.mark.parametrize("first", ["fast", "default"])
def test_a_checkpoint_moves_between_the_paths(first, accelerator, fit, tmp_path):
    model = KernelContrastive(optimizer=partial(torch.optim.SGD, lr=1e-3, momentum=0.9))
    fast = {"accelerator": accelerator}
    fast["plugin"] = traced("inductor" if accelerator == "cuda" else "aot_eager")
    before, after = (fast, {}) if first == "fast" else ({}, fast)
    half, _ = fit(model, data=RegionsDataModule(), max_steps=3, **before)
    half.trainer.save_checkpoint(path := tmp_path / "half.ckpt")
    resumed, _ = fit(model, data=RegionsDataModule(), ckpt_path=path, **after)
    assert_same_weights(resumed, fit(model, data=RegionsDataModule())[0])
    assert_same_weights(KernelContrastive.load_from_checkpoint(path, map_location="cpu"), half, 0)


class StopsAtStep5(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, *_):
        self.seen.append({name: float(value) for name, value in trainer.callback_metrics.items()})
        trainer.should_stop = trainer.global_step == 5


@pytest.mark.parametrize("accumulated", [1, 3])
def test_loggers_and_callbacks_get_what_self_log_gives(accumulated, fit, tmp_path):
    model, results = CASES["DIMUA"](), []
    for plugin in (None, FastPath()):
        logger, callback = CSVLogger(tmp_path), StopsAtStep5()
        options = {"logger": logger, "log_every_n_steps": 2, "accumulate_grad_batches": accumulated}
        fit(model, plugin, callbacks=[callback], **options)
        with Path(logger.log_dir, "metrics.csv").open() as file:
            results.append((list(csv.DictReader(file)), callback.seen))
    assert [row["step"] for row in results[0][0]] == ["1", "3", "4"]
    assert results[0] == results[1]


def test_a_diverged_run_still_stops(fit):
    model = KernelContrastive(optimizer=partial(torch.optim.SGD, lr=1e12))
    with pytest.raises(Diverged, match=r"not finite at step [23]"):
        fit(model, FastPath(), max_steps=30)


def test_only_training_steps_lose_precision(accelerator, fit):
    seen = {}

    class Spy(KernelContrastive):
        def loss_terms(self, anchor, positive):
            is_bf16 = torch.is_autocast_enabled(accelerator)
            seen[self.training] = is_bf16, torch.get_float32_matmul_precision()
            return super().loss_terms(anchor, positive)

    options = {"limit_val_batches": 1, "val_check_interval": 3, "accelerator": accelerator}
    fit(Spy(), FastPath(compile=False, on_cpu=True), RegionsDataModule(), **options)
    in_training = "high" if accelerator == "cuda" else "highest"
    assert seen == {True: (True, in_training), False: (False, "highest")}
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("tf32", [True, False, None])
def test_only_training_may_use_tf32(tf32, make_trainer):
    seen = {}

    def note(*_):
        backends = torch.backends
        seen[trainer.state.stage.value] = {
            backends.cudnn.allow_tf32,
            backends.cuda.matmul.allow_tf32,
        }

    plugin = None if tf32 is None else AsOnAGPU(False, tf32, memory_share=0, compile=False)
    model, trainer = CASES["VICReg"](), make_trainer(plugins=plugin, max_epochs=1)
    model.encoder.register_forward_hook(note)
    trainer.fit(model, pairs(8), pairs(8))
    trainer.test(model, pairs(8), verbose=False)
    trainer.predict(model, pairs(8))
    # Without the plugin, training has torch's defaults: TF32 in convolutions alone.
    assert seen.pop("train") == ({True, False} if tf32 is None else {tf32})
    assert seen == {"validate": {False}, "test": {False}, "predict": {False}}
    assert torch.backends.cudnn.allow_tf32


def test_a_share_must_be_a_share():
    with pytest.raises(InputError, match="memory_share must be from 0 to 1, but it is 50"):
        FastPath(memory_share=50)
