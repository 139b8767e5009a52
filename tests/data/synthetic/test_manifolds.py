import pytest
import torch
from lightning import Trainer

from lightning_atlas.callbacks import DistributionShift, LinearProbe
from lightning_atlas.data import ManifoldsDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.methods import KernelContrastive


def labelled(data, split):
    return [torch.cat(part) for part in zip(*data.labelled_batches(split), strict=True)]


def test_each_piece_is_a_bent_sphere_and_a_pair_stays_on_one():
    data = ManifoldsDataModule([1, 4], step=0.2)
    inputs, labels = labelled(data, "train")
    (pair,) = data.pair_batches("val", 256)
    on_piece = []
    for piece, dimension in enumerate(data.dimensions):
        _, values, directions = torch.linalg.svd(
            inputs[labels[:, 0] == piece].double().asin(), full_matrices=False
        )
        assert (values > 1e-3 * values[0]).sum() == dimension + 1
        outside = directions[dimension + 1 :].T
        on_piece.append([(view.double().asin() @ outside).norm(dim=1) < 1e-3 for view in pair])
    for anchors, positives in on_piece:
        assert anchors.equal(positives)
        assert 100 < anchors.sum() < 156
    assert (on_piece[0][0] ^ on_piece[1][0]).all()
    assert labels[:, 1].unique().tolist() == list(range(8))
    cosines = torch.cosine_similarity(*(view.asin() for view in pair))
    assert cosines.clamp(max=1).acos().square().mean().sqrt() == pytest.approx(0.2, rel=0.2)


def test_splits_differ_and_a_seed_repeats():
    first, again, other = (ManifoldsDataModule(seed=seed) for seed in (0, 0, 1))
    inputs = labelled(first, "val")[0]
    assert inputs.equal(labelled(again, "val")[0])
    assert not inputs.equal(labelled(other, "val")[0])
    assert not inputs[:9].equal(labelled(first, "test")[0][:9])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dimensions", []),
        ("dimensions", [2, 0]),
        ("ambient_dim", 5),
        ("ambient_dim", 10**12),
        ("step", 0),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(InputError, match=name):
        ManifoldsDataModule(**{name: value})


def test_a_checkpoint_keeps_its_pieces_under_another_seed():
    trained, scored = ManifoldsDataModule([1], seed=0), ManifoldsDataModule([1], seed=1)

    def distance():
        old, new = (data.labelled_batches("val")[0][0] for data in (trained, scored))
        return torch.cdist(new, old).amin(1).median()

    assert distance() > 1
    scored.load_state_dict(trained.state_dict())
    assert 0 < distance() < 0.1


def test_the_other_data_of_a_shift_keeps_its_own_pieces(tmp_path):
    own, other = (ManifoldsDataModule([1], seed=seed) for seed in (0, 1))
    callbacks = [
        LinearProbe("benchmark", max_epochs=1, baseline=False),
        DistributionShift(data=other),
    ]
    trainer = Trainer(callbacks=callbacks, limit_test_batches=1, default_root_dir=tmp_path)
    trainer.test(KernelContrastive(), own)
    assert other.state_dict() != own.state_dict()
