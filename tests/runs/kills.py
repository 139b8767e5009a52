"""Kill a real Atari run with SIGKILL, again and again, and check all that it leaves behind.

Each run is a process of its own. It kills itself a random way into the chosen phase, so the phase
is hit however slow the machine is. `scripts/stress` runs `main`.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import wraps
from pathlib import Path

import psutil
import yaml
from tqdm import tqdm

from lightning_atlas.callbacks import LinearProbe
from lightning_atlas.commands import train as trainer_cli
from lightning_atlas.data.episodes import collection
from lightning_atlas.data.episodes.rollout import Rollout
from lightning_atlas.methods.base import PairMethod
from lightning_atlas.runs.checkpoints import AtomicCheckpointIO
from lightning_atlas.runs.resume import Origin
from tests.runs.runs import assert_same_run, atlas, last, summary

# In the order of a run: the function, and its calls that a kill may fall in.
PHASES = {
    "collection": (collection, "write_rollout", range(2, 14)),
    "step": (PairMethod, "training_step", range(2, 5)),
    "checkpoint": (AtomicCheckpointIO, "save_checkpoint", range(2, 4)),
    "probe": (LinearProbe, "fit", range(2, 3)),
}
RECIPE = {
    "checkpoint_every_n_steps": 2,
    "model": {
        "class_path": "lightning_atlas.methods.DIMUA",
        "init_args": {"num_charts": 2, "chart_dim": 8},
    },
    "data": {
        "class_path": "lightning_atlas.data.AtariARIDataModule",
        "init_args": {
            "game": "Boxing",
            "batch_size": 4,
            "pretrain_steps": 560,
            "probe_steps": 560,
            "num_workers": 1,
        },
    },
    "trainer": {
        "accelerator": "cpu",
        "max_steps": 12,
        "val_check_interval": 12,
        "check_val_every_n_epoch": None,
        "limit_val_batches": 1,
        "limit_test_batches": 1,
        "log_every_n_steps": 1,
        "callbacks": [
            {
                "class_path": "lightning_atlas.callbacks.LinearProbe",
                "init_args": {"protocols": ["benchmark"], "max_epochs": 1},
            }
        ],
    },
}


def fit(root, phase=None, call=0, share=0.0):
    """Start or resume the run under `root`, as a sweep does. Returns the exit status."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, trainer_cli.__name__])  # Imports once, not each time.
    process = context.Process(target=_fit, args=(root, phase, call, share))
    process.start()
    try:
        process.join(timeout=900)
        return process.exitcode
    finally:
        process.kill()


def _fit(root, phase, call, share):
    root.mkdir(parents=True, exist_ok=True)
    with (root / "log.txt").open("a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a kill would leak.
    if phase:
        _die_in(*PHASES[phase][:2], call, share, root / "workers.json")
    (root / "tiny.yaml").write_text(yaml.safe_dump(RECIPE))
    words = ["fit", "--config", root / "tiny.yaml", "--run_name", "run"]
    words += ["--trainer.default_root_dir", root, "--data.data_dir", root / "cache"]
    if last(root / "run").exists():
        words += ["--ckpt_path", last(root / "run")]
    sys.exit(atlas(*words))


def _die_in(owner, name, call, share, workers_file):
    """Die in that call, after `share` of the time that the call before it took, or at its end."""
    function, durations = getattr(owner, name), []

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    @wraps(function)
    def doomed(*arguments, **options):
        is_chosen = len(durations) + 1 == call
        if is_chosen:
            workers_file.write_text(json.dumps([own.pid for own in psutil.Process().children()]))
            threading.Timer(share * durations[-1], die).start()
        started = time.perf_counter()
        result = function(*arguments, **options)
        durations.append(time.perf_counter() - started)
        return die() if is_chosen else result

    setattr(owner, name, doomed)


def rollouts(root):
    return {path.relative_to(root): path for path in root.rglob("emulator*.rollout")}


def kill_then_finish(root, reference, phases, rng):
    """Kill one run once in each of `phases`, let it end, and compare it with `reference`."""
    finished = {}
    for phase in phases:
        call, share = rng.choice(PHASES[phase][2]), rng.random()
        status = fit(root, phase, call, share)
        assert status == -signal.SIGKILL, (root / "log.txt").read_text()
        _wait_for_the_end_of(json.loads((root / "workers.json").read_text()))
        for name, path in rollouts(root).items():
            Rollout(path, {})
            assert path.read_bytes() == (reference / name).read_bytes()
            finished.setdefault(path, path.stat().st_mtime_ns)
        step = Origin(last(root / "run")).steps if last(root / "run").exists() else None
        assert not (root / "run" / "summary.json").exists()
        partials = len(list(root.rglob(".*.partial*")))
        print(
            f"killed in {phase} {call} at {share:.0%}: {len(finished)} whole rollouts, "
            f"checkpoint of step {step}, {partials} temporary file(s)",
            flush=True,
        )
    assert fit(root) == 0, (root / "log.txt").read_text()
    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    assert rollouts(root).keys() == rollouts(reference).keys()
    assert not list(root.rglob(".*.partial*"))
    assert "test/probe/f1" in summary(root / "run")["metrics"]
    assert_same_run(root / "run", reference / "run")


def _wait_for_the_end_of(workers):
    deadline = time.monotonic() + 120
    for pid in workers:
        with suppress(psutil.NoSuchProcess):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"Worker {pid} has outlived its run."
                time.sleep(0.05)


def main():
    parser = argparse.ArgumentParser("scripts/stress", description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as scratch:
        reference = Path(scratch, "uninterrupted")
        assert fit(reference) == 0, (reference / "log.txt").read_text()
        for done in range(0, options.kills, len(PHASES)):
            phases = list(PHASES)[: options.kills - done]
            kill_then_finish(Path(scratch, str(done)), reference, phases, rng)
            print("resumed to the same weights, scores and metrics.csv", flush=True)
    print(f"All {options.kills} kills passed.")
