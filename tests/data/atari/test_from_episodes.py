import pickle

import numpy as np
import pytest
import torch

from lightning_atlas import load_run
from lightning_atlas.callbacks import RunReport
from lightning_atlas.contracts import Variable
from lightning_atlas.data.atari import AtariARIDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.methods import KernelContrastive

from_episodes = AtariARIDataModule.from_episodes


def episodes_and_labels(count=10, first=0):
    """As `get_episodes` gives them. Episode e shows the numbers 10e to 10e + 4."""
    numbers = [range(10 * episode, 10 * episode + 5) for episode in range(first, first + count)]
    episodes = [[torch.full((1, 6, 4), float(n)) for n in episode] for episode in numbers]
    labels = [[{"ball_x": np.uint8(n), "lives": np.uint8(3)} for n in e] for e in numbers]
    return episodes, labels


def anchors(data, split):
    ((anchor, positive),) = data.pair_batches(split, 100)
    assert anchor.dtype == torch.uint8
    assert torch.equal(positive, anchor + 1)
    return sorted(anchor[:, 0, 0, 0].tolist())


def test_episodes_and_labels_follow_the_benchmarks_rules():
    episodes, labels = episodes_and_labels()
    episodes[8][1] = episodes[0][2]  # Seen in training.
    episodes[8][2] = episodes[7][4]  # Seen in validation.
    episodes[9][0] = episodes[8][0]  # Seen only in the test split, so it stays.
    data = pickle.loads(pickle.dumps(from_episodes(episodes, labels, game="Pong")))
    assert data.label_variables() == [Variable("ball_x", ("small_object",))]
    assert anchors(data, "val") == [70, 71, 72, 73]
    ((frames, values),) = data.labelled_batches("test")
    assert values[:, 0].tolist() == [80, 83, 84, 90, 91, 92, 93, 94]
    assert frames[:, 0, 0, 0].tolist() == [80, 83, 84, 80, 91, 92, 93, 94]
    assert data.budget()["probe_steps"] is None
    assert (data.benchmark().task, data.benchmark().scores) == ("pong", {})


def test_raw_screens_get_the_size_of_the_given_frames_without_them():
    later = AtariARIDataModule()
    later.load_state_dict(from_episodes(*episodes_and_labels()).state_dict())
    (inputs,) = later.raw_batches(np.full((2, 210, 160, 3), 7, np.uint8))
    assert inputs.equal(torch.full((2, 1, 6, 4), 7, dtype=torch.uint8))


def test_a_run_on_frames_of_any_game_is_loaded_for_raw_screens(make_trainer, tmp_path):
    episodes = torch.randint(256, (4, 6, 1, 32, 32))
    data = from_episodes(episodes, game="My own game", batch_size=4)
    model = KernelContrastive()
    trainer = make_trainer(max_steps=1, limit_val_batches=0, callbacks=[RunReport()])
    trainer.fit(model, data)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    screens = np.zeros((2, 210, 160), np.uint8)
    assert len(load_run(tmp_path, checkpoint=tmp_path / "last.ckpt").transform(screens)) == 2


def test_the_six_lists_keep_their_splits_and_pretraining_can_have_its_own():
    episodes, labels = episodes_and_labels(4)
    others, _ = episodes_and_labels(2, first=20)
    data = from_episodes(
        *(episodes[:1], episodes[1:3], labels[:1], labels[1:3], episodes[3:], labels[3:]),
        pretrain=(others[:1], others[1:]),
        annotations={"lives": {"address": 0, "categories": "mine"}},
    )
    data.prepare_data()
    assert data.label_variables()[1] == Variable("lives", ("mine",))
    assert data.labels("val")[:, 0].tolist() == [*range(10, 15), *range(20, 25)]
    assert [anchors(data, split)[0] for split in ("train", "val", "test")] == [200, 210, 30]


def test_episodes_without_labels_give_pairs_only():
    data = from_episodes(episodes_and_labels(5)[0], batch_size=4)
    assert len(data.train_dataloader()) == 4
    assert anchors(data, "val") == [40, 41, 42, 43]
    assert data.label_variables() == []
    with pytest.raises(InputError, match="without labels"):
        data.test_dataloader()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda e, y: (e[:2], y[:2]), "need 3 episodes"),
        (lambda e, y: (e, y[1:]), "differ in length"),
        (lambda e, y: (e, y, e), "got 3 lists"),
        (lambda e, y: (e, None), "must hold episodes"),
        (lambda e, y: (e, []), "no episodes"),
        (lambda e, y: ([*e, []],), "no frames in episode 10"),
        (lambda e, y: ([*e, [e[1][0] / 255]],), "Frame 0 of episode 10 must hold whole numbers"),
        (lambda e, y: ([*e, [torch.zeros(1, 5, 4)]],), "one shape"),
        (lambda e, y: ([[np.zeros((6, 4, 3))]] * 2,), "channels, height, width"),
        (lambda e, y: (e, [*y[:9], [{"other": 1}] * 5]), "same variables"),
        (lambda e, y: (e, [[{"x": 0.5}] * 5] * 10), "whole numbers"),
        (lambda e, y: ([e[0]] * 10, y), "Every test frame"),
    ],
)
def test_bad_lists_are_refused(spoil, message):
    with pytest.raises(InputError, match=message):
        from_episodes(*spoil(*episodes_and_labels()))
