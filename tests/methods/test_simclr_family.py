import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from lightning_atlas.commands.check_ddp.local_processes import on_processes
from lightning_atlas.contracts import HasAtlas, HasKernel
from lightning_atlas.errors import InputError
from lightning_atlas.losses.atlas import atlas_mmd
from lightning_atlas.losses.nt_xent import nt_xent
from lightning_atlas.methods.msimclr import MSimCLR
from lightning_atlas.methods.simclr import SimCLR
from lightning_atlas.methods.simclr_ua import SimCLRUA
from lightning_atlas.networks.encoders import MLP

SMALL = {
    SimCLR: {"feature_dim": 4},
    MSimCLR: {"num_charts": 3, "chart_dim": 4},
    SimCLRUA: {"num_charts": 3, "chart_dim": 4},
}
each_method = pytest.mark.parametrize("kind", list(SMALL))


def on_vectors(kind, **options):
    torch.manual_seed(0)
    model = kind(**SMALL[kind] | options, encoder=MLP(5, [7]), input_shape=[5]).double()
    return model, 3 * torch.randn(2, 6, 5, dtype=torch.float64)


def atlas_of(model, inputs):
    trunk, head = model.encoder(inputs), model.head
    charts = [trunk @ weight.T + bias for weight, bias in zip(head.weight, head.bias, strict=True)]
    return head.gate(trunk).softmax(1), torch.stack(charts, 1)


def spread(memberships):
    return sum(((q - 1 / 3) ** 2).sum(1).mean() for q in memberships) / 2


def test_simclr_contrasts_projections_of_its_representation():
    model, views = on_vectors(SimCLR, temperature=0.2)
    expected = nt_xent(*(model.projection(model(view)) for view in views), 0.2)
    torch.testing.assert_close(model.loss_terms(*views), {"nt_xent": expected})
    bare, _ = on_vectors(SimCLR, feature_dim=None)
    assert torch.equal(bare(views[0]), bare.encoder(views[0]))


@pytest.mark.parametrize("dilated", [True, False])
def test_simclr_ua_follows_its_formula(dilated):
    model, views = on_vectors(SimCLRUA, dilated_targets=dilated)
    atlases = [atlas_of(model, view) for view in views]
    summaries = [x.mean(1) if dilated else torch.einsum("bk,bkd->bd", q, x) for q, x in atlases]
    expected = {
        "nt_xent": nt_xent(*map(model.projection, summaries), 0.5),
        "membership": -0.1 * spread(q for q, _ in atlases),
    }
    torch.testing.assert_close(model.loss_terms(*views), expected)


def test_msimclr_follows_its_formula():
    model, views = on_vectors(MSimCLR)
    model.head.weight.data *= 30
    atlases = [atlas_of(model, view) for view in views]
    assert atlases[0][1].abs().max() > 10
    projections, mmd = [], 0
    for stream, (q, x) in enumerate(atlases):
        x = x.clamp(-10, 10)
        mmd += atlas_mmd(q, x, model.uniform_noise(6, 4, stream)) / 2
        heads = enumerate(model.projections)
        projections.append(sum(q[:, [k]] * head(x[:, k].sigmoid()) for k, head in heads))
    expected = {
        "nt_xent": nt_xent(*projections, 0.5),
        "uniform_prior": 20 * mmd,
        "membership": -0.1 * spread(q for q, _ in atlases),
    }
    torch.testing.assert_close(model.loss_terms(*views), expected)


@pytest.mark.parametrize("kind", [MSimCLR, SimCLRUA])
def test_the_representation_is_the_most_probable_chart(kind):
    model, views = on_vectors(kind)
    inputs = 10 * views.flatten(0, 1)
    _, membership, charts = model.atlas_view(inputs)
    chosen = membership.argmax(1)
    assert len(chosen.unique()) > 1
    torch.testing.assert_close(model(inputs), charts[range(12), chosen])


@each_method
def test_the_kernel_is_the_one_that_the_loss_trains(kind):
    model, views = on_vectors(kind)
    embeddings = model.kernel_embedding(views.flatten(0, 1))
    kernel = model.kernel(embeddings, embeddings).fill_diagonal_(0)
    partners = kernel[range(12), torch.arange(12).roll(6)]
    loss = -(partners / kernel.sum(1)).log().mean()
    torch.testing.assert_close(loss, model.loss_terms(*views)["nt_xent"])
    assert isinstance(model, HasKernel)
    assert not model.kernel_has_scale
    assert isinstance(model, HasAtlas) == (kind is not SimCLR)


@each_method
def test_it_follows_the_data_learns_and_loads_without_it(kind, make_trainer, tmp_path):
    images = torch.randint(256, (16, 1, 8, 8), dtype=torch.uint8)
    model = kind(backbone="small", learning_rate=1e-3, **SMALL[kind])
    trainer = make_trainer(max_epochs=8, limit_val_batches=0)
    trainer.fit(model, DataLoader([(x, x) for x in images], 16))
    trainer.save_checkpoint(tmp_path / "last.ckpt")

    loaded = kind.load_from_checkpoint(tmp_path / "last.ckpt", weights_only=True)

    assert torch.equal(loaded.eval()(images), model.eval()(images))
    assert trainer.optimizers[0].param_groups[0]["weight_decay"] == 2e-6
    after, before = (m.train().loss_terms(images, images) for m in (model, model.untrained_copy()))
    assert sum(after.values()) < sum(before.values()) - 0.02


def test_a_resnet_gets_the_stem_that_suits_the_images():
    for side, kernel in ((32, 3), (96, 7)):
        model = SimCLR(backbone="resnet18", input_shape=[2, side, side])
        assert model.encoder.layers.conv1.weight.shape == (64, 2, kernel, kernel)


@each_method
def test_the_loss_compiles_whole_and_survives_half_precision(kind):
    model = kind(backbone="small", temperature=0.01, **SMALL[kind])
    views = torch.randint(256, (2, 4, 3, 8, 8), dtype=torch.uint8)
    compiled = torch.compile(model.loss_terms, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*views), model.loss_terms(*views))
    with torch.autocast("cpu", torch.bfloat16):
        loss = sum(model.loss_terms(*torch.zeros_like(views)).values())
    assert loss.isfinite()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (SimCLR, {"backbone": "resnet-18"}, "backbone.*Did you mean 'resnet18'"),
        (SimCLR, {"temperature": 0}, "temperature"),
        (SimCLR, {"feature_dim": 0}, "feature_dim"),
        (SimCLR, {"encoder": nn.Identity(), "input_shape": [3, 4, 4]}, r"\[batch, features\]"),
        (MSimCLR, {"num_charts": 0}, "num_charts"),
        (SimCLRUA, {"chart_dim": 0}, "chart_dim"),
    ],
)
def test_bad_arguments_are_named(kind, options, message):
    with pytest.raises(InputError, match=message):
        kind(**options)


def loss_and_gradients(kind, rows, wrap=lambda model: model):
    model, views = on_vectors(kind)
    model.forward = lambda views: sum(model.loss_terms(*views).values())
    wrapped = wrap(model)
    loss = wrapped(views[:, rows])
    loss.backward()
    return loss.detach(), [parameter.grad for parameter in model.parameters()]


def one_of_two_processes():
    rows = slice(3 * dist.get_rank(), 3 * dist.get_rank() + 3)
    return [loss_and_gradients(kind, rows, DistributedDataParallel) for kind in SMALL]


def test_two_processes_equal_one_with_twice_the_batch():
    by_rank = on_processes(2, one_of_two_processes)
    for kind, (first_loss, gradients), (second_loss, _) in zip(SMALL, *by_rank, strict=True):
        found = (first_loss + second_loss) / 2, gradients
        assert all(gradient is not None for gradient in gradients)
        torch.testing.assert_close(found, loss_and_gradients(kind, slice(None)), atol=1e-9, rtol=0)
