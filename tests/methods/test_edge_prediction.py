import json

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_atlas.cli import main
from lightning_atlas.data import AtariARIDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.control import make_control
from lightning_atlas.losses.presence import presence_loss
from lightning_atlas.methods import EdgePrediction
from tests import tiny


def moving_dot(count=512):
    """A dot that steps right on a textured background, and noise that the next frame lacks."""
    generator = torch.Generator().manual_seed(0)
    background = torch.randint(50, (1, 12, 12), dtype=torch.uint8, generator=generator)
    frames = background.repeat(2, count, 1, 1, 1)
    columns = torch.randint(1, 9, (count,), generator=generator)
    for time, own in enumerate(frames):
        own[range(count), 0, 1, columns + time] = 200
        for shade in (100, 110, 120):
            noise = torch.randint(4, 11, (2, count), generator=generator)
            own[range(count), 0, noise[0], noise[1]] = shade
    return frames, columns, background


@pytest.fixture
def train(make_trainer):
    def fit(steps, data=None, ckpt_path=None, **options):
        torch.manual_seed(0)
        model = EdgePrediction(7, num_edges=200, learning_rate=0.02, **options)
        trainer = make_trainer(max_steps=steps, limit_val_batches=0)
        data = data or DataLoader(TensorDataset(*moving_dot()[0]), 128)
        trainer.fit(model, data, ckpt_path=ckpt_path)
        return model.eval()

    return fit


def explained(features, labels):
    targets = nn.functional.one_hot(labels).float()
    targets -= targets.mean(0)
    fit = features @ torch.linalg.lstsq(features, targets).solution
    return 1 - (targets - fit).square().sum() / targets.square().sum()


def test_the_loss_is_the_negative_log_likelihood_of_presence():
    logits, counts = torch.randn(6, 9), torch.randint(3, (6, 9))
    likelihood = torch.distributions.Bernoulli(logits=logits).log_prob(counts.clamp(max=1).float())
    torch.testing.assert_close(presence_loss(logits, counts), -likelihood.sum(1).mean())


def test_training_keeps_what_predicts_the_next_frame(train):
    (frames, _), columns, background = moving_dot()
    model = train(200)
    assert model.edges.background.equal(background)
    assert explained(model(frames), columns) > 0.8
    assert explained(model.untrained_copy()(frames), columns) < 0.4


@pytest.mark.parametrize("own_encoder", [False, True])
def test_the_control_has_random_weights_and_a_whitening_of_its_own(train, own_encoder):
    model = train(200, encoder=nn.Linear(200, 7) if own_encoder else None)
    control, frames = model.untrained_copy(), moving_dot()[0][0]
    assert not control.encoder.weight.allclose(model.encoder.weight)
    assert control.edges(frames).equal(model.edges(frames))
    for module, tolerance in ((control, 0.01), (make_control(model)[0], 0.01), (model, 0.3)):
        features = module(frames).detach()
        moments = features.T @ features / len(features)
        torch.testing.assert_close(moments, torch.eye(7), atol=tolerance, rtol=0)


def test_a_checkpoint_brings_its_control_and_resumes_exactly(train, tmp_path, atari_cache):
    def boxing():
        return AtariARIDataModule(data_dir=atari_cache, batch_size=8, **tiny.BOXING)

    half = train(4, boxing())
    half.trainer.save_checkpoint(tmp_path / "half.ckpt")
    loaded = EdgePrediction.load_from_checkpoint(tmp_path / "half.ckpt", weights_only=True)
    frames = boxing().pair_batches("val", 4)[0].anchor
    assert loaded.cpu().untrained_copy()(frames).equal(half.untrained_copy()(frames))
    resumed = train(8, boxing(), tmp_path / "half.ckpt")
    whole = train(8, boxing())
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_frames_of_another_size_are_refused(train, make_trainer, tmp_path):
    train(1).trainer.save_checkpoint(tmp_path / "last.ckpt")
    larger = DataLoader(TensorDataset(*torch.zeros(2, 4, 1, 13, 12)), 4)
    with pytest.raises(InputError, match=r"\[1, 12, 12\], and the data has \[1, 13, 12\]"):
        make_trainer().test(EdgePrediction(7, num_edges=200), larger, tmp_path / "last.ckpt")
    with pytest.raises(InputError, match=r"\[1, 12, 12\], and the data has \[1, 13, 12\]"):
        make_trainer().test(EdgePrediction.load_from_checkpoint(tmp_path / "last.ckpt"), larger)


def test_a_loader_that_can_be_read_once_is_refused(make_trainer):
    batches = (torch.zeros(2, 4, 1, 5, 5).unbind() for _ in range(3))
    with pytest.raises(InputError, match="Pass a DataLoader"):
        make_trainer(max_epochs=1).fit(EdgePrediction(4, input_shape=[1, 5, 5]), batches)


@pytest.mark.parametrize(
    "recipe", ["atari_fast.yaml", "atari_best.yaml --model.num_shapes=64 --model.num_cells=32"]
)
def test_the_recipe_runs_and_its_checkpoint_scores_the_same(
    recipe, tmp_path, atari_cache, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    data = [flag for flag in tiny.small_dim_ua(atari_cache) if flag.startswith("--data")]
    small = ["--model.feature_dim=8", "--model.num_edges=256", *data, *tiny.FEW_STEPS]
    assert main(["fit", "--config", *recipe.split(), *small, "--run_name=fit"]) == 0
    assert main(["test", "--ckpt_path=runs/fit/checkpoints/last.ckpt", "--run_name=test"]) == 0
    fit, test = (
        json.loads((tmp_path / "runs" / name / "summary.json").read_text())["metrics"]
        for name in ("fit", "test")
    )
    for name in ("test/probe/f1", "test/untrained/probe/f1", "test/loss"):
        assert test[name] == pytest.approx(fit[name])
