"""Our maths on `cuda` tensors that have no values, so that no GPU is needed.

`FakeTensorMode` raises when devices are mixed, when a value is read, and when a shape depends on
values. Backward passes need a real device.
"""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from lightning_atlas.commands.check_ddp.cases import CASES, GPU_CASES
from lightning_atlas.data.sampling import Draw
from lightning_atlas.evaluation.readers import chart_number, chart_slots
from lightning_atlas.gpu.compiled_loss import autocast
from lightning_atlas.gpu.resident import ResidentTables
from lightning_atlas.methods import DIMUA, STDIM
from lightning_atlas.probing.neighbours import knn_predictions
from lightning_atlas.probing.readout import Labelled, Readout
from lightning_atlas.probing.stack import ClassifierStack
from lightning_atlas.probing.whitening import covariance, feature_mean
from lightning_atlas.spectral.kernel_pca import Nystrom
from lightning_atlas.spectral.rayleigh_ritz import RayleighRitz
from tests.gpu.small_data import KINDS, small_data

CUDA = torch.device("cuda", 0)
MODELS = CASES | GPU_CASES | {"STDIM, default": STDIM, "DIMUA, default": partial(DIMUA, 2, 8)}
fake_cuda = partial(FakeTensorMode, allow_non_fake_inputs=True)

pytestmark = [
    pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch"),
    pytest.mark.filterwarnings("ignore:.*CUDA is not available"),
]


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=CUDA)


@pytest.mark.parametrize("fault", [lambda x: x + torch.ones(2), torch.nonzero, torch.Tensor.tolist])
def test_the_mode_catches_what_would_fail_or_stall_on_a_gpu(fault):
    with fake_cuda(), pytest.raises(RuntimeError):
        fault(zeros(2))


@pytest.mark.parametrize("name", MODELS)
def test_every_forward_pass_and_loss(name):
    model = MODELS[name]()
    with fake_cuda(), torch.no_grad(), autocast(CUDA, bf16=True):
        inputs = zeros(4, *model.input_shape, dtype=torch.uint8)
        terms = model.to(CUDA).loss_terms(inputs, inputs)
        outputs = [model.eval()(inputs)]
        if hasattr(model, "atlas_view"):
            outputs += [chart_slots(model)(inputs), chart_number(model)(inputs)]
        if hasattr(model, "kernel"):
            outputs.append(model.kernel(*[model.kernel_embedding(inputs)] * 2))
    assert {(term.shape, term.dtype, term.device) for term in terms.values()} == {
        ((), torch.float32, CUDA)
    }
    assert {(len(output), output.device) for output in outputs} == {(4, CUDA)}


@pytest.mark.parametrize("kind", KINDS)
def test_resident_loaders(kind, tmp_path, atari_cache, monkeypatch):
    data, mode = small_data(kind, tmp_path, atari_cache), fake_cuda()
    draw = partial(Draw, np.arange(6), np.random.default_rng(0), slice(2, 6))
    expected = data.pair_source("train").pairs(draw(torch.device("cpu")))
    tables = ResidentTables(CUDA, room=1e9, warn=pytest.fail)

    def resident(owner, name, num_rows, read):
        with torch._subclasses.fake_tensor.unset_fake_temporarily():  # Decoding needs values.
            rows = read(np.arange(num_rows))
        with mode:
            return tables.reader(owner, name, num_rows, lambda wanted: rows[: len(wanted)])

    monkeypatch.setattr(data, "_resident_tables", lambda: SimpleNamespace(reader=resident))
    source, labelled = data.pair_source("train"), data.labelled_batches("val")
    with mode:
        views = list(source.pairs(draw(CUDA)))
        inputs = [] if kind == "mnist" else [labelled[0][0]]  # Its labelled views are drawn once.
    assert [(v.shape, v.dtype, v.device) for v in views] == [
        (view.shape, view.dtype, CUDA) for view in expected
    ]
    assert all(batch.device == CUDA for batch in inputs)


def test_a_probe_epoch():
    with fake_cuda():
        features, targets = zeros(32, 5), zeros(32, 3, dtype=torch.long)
        stack = ClassifierStack([2, 4, 3], features)
        stack.train(features, targets, zeros(2, 8, dtype=torch.long), [1e-3, 1e-4, 1e-3], 1e-5)
        stack.keep([True, False, True])
        readout = Readout(*stack.parameters(1), zeros(3, dtype=torch.long))
        results = stack.predict(features), readout.predict(features)
    assert [(result.shape, result.device) for result in results] == [((32, 2), CUDA), ((32,), CUDA)]


def test_whitening_and_neighbours():
    with fake_cuda():
        bank = Labelled(zeros(32, 5), zeros(32, 2, dtype=torch.long))
        results = covariance(bank.features, feature_mean(bank.features).float())
        results = results, knn_predictions(bank, zeros(7, 5), num_neighbours=3)
    assert [(result.shape, result.device) for result in results] == [((5, 5), CUDA), ((7, 2), CUDA)]


@pytest.mark.parametrize(
    "make", [partial(RayleighRitz, max_features=3), partial(Nystrom, lambda a, b: a @ b.T)]
)
def test_a_solver_takes_in_a_batch(make):
    solver = make(torch.randn(16, 5))  # Choosing its directions reads values.
    with fake_cuda():
        tensors = {name: t.to(CUDA) for name, t in vars(solver).items() if torch.is_tensor(t)}
        vars(solver).update(tensors)
        solver.update(zeros(8, 5), zeros(8, 5))
    assert {t.device for t in vars(solver).values() if torch.is_tensor(t)} == {CUDA}
