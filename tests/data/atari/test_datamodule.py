import json
import pickle
import re
from typing import get_args

import numpy as np
import pytest
import torch
from lightning import LightningModule
from scipy.stats import entropy

from lightning_atlas.contracts import HasBudget, LabelledData, PairData, Split
from lightning_atlas.data.atari import AtariARIDataModule
from lightning_atlas.data.atari.annotations import shipped_table
from lightning_atlas.data.atari.protocol import collection_of, ordered_splits
from lightning_atlas.data.episodes.frames import Frames
from lightning_atlas.errors import InputError


def whole(batches):
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def cached(data, purpose):
    rollouts = collection_of(data.data_dir, "boxing", purpose, 3, 560).rollouts(0)
    return Frames(rollouts, (1, 210, 160), np.uint8)


def ram_of(frames):
    return np.concatenate([rollout.records["notes"] for rollout in frames.rollouts])


def as_bytes(*frames):
    return [b"".join(frame.numpy().tobytes() for frame in row) for row in zip(*frames, strict=True)]


def test_pairs_are_consecutive_frames_of_one_episode(boxing):
    pretraining, probe = (
        cached(boxing, purpose).read(np.arange(560)).view(8, 70, 1, 210, 160)
        for purpose in ("pretrain", "probe")
    )
    assert len({tuple(as_bytes(episode)) for episode in [*pretraining, *probe]}) == 16
    splits = {"train": pretraining[:6], "val": pretraining[6:], "test": probe[6:]}
    for split, episodes in splits.items():
        expected = as_bytes(episodes[:, :-1].flatten(0, 1), episodes[:, 1:].flatten(0, 1))
        assert sorted(as_bytes(*whole(boxing.pair_batches(split, 1000)))) == sorted(expected)


def test_labelled_splits_match_a_plain_reading_of_the_cache(boxing):
    frames = cached(boxing, "probe")
    pixels, ram = frames.read(np.arange(560)), ram_of(frames)
    table = shipped_table()["boxing"]
    kept = [row for row in table if entropy(np.bincount(ram[:, row.address])) >= 0.6]
    assert 0 < len(kept) < len(table)
    assert [(v.name, v.categories) for v in boxing.label_variables()] == [r[::2] for r in kept]

    everything = as_bytes(pixels)
    unseen = [i for i in range(420, 560) if everything[i] not in everything[:420]]
    for split, rows in {"train": range(350), "val": range(350, 420), "test": unseen}.items():
        inputs, labels = whole(boxing.labelled_batches(split))
        assert torch.equal(inputs, pixels[list(rows)])
        assert labels.tolist() == ram[rows][:, [row.address for row in kept]].tolist()
        assert torch.equal(boxing.labels(split), labels)


@pytest.mark.parametrize("episodes", range(3, 25))
def test_splits_are_never_empty_and_are_the_benchmarks_where_it_has_any(episodes):
    probing, splits = ordered_splits(episodes, True).tolist(), list(get_args(Split))
    assert list(dict.fromkeys(probing)) == splits
    assert probing == sorted(probing, key=splits.index)
    assert set(ordered_splits(episodes - 1, False)) == {"train", "val"}
    if benchmarks := range(int(0.7 * episodes), int(0.8 * episodes)):
        assert [i for i in range(episodes) if probing[i] == "val"] == list(benchmarks)


def test_it_trains_under_a_trainer_after_pickling(boxing, make_trainer):
    class Recorder(LightningModule):
        def training_step(self, batch):
            seen.extend((view.dtype, *view.shape) for view in batch)
            return torch.zeros((), requires_grad=True)

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    seen, copy = [], pickle.loads(pickle.dumps(boxing))
    make_trainer(max_steps=2, limit_val_batches=0).fit(Recorder(), datamodule=copy)
    assert set(seen) == {(torch.uint8, 16, 1, 210, 160)}
    assert all(isinstance(copy, kind) for kind in (LabelledData, PairData, HasBudget))
    assert not copy.symmetric_pairs


def test_budget(boxing):
    budget = json.loads(json.dumps(boxing.budget()))
    assert boxing.benchmark().scores["ST-DIM"] == 0.58
    assert budget == {
        "title": "boxing",
        "held_out": "episodes",
        "split_by": "episode",
        "game": "boxing",
        "pretrain_steps": 560,
        "probe_steps": 560,
        "pretrain_frames": 560,
        "training_items": 6 * 69,
        "probe_frames": 560,
        "probe_train_frames": 350,
        "probe_val_frames": 70,
        "probe_test_frames": len(boxing.labels("test")),
    }


def test_other_spellings_and_tables_share_the_cache_and_probing_needs_no_pretraining(boxing):
    before = sorted(boxing.data_dir.rglob("*"))
    table = {"x": 32, "clock": 17}
    data = AtariARIDataModule(
        "ALE/Boxing-v5", boxing.data_dir, probe_steps=560, seed=3, annotations=table
    )
    assert (
        data.labels("val").tolist() == ram_of(cached(boxing, "probe"))[350:420, [32, 17]].tolist()
    )
    assert sorted(boxing.data_dir.rglob("*")) == before


def test_too_few_episodes_is_an_error_whose_advice_works(tmp_path):
    def breakout(steps):
        return AtariARIDataModule("Breakout", tmp_path, probe_steps=steps, num_workers=0)

    with pytest.raises(InputError, match=r"probe_steps=520 gives \d episode") as refusal:
        breakout(520).prepare_data()
    advice = int(re.search(r"Ask for probe_steps=(\d+)", str(refusal.value))[1])
    data = breakout(advice)
    assert all(len(data.labels(split)) for split in get_args(Split))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"game": "Pnog"}, "Did you mean 'pong'"),
        ({"pretrain_steps": 100}, "Ask for pretrain_steps=4000"),
        ({"probe_steps": 5e4}, "probe_steps must be a whole number"),
        ({"num_workers": -1}, "num_workers"),
        ({"annotations": "missing.csv"}, "missing.csv"),
        ({"annotations": [49]}, "CSV file or a mapping"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises(InputError, match=message):
        AtariARIDataModule(**arguments)
