import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader

from lightning_atlas.commands.check_ddp.local_processes import on_processes
from lightning_atlas.contracts import HasKernel
from lightning_atlas.data import RegionsDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.methods import KernelContrastive, NeuralEF, SpIN, VICReg
from lightning_atlas.networks.count_encoder import CountEncoder
from lightning_atlas.networks.encoders import MLP

sphere = partial(KernelContrastive, head="hypersphere", embedding_dim=4)
METHODS = {
    "linear": partial(KernelContrastive, embedding_dim=4),
    "fixed_norm": partial(KernelContrastive, head="fixed_norm", embedding_dim=4, norm=2),
    "sphere_spectral": partial(sphere, loss="spectral", temperature=1),
    "nt_xent": partial(sphere, loss="nt_xent"),
    "nt_xent_no_bias": partial(sphere, loss="nt_xent", bias="none", learn_temperature=False),
    "nt_logistic": partial(sphere, loss="nt_logistic", bias="global"),
    "nt_xent_logistic": partial(sphere, loss="nt_xent_logistic"),
    "neural_ef": partial(NeuralEF, num_eigenfunctions=3, momentum=0.6),
    "spin": partial(SpIN, num_eigenfunctions=3, covariance_momentum=0.5, momentum=0.6),
    "vicreg": partial(VICReg, hidden_widths=[6], embedding_dim=4),
}
every_method = pytest.mark.parametrize("name", METHODS)


def small(name, width=5, **options):
    torch.manual_seed(0)
    return METHODS[name](encoder=MLP(width, [8]), input_shape=[width], **options)


def total_loss(model, views):
    return sum(model.loss_terms(*views).values())


def three_steps(name, rows, wrap=lambda model: model):
    model = small(name).double()
    model.forward = partial(total_loss, model)
    wrapped, losses, gradients = wrap(model), [], []
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for views in torch.randn(3, 2, 8, 5, dtype=torch.float64):
        model.zero_grad()
        loss = wrapped(views[:, rows])
        loss.backward()
        losses.append(loss.detach())
        gradients.append([parameter.grad.clone() for parameter in trainable])
    return torch.stack(losses), gradients, model.state_dict()


def one_of_two_processes():
    rows = slice(4 * dist.get_rank(), 4 * dist.get_rank() + 4)
    return {name: three_steps(name, rows, DistributedDataParallel) for name in METHODS}


def test_two_processes_equal_one_with_twice_the_batch():
    by_rank = on_processes(2, one_of_two_processes)
    for name in METHODS:
        losses = (by_rank[0][name][0] + by_rank[1][name][0]) / 2
        for results in by_rank:
            found = losses, *results[name][1:]
            torch.testing.assert_close(found, three_steps(name, slice(None)), atol=1e-9, rtol=0)


@pytest.mark.parametrize("kind", [KernelContrastive, NeuralEF, SpIN, VICReg])
def test_builds_with_no_arguments_and_returns_the_backbones_features(kind):
    model, views = kind(), torch.randn(2, 32, 7)
    assert total_loss(model, views).isfinite()
    assert model(views[0]).equal(model.encoder(views[0]))
    assert isinstance(model, HasKernel) == (kind is not VICReg)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [0, 1])
@every_method
def test_losses_stay_finite_in_half_precision(name, scale, dtype):
    model = small(name, **({"temperature": 0.01} if METHODS[name].func is sphere.func else {}))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= scale if parameter.ndim else 1
    views = torch.randn(2, 8, 5)
    with torch.autocast("cpu", dtype):
        loss = total_loss(model, views)
    assert loss.dtype == torch.float32
    assert loss.isfinite()
    assert total_loss(model.to(dtype), views).isfinite()


@pytest.mark.parametrize("name", ["fixed_norm", "nt_xent_logistic", "neural_ef", "spin", "vicreg"])
def test_the_loss_compiles_as_one_graph(name):
    model, twin, views = small(name), small(name), torch.randn(2, 8, 5)
    compiled = torch.compile(model.loss_terms, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*views), twin.loss_terms(*views))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("name", ["nt_xent_logistic", "neural_ef", "spin", "vicreg"])
def test_a_checkpoint_restores_the_model_and_its_untrained_control(name, make_trainer, tmp_path):
    model = small(name, width=60)
    start = {
        key: value.clone() for key, value in model.state_dict().items() if "encoder" not in key
    }
    trainer = make_trainer(max_steps=3, limit_val_batches=0)
    trainer.fit(model, RegionsDataModule(batch_size=16))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    loaded = type(model).load_from_checkpoint(tmp_path / "last.ckpt", weights_only=True)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    control = loaded.untrained_copy().state_dict()
    for key, value in start.items():
        assert control[key].equal(value)
        assert not loaded.state_dict()[key].equal(value)


def test_the_count_encoder_is_stored_in_checkpoints_and_ignores_the_number_of_counts():
    encoder = CountEncoder(size=6, blur_sigma=1.0, pool=3, widths=[5])
    stored = KernelContrastive(encoder, input_shape=[1, 6, 6]).hparams["encoder"]["init_args"]
    assert stored == {"size": 6, "blur_sigma": 1.0, "pool": 3, "widths": [5]}
    counts = torch.poisson(torch.ones(4, 1, 6, 6))
    torch.testing.assert_close(encoder(counts), encoder(7 * counts))
    assert encoder(0 * counts).isfinite().all()


@pytest.mark.parametrize("bias", ["learned", "global", "none"])
def test_the_hypersphere_kernel_equals_its_formula(bias):
    model, inputs = small("nt_logistic", bias=bias, temperature=0.5), torch.randn(6, 5)
    features = model(inputs)
    vectors = model.head.projection(features)
    expected = torch.cosine_similarity(vectors[:, None], vectors, dim=2) / 0.5
    if bias != "none":
        expected = expected - 2
    if bias == "learned":
        expected = expected + model.head.input_bias(features) + model.head.input_bias(features).T
    embeddings = model.kernel_embedding(inputs).double()
    found = model.kernel(embeddings[:2], embeddings)
    torch.testing.assert_close(found, expected[:2].double().exp(), atol=0, rtol=1e-5)


def test_the_fixed_norm_kernel_has_that_norm_squared_on_its_diagonal():
    model = small("fixed_norm")
    embeddings = model.kernel_embedding(torch.randn(6, 5))
    torch.testing.assert_close(model.kernel(embeddings, embeddings).diag(), torch.full([6], 4.0))


def test_only_nt_xent_alone_loses_the_scale():
    without = {name for name in METHODS if not getattr(small(name), "kernel_has_scale", True)}
    assert without == {"nt_xent", "nt_xent_no_bias"}


@pytest.mark.parametrize("optimizer", [None, partial(torch.optim.AdamW, lr=2e-3)])
def test_temperature_and_global_bias_move_at_their_own_rate(optimizer):
    model = small("nt_xent_logistic", optimizer=optimizer)
    before = model.head.projection.weight.clone()
    step = model.configure_optimizers().step
    total_loss(model, torch.randn(2, 8, 5)).backward()
    step()
    assert abs(model.head.global_bias.item() + 2) == pytest.approx(3e-2, rel=1e-3)
    assert abs(model.head.log_temperature.item() - math.log(0.2)) == pytest.approx(3e-2, rel=1e-3)
    assert (model.head.projection.weight - before).abs().max().item() == pytest.approx(2e-3, 0.02)


@pytest.mark.parametrize("name", ["neural_ef", "spin"])
def test_eigenfunctions_and_eigenvalues_follow_the_running_moments(name):
    model, batches = small(name).double(), torch.randn(3, 2, 16, 5, dtype=torch.float64)
    untrained = model.kernel_embedding(batches[0, 0])
    torch.testing.assert_close(model.kernel(untrained, untrained), untrained @ untrained.T)

    for views in batches:
        model.loss_terms(*views)
    model.eval().loss_terms(*(10 * batches[0]))
    weights = torch.tensor([0.4 * 0.4, 0.4 * 0.6, 0.6], dtype=torch.float64)
    f = model.kernel_embedding(batches.flatten(0, 2)).view(3, 2, 16, 3)
    gram = torch.einsum("s,svbi,svbj->ij", weights, f, f) / 32
    eigenvalues = torch.einsum("s,sbi,sbi->i", weights, f[:, 0], f[:, 1]) / 16
    torch.testing.assert_close(gram.diag(), torch.ones(3).double())
    assert torch.allclose(gram, torch.eye(3).double(), atol=1e-6) == (name == "spin")
    torch.testing.assert_close(model.eigenvalues(), eigenvalues)
    left, right = f[0]
    expected = torch.einsum("i,ai,bi->ab", eigenvalues, left, right)
    torch.testing.assert_close(model.kernel(left, right), expected)


@pytest.mark.parametrize("kind", [NeuralEF, SpIN])
def test_outputs_become_the_eigenfunctions_in_order(kind, tmp_path):
    layout = tmp_path / "strip.json"
    regions = [[0, 1, start, start + 2] for start in range(4)]
    layout.write_text(f'{{"grid_size": [1, 5], "rectangles": {regions}}}')
    data = RegionsDataModule(layout, batch_size=512)
    model = kind(nn.Flatten(), 3, momentum=0.1, learning_rate=0.05, input_shape=[6])
    optimizer, loader = model.configure_optimizers(), data.train_dataloader()
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
    for step in range(200):
        optimizer.zero_grad()
        total_loss(model, loader.batch(step)).backward()
        optimizer.step()
        schedule.step()
    inputs, p = data.grid_inputs()
    cosines = p[0] @ (model.kernel_embedding(inputs) * data.true_eigenfunctions(inputs)[:, :3])
    assert cosines.abs().min() > 0.97
    assert (model.eigenvalues() - data.true_eigenvalues()[:3]).abs().max() < 0.04


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (KernelContrastive, {"loss": "nt_xent"}, "loss='nt_xent'.*head='linear'"),
        (KernelContrastive, {"loss": "nt_logistic", "head": "fixed_norm"}, "hypersphere"),
        (KernelContrastive, {"head": "hypersfere"}, "Did you mean 'hypersphere'"),
        (KernelContrastive, {"bias": "learnt"}, "Did you mean 'learned'"),
        (KernelContrastive, {"temperature": 0}, "temperature"),
        (KernelContrastive, {"embedding_dim": 0}, "embedding_dim"),
        (NeuralEF, {"momentum": 0}, "momentum"),
        (NeuralEF, {"num_eigenfunctions": 200, "input_shape": [4]}, "128 features"),
        (SpIN, {"covariance_momentum": 2}, "covariance_momentum"),
        (VICReg, {"hidden_widths": [4, 0]}, "hidden_widths"),
        (VICReg, {"variance_weight": -1}, "variance_weight"),
        (CountEncoder, {"pool": 3}, "pool must divide"),
    ],
)
def test_bad_arguments_are_named(kind, options, message):
    with pytest.raises(InputError, match=message):
        kind(**options)


def ring_pairs(count):
    """A lazy walk on a ring of 8, whose second eigenvalue is (1 + cos(π/4)) / 2."""
    states = torch.randint(8, (count,))
    steps = torch.tensor([0, 0, 1, -1])[torch.randint(4, (count,))]
    return torch.eye(8)[states], torch.eye(8)[(states + steps) % 8]


@pytest.mark.parametrize("method", [NeuralEF, SpIN])
@pytest.mark.parametrize(("dropout", "precision"), [(0.3, "32"), (0, "bf16-true")])
def test_dropout_and_rounding_leave_the_running_estimates_right(
    method, dropout, precision, make_trainer
):
    encoder = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(dropout))
    model = method(encoder, 3, lr_scheduler=partial(CosineAnnealingLR, T_max=300))
    batches = DataLoader([ring_pairs(256) for _ in range(300)], batch_size=None)
    make_trainer(max_steps=300, precision=precision, limit_val_batches=0).fit(model, batches)
    assert encoder[2].training
    functions = model.eval().kernel_embedding(torch.eye(8)).detach().float()
    assert functions.square().mean(0).tolist() == pytest.approx([1] * 3, abs=0.05)
    assert float(model.eigenvalues()[1]) == pytest.approx(0.854, abs=0.012)


def test_an_encoder_with_dropout_sees_the_pass_with_gradients_last():
    encoder, seen = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.1)), []
    encoder.register_forward_hook(lambda _layer, _inputs, outputs: seen.append(outputs))
    NeuralEF(encoder, 3, input_shape=[8]).loss_terms(*ring_pairs(16))
    assert seen[-1].requires_grad
