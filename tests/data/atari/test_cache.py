import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_atlas.data.atari import emulator
from lightning_atlas.data.atari.protocol import MIN_EPISODE_FRAMES, collection_of
from lightning_atlas.data.episodes.frames import Frames
from lightning_atlas.data.episodes.rollout import DamagedRollout, Rollout, write_rollout
from lightning_atlas.errors import AtlasError, InputError, StorageError
from lightning_atlas.playing.steps import packed
from lightning_atlas.playing.user_code import UserCode
from lightning_atlas.storage import _host, exclusive

SAMPLE = Path(__file__).with_name("format1.rollout")


def collect(root, num_workers=0):
    return collection_of(root, "boxing", "probe", 3, 560).rollouts(num_workers)


def screens(rollouts):
    return Frames(rollouts, (1, -1, 160), np.uint8)


def ram_of(frames):
    return np.concatenate([r.records["notes"] for r in frames.rollouts if r.records.size])


def files(root):
    return sorted(root.glob("atari/boxing/probe-*/emulator*.rollout"))


def drawn_frame(position):
    frame = np.zeros((210, 160), np.uint8)
    frame[position] = position + 1
    return frame


def drawn_steps(*episode_lengths):
    episodes = np.repeat(range(len(episode_lengths)), episode_lengths).tolist()
    return packed(
        (episode, drawn_frame(step), bytes((step + address) % 256 for address in range(128)))
        for step, episode in enumerate(episodes)
    )


def test_the_stored_sample_of_format_1_still_reads():
    """It holds `drawn_steps(65)`."""
    frames = screens([Rollout(SAMPLE, {"game": "pong"})])
    assert frames.episode_lengths.tolist() == [65]
    assert np.array_equal(frames.read(np.arange(65))[:, 0], [drawn_frame(i) for i in range(65)])
    assert ram_of(frames)[:, [0, 127]].tolist() == [[i, i + 127] for i in range(65)]
    assert frames.fingerprints.tobytes() == b"".join(s.fingerprint for s in drawn_steps(65))


def test_episodes_of_64_frames_or_fewer_are_dropped(tmp_path):
    write_rollout(tmp_path / "some", {}, drawn_steps(3, 65, 64, 66, 9), MIN_EPISODE_FRAMES)
    write_rollout(tmp_path / "none", {}, drawn_steps(64), MIN_EPISODE_FRAMES)
    frames = screens([Rollout(tmp_path / name, {}) for name in ("none", "some", "none")])
    kept = [*range(3, 68), *range(132, 198)]
    assert frames.episode_lengths.tolist() == [65, 66]
    assert ram_of(frames)[:, 0].tolist() == kept
    order = np.random.default_rng(0).permutation(len(kept))
    assert np.array_equal(frames.read(order)[:, 0], [drawn_frame(kept[i]) for i in order])


@given(st.integers(0, SAMPLE.stat().st_size - 1), st.integers(0, 7), st.booleans())
def test_any_flipped_bit_or_cut_is_found(tmp_path_factory, position, bit, cut):
    content = bytearray(SAMPLE.read_bytes())
    content[position] ^= 1 << bit
    path = tmp_path_factory.getbasetemp() / "mangled.rollout"
    path.write_bytes(content[:position] if cut else content)
    with pytest.raises(InputError, match=r"mangled\.rollout"):
        Rollout(path, {})


def test_the_cache_is_lossless_and_small(boxing):
    rollouts = collect(boxing.data_dir)
    frames = screens(rollouts[5:6])
    _, played, ram = zip(*islice(emulator.played_frames("boxing", [1, 5, 3]), 70), strict=True)
    assert np.array_equal(frames.read(np.arange(70))[:, 0], played)
    assert np.array_equal(ram_of(frames), ram)
    assert sum(rollout.store.stat().st_size for rollout in rollouts) < 560 * 210 * 160 / 10


def test_only_damaged_or_missing_rollouts_are_played_again(boxing_cache, capsys):
    paths = files(boxing_cache)
    contents = [path.read_bytes() for path in paths]
    paths[0].write_bytes(contents[0][:-1])
    paths[1].write_bytes(contents[7])  # Whole, but another emulator's.
    paths[2].rename(paths[2].with_name(f".emulator2.{_host()}-{2**30}-0a1b2c3d.partial.rollout"))
    untouched = [path.stat().st_ino for path in paths[3:]]
    collect(boxing_cache, num_workers=0)  # Workers made the originals.
    assert capsys.readouterr().out.count("is damaged") == 2
    assert sorted(paths[0].parent.iterdir()) == paths
    assert [path.read_bytes() for path in paths] == contents
    assert [path.stat().st_ino for path in paths[3:]] == untouched


def test_damage_during_a_run_is_never_read_as_a_frame(boxing_cache):
    frames = screens(collect(boxing_cache))
    with files(boxing_cache)[0].open("r+b") as file:
        file.seek(1000)
        file.write(b"damage")
    with pytest.raises(DamagedRollout, match="emulator0"):
        frames.read(np.arange(70))


def test_a_newer_format_is_refused_and_kept(boxing_cache):
    path = files(boxing_cache)[4]
    newer = path.read_bytes().replace(b'"format": 1', b'"format": 2', 1)
    path.write_bytes(newer)
    with pytest.raises(InputError, match=r"emulator4\.rollout has format 2"):
        collect(boxing_cache)
    assert path.read_bytes() == newer


def test_two_runs_on_one_cache_play_once(boxing_cache, monkeypatch):
    played, play = [], emulator.play
    monkeypatch.setattr(emulator, "play", lambda *job: played.append(job) or play(*job))
    files(boxing_cache)[6].unlink()
    with ThreadPoolExecutor(2) as runs:
        results = list(runs.map(collect, [boxing_cache] * 2))
    assert played == [("boxing", [1, 6, 3], 70)]
    assert [len(rollouts) for rollouts in results] == [8, 8]


def test_a_full_disk_is_an_error_that_leaves_no_file_or_worker(tmp_path, monkeypatch):
    def no_space(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(
        "lightning_atlas.data.episodes.rollout.zlib", SimpleNamespace(crc32=no_space)
    )
    before = psutil.Process().children()
    with pytest.raises(StorageError, match="No space left"):
        collect(tmp_path, num_workers=2)
    assert not list(tmp_path.rglob("*.rollout"))
    assert psutil.Process().children() == before


def test_a_failing_worker_is_an_error_with_its_last_words(tmp_path):
    with pytest.raises(AtlasError, match="KeyError: 'nogame'"):
        collection_of(tmp_path, "nogame", "probe", 0, 560).rollouts(1)


def test_a_job_that_cannot_fit_on_disk_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"probe_steps=10+\) needs about [\d,.]+ GB"):
        collection_of(tmp_path, "pong", "probe", 0, 10**13).rollouts(1)


def test_a_run_says_that_it_waits_for_another(tmp_path, capsys):
    folder, said = tmp_path / "frames", ""

    def wait():
        with exclusive(folder):
            return True

    with ThreadPoolExecutor(1) as other:
        with exclusive(folder):
            waiting, deadline = other.submit(wait), time.monotonic() + 30
            while not (said := capsys.readouterr().err) and time.monotonic() < deadline:
                time.sleep(0.05)
        assert waiting.result()
    assert f"Waiting for another run that is making {folder}" in said


def test_a_worker_whose_policy_hangs_ends_with_its_parents_pipe(tmp_path):
    """The system closes that when the parent is killed."""
    playing = tmp_path / "playing"
    policy = UserCode("policy", lambda _: playing.touch() or time.sleep(300))
    command = [sys.executable, "-P", emulator.__file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as worker:
        try:
            os.write(worker.stdin.fileno(), pickle.dumps([("boxing", [0], 100, policy)]))
            while not playing.exists():
                assert worker.poll() is None
                time.sleep(0.05)
            worker.stdin.close()
            assert worker.wait(timeout=30) == 1
        finally:
            worker.kill()
