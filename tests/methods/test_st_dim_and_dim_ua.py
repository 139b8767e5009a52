import copy
from functools import partial

import pytest
import torch
from lightning import Callback
from torch import nn
from torch.optim import SGD, Adafactor, Adam, AdamW, RMSprop
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_atlas.benchmark.plain import PlainModel
from lightning_atlas.errors import InputError
from lightning_atlas.losses.atlas import atlas_mmd
from lightning_atlas.methods import DIMUA, STDIM
from lightning_atlas.networks import PatchEncoder
from tests.networks.sprites import sprite_frames

SIZE = (48, 40)
VARIANTS = {
    "st_dim": partial(STDIM, 8),
    "dim_ua": partial(DIMUA, 3, 8),
    "no_dilation": partial(DIMUA, 3, 8, dilated_targets=False),
    "uniform_prior": partial(DIMUA, 3, 8, uniform_prior_weight=1.0),
}


def small(make, **options):
    encoder = PatchEncoder(1, [[4, 8, 4], [6, 4, 2], [5, 2, 1]])
    return make(encoder=encoder, input_shape=[1, *SIZE], **options)


class Pairs:
    def __init__(self, steps, size=SIZE, rows=8):
        self.batches = [sprite_frames(2 * rows, size, seed).chunk(2) for seed in range(steps)]

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


def assert_same_weights(ours, plain, tolerance):
    torch.testing.assert_close(
        PlainModel(ours).state_dict(), plain.state_dict(), atol=tolerance, rtol=0
    )


@pytest.mark.parametrize("make", [partial(STDIM, 16), partial(DIMUA, 4, 16)])
def test_twenty_adam_steps_give_the_plain_weights(make, make_trainer):
    ours, pairs = make().double(), Pairs(20, size=(210, 160), rows=3)
    plain, start = PlainModel(ours), PlainModel(ours)
    for model in (ours, plain):
        make_trainer(max_epochs=1, precision="64-true").fit(model, pairs)
    assert getattr(ours.head, "shares_updates", True)
    assert_same_weights(ours, plain, 1e-9)
    assert (plain.charts[0].weight - start.charts[0].weight).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("optimizer", "clipping", "is_exact"),
    [
        (partial(Adam, lr=1e-2), None, True),
        (partial(AdamW, lr=1e-2, weight_decay=0), None, True),
        (partial(SGD, lr=0.1, momentum=0.9), None, True),
        (partial(RMSprop, lr=1e-3), None, True),
        (partial(SGD, lr=0.1), "value", True),
        (partial(SGD, lr=0.1), "norm", False),
        (partial(Adam, lr=1e-2, weight_decay=0.1), None, False),
        (partial(AdamW, lr=1e-2), None, False),
    ],
)
def test_the_shortcut_is_taken_only_when_exact(optimizer, clipping, is_exact, make_trainer):
    ours = small(DIMUA, num_charts=3, chart_dim=8, optimizer=optimizer).double()
    plain = PlainModel(ours)
    plain.configure_optimizers = lambda: optimizer(plain.parameters())
    options = {"gradient_clip_val": 1e-3, "gradient_clip_algorithm": clipping} if clipping else {}
    for model in (ours, plain):
        make_trainer(max_epochs=1, precision="64-true", **options).fit(model, Pairs(4))
    assert ours.head.shares_updates == is_exact
    assert_same_weights(ours, plain, 1e-8)


class OwnLoss(DIMUA):
    def loss_terms(self, anchor, positive):
        return {**super().loss_terms(anchor, positive), "size": self(anchor).square().mean()}


@pytest.mark.parametrize(
    "make",
    [
        VARIANTS["no_dilation"],
        VARIANTS["uniform_prior"],
        partial(DIMUA, 3, 8, optimizer=Adafactor),
        partial(OwnLoss, 3, 8),
    ],
)
def test_charts_that_need_their_own_updates_get_them(make, make_trainer):
    model = small(make)
    model.head.share_updates(True)  # As after an earlier fit on the fast path.
    make_trainer(max_epochs=1).fit(model, Pairs(2))
    assert not model.head.shares_updates
    assert model.head.weight.requires_grad


def test_resuming_on_the_other_path_is_refused(make_trainer, tmp_path):
    trainer = make_trainer(max_steps=1)
    trainer.fit(small(VARIANTS["dim_ua"]), Pairs(2))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    with pytest.raises(InputError, match="gradient clipping"):
        make_trainer(max_steps=2, gradient_clip_val=1.0).fit(
            small(VARIANTS["dim_ua"]), Pairs(2), ckpt_path=tmp_path / "a.ckpt"
        )


@pytest.mark.parametrize("dilated", [True, False])
def test_the_step_gives_the_authors_total(reference, dilated):
    stored = reference("losses.json")
    x = {name: torch.tensor(v, dtype=torch.float64) for name, v in stored["inputs"].items()}

    class Lookup(nn.Module):
        """Inputs are row numbers, and the trunk holds a row's charts and membership logits."""

        def forward(self, rows):
            patches = torch.cat([x["local_anchor"], x["local_positive"]]).permute(0, 3, 1, 2)
            logits = torch.cat([x["membership_logits_anchor"], x["membership_logits_positive"]])
            trunk = torch.cat([x["charts_anchor"].flatten(1).repeat(2, 1), logits], dim=1)
            return patches[rows[:, 0].long()], trunk[rows[:, 0].long()]

    model = DIMUA(3, 4, dilated_targets=dilated, encoder=Lookup(), input_shape=[1]).double()
    pick = torch.eye(15)
    weights = {"head.weight": pick[:12].view(3, 4, 15), "head.gate.weight": pick[12:]}
    weights |= {
        f"{s}_score.{p}": x[f"{s}_{p}"] for s in ("global", "local") for p in ("weight", "bias")
    }
    model.load_state_dict(weights, strict=False)
    total = sum(model.loss_terms(*torch.arange(10.0)[:, None].chunk(2)).values())
    expected = stored["expected"]["total_dilated" if dilated else "total_weighted"]
    assert total.item() == pytest.approx(expected, abs=1e-9)


def test_the_three_choices_are_independent():
    pair = Pairs(1).batches[0]

    def terms(**choice):
        torch.manual_seed(0)
        return small(DIMUA, num_charts=3, chart_dim=8, **choice).loss_terms(*pair)

    def changed_by(**choice):
        base, other = terms(), terms(**choice)
        return {name for name in other if name not in base or other[name] != base[name]}

    assert changed_by(dilated_targets=False) == {"global_local"}
    assert changed_by(membership_weight=0) == {"membership"}
    assert changed_by(uniform_prior_weight=1) == {"uniform_prior"}


class FirstChart(DIMUA):
    def summarise(self, trunk):
        return self.head.charts(trunk)[:, 0]


@pytest.mark.parametrize("kind", [DIMUA, FirstChart])
@pytest.mark.parametrize("choice", [{}, {"dilated_targets": False}, {"specialise": True}])
def test_the_uniform_prior_adds_the_mmd_of_each_frame_and_nothing_else(kind, choice):
    pair = Pairs(1).batches[0]
    model = small(kind, num_charts=3, chart_dim=8, **choice).double()
    expected = sum(model.loss_terms(*pair).values())
    for stream, frames in enumerate(pair):
        _, membership, charts = model.atlas_view(frames)
        expected += atlas_mmd(membership, charts, model.uniform_noise(len(frames), 8, stream))
    model.uniform_prior_weight = 2.0
    found = sum(model.loss_terms(*pair).values())
    torch.testing.assert_close(found, expected)
    weights = list(model.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(loss, weights) for loss in (found, expected)))


def test_the_control_is_the_model_before_training(make_trainer):
    model, pairs = DIMUA(2, 8, input_shape=[1, *SIZE]), Pairs(3)
    frames = pairs.batches[0][0]
    before = model(frames)
    make_trainer(max_epochs=1).fit(model, pairs)
    assert not torch.allclose(model(frames), before)
    assert torch.equal(model.untrained_copy()(frames), before)


def test_an_encoder_without_patches_is_refused():
    with pytest.raises(InputError, match="must return \\(patches"):
        STDIM(encoder=nn.Flatten(), input_shape=[1, 8, 8])


def test_a_head_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(InputError, match="GB of memory"):
        DIMUA(1000, 1_000_000)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_loss_compiles_without_a_graph_break(variant):
    model, pair = small(VARIANTS[variant]), Pairs(1).batches[0]
    if variant == "dim_ua":
        model.head.share_updates(True)
    torch.compiler.reset()
    compiled = torch.compile(model.loss_terms, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*pair), model.loss_terms(*pair))


class HostReads(TorchDispatchMode):
    """Records the operations that would make the host wait for an accelerator."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if waits & set(operation.tags):
            self.found.append(operation)
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_loss_and_its_gradient_read_nothing_back(variant):
    model, pair = small(VARIANTS[variant]), Pairs(1).batches[0]
    model.encoder.reuse_windows = False  # As on any accelerator.
    with HostReads() as reads:
        loss = sum(model.loss_terms(*pair).values())
        loss.backward()
        assert reads.found == []
        loss.item()
    assert len(reads.found) == 1


class Losses(Callback):
    def __init__(self):
        self.seen = []

    def on_before_backward(self, trainer, module, loss):
        self.seen.append(loss.detach())


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_bf16_mixed_follows_float32(variant, accelerator, make_trainer):
    model, full, mixed = small(VARIANTS[variant]), Losses(), Losses()
    make_trainer(max_epochs=1, callbacks=[full]).fit(copy.deepcopy(model), Pairs(3))
    options = {"accelerator": accelerator, "devices": 1, "precision": "bf16-mixed"}
    make_trainer(max_epochs=1, callbacks=[mixed], **options).fit(model, Pairs(3))
    assert {loss.dtype for loss in mixed.seen} == {torch.float32}
    torch.testing.assert_close(
        torch.stack(mixed.seen).cpu(), torch.stack(full.seen), rtol=0.02, atol=0
    )


class ForbidSynchronisation(Callback):
    def __init__(self):
        self.guarded_steps = 0

    def on_train_batch_start(self, trainer, module, batch, index):
        if index >= 2:  # The first steps set up cuDNN and the optimizer's state.
            torch.cuda.set_sync_debug_mode("error")
            self.guarded_steps += 1

    def on_train_batch_end(self, *_):
        torch.cuda.set_sync_debug_mode("default")

    on_exception = on_train_batch_end


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_gpu_step_never_waits_for_the_device(variant, make_trainer):
    guard = ForbidSynchronisation()
    trainer = make_trainer(max_steps=6, accelerator="cuda", devices=1, callbacks=[guard])
    trainer.fit(small(VARIANTS[variant]), Pairs(8))
    assert guard.guarded_steps == 4


@pytest.mark.gpu
def test_the_gpu_trains_the_cpus_weights(make_trainer):
    ours = small(VARIANTS["dim_ua"]).double()
    plain = PlainModel(ours)
    make_trainer(max_epochs=1, precision="64-true").fit(plain, Pairs(20))
    make_trainer(max_epochs=1, precision="64-true", accelerator="cuda", devices=1).fit(
        ours, Pairs(20)
    )
    assert_same_weights(ours.cpu(), plain, 1e-8)
