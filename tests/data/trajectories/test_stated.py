"""What stored episodes state about their ends, their subjects and their pixels."""

import numpy as np
import pandas as pd
import pytest

from lightning_atlas.data import TrajectoryDataModule
from lightning_atlas.errors import InputError

STEP = np.arange(200)
EPISODE, IS_FIRST, IS_LAST = STEP // 20, STEP % 20 == 0, STEP % 20 == 19
VECTORS = np.random.default_rng(0).normal(size=(200, 3))
FRAMES = np.random.default_rng(0).integers(100, 600, size=(200, 16, 16), dtype=np.uint16)


@pytest.fixture
def stored(tmp_path):
    def open_with(observations=VECTORS, table=None, **arrays):
        np.savez(tmp_path / "a.npz", observations=observations, **arrays)
        if table:
            pd.DataFrame({"frame": STEP} | table).to_csv(tmp_path / "a.csv", index=False)
        data = TrajectoryDataModule(path=tmp_path / "a.npz")
        data.setup("fit")
        return data

    return open_with


@pytest.mark.parametrize(
    "arrays",
    [
        {"terminal": IS_LAST},
        {"timeout": IS_LAST},
        {"episode_start": IS_FIRST},
        {"step_type": np.where(IS_FIRST, 0, 1 + IS_LAST)},
        {"trial": EPISODE},
        {"traj_id": EPISODE},
        {"timestamp": 0.05 * STEP + 60 * EPISODE},
        {"timestamp": 0.05 * (STEP % 20)},
        {"table": {"time_s": 0.05 * STEP + 60 * EPISODE}},
    ],
)
def test_each_way_to_mark_an_end_cuts_there(stored, arrays):
    assert stored(**arrays).source.lengths.tolist() == [20] * 10


def test_a_gap_in_time_is_a_break_within_its_episode_and_jitter_is_none(stored):
    times = 0.05 * (STEP % 20 + 3 * (STEP >= 25) * (STEP < 40) + 0.1 * VECTORS[:, 0].clip(-2, 2))
    source = stored(terminals=IS_LAST, timestamp=times, trajectory=VECTORS[:, 1]).source
    assert source.lengths.tolist() == [20, 5, 15, *[20] * 8]
    assert source.units["name"].nunique() == 10


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"timestamp": VECTORS[:, 0]}, "often steps back"),
        ({"episode_ends": np.arange(20, 201, 20)}, "true or false for each"),
        ({"observations": FRAMES[:10], "rewards": np.ones((10, 16))}, "episodes and no images"),
        ({"observations": np.stack([FRAMES, FRAMES] * 2, axis=3)}, "single frames, not stacks"),
    ],
)
def test_what_would_be_misread_is_refused(stored, arrays, message):
    with pytest.raises(InputError, match=message):
        stored(**arrays)


@pytest.mark.parametrize(
    "arrays",
    [
        {"subject": EPISODE[:, None] % 4},
        {"subject": np.arange(10) % 4},
        {"table": {"subject": np.where(IS_FIRST, EPISODE % 4, np.nan)}},
    ],
)
def test_a_subject_is_held_out_however_it_is_noted(stored, arrays):
    data = stored(terminals=IS_LAST, **arrays)
    trained, tested = ({*(data.blocks(split)["unit"] % 4)} for split in ("train", "test"))
    assert data.budget()["held_out"] == "people"
    assert tested
    assert not trained & tested


@pytest.mark.parametrize("value", [65535, -9999])
def test_one_wild_pixel_does_not_flatten_all_frames_in_silence(stored, value):
    frames = FRAMES.astype(np.float32)
    assert stored(frames).preparation["range"] == [100, 599]
    frames[5, 3, 3] = value
    with pytest.raises(InputError, match="under 16 levels"):
        next(iter(stored(frames).train_dataloader()))
