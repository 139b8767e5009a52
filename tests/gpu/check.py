"""Test and time a GPU machine, without a network: the GPU tests, the benchmark and a whole game."""

import argparse
import json
import os
import platform
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import lightning
import psutil
import torch

from lightning_atlas.storage import atomic_path
from tests import tiny

TIME_LIMIT = 465
"""Seconds for all parts together, which leaves a margin within eight minutes."""

_ROOT = Path(__file__).parents[2]
_PROGRAM = [sys.executable, "-m", "lightning_atlas"]


def parts(rehearse, folder):
    """Each part's command, and the most seconds that it may take."""
    tests = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-rf"]
    game = [*_PROGRAM, "fit", "--config=dim_ua.yaml", "--config=gpu.yaml"]
    game += ["--config=paper/atari.yaml", f"--trainer.default_root_dir={folder}", "--run_name=game"]
    if rehearse:
        tests += ["tests/gpu/test_fake_cuda.py"]
        benchmark = ["--device=cpu", "--only=augmentation"]
        game += [*tiny.small_dim_ua(folder), "--trainer.accelerator=cpu", "--trainer.max_epochs=1"]
    else:
        tests += ["-m", "gpu", f"--numprocesses={min(os.cpu_count(), 8)}", *_files_with_gpu_tests()]
        benchmark = ["--device=cuda"]
        game += ["--data.game=Pong", "--trainer.accelerator=cuda"]
    # On a GPU the tests compile the real kernels.
    kernels = {"kernels": ([sys.executable, "-m", "tests.gpu.triton_kernels"], TIME_LIMIT)}
    return {
        "tests": (tests, 150),
        "benchmark": ([*_PROGRAM, "benchmark", *benchmark], 150),
        "game": (game, TIME_LIMIT),
    } | (kernels if rehearse else {})


def _files_with_gpu_tests():
    """The others may import peers, which this machine need not have."""
    files = sorted(_ROOT.glob("tests/**/test_*.py"))
    return [str(f) for f in files if f.parent.name == "gpu" or b"mark.gpu" in f.read_bytes()]


def run_part(command, seconds):
    started = time.monotonic()
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    with tempfile.TemporaryFile("w+", encoding="utf-8") as log:
        process = psutil.Popen(command, cwd=_ROOT, env=environment, stdout=log, stderr=log)
        try:
            status = "passed" if process.wait(max(seconds, 0)) == 0 else "failed"
        except psutil.TimeoutExpired:
            status = "out of time"
            for started_by_us in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    started_by_us.kill()
            process.communicate()
        log.seek(0)
        output = [line for line in log.read().splitlines() if line.strip()]
    return {"status": status, "seconds": round(time.monotonic() - started, 1), "output": output}


def main(arguments=None):
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("--output", type=Path, default="gpu-check.json", help="the results file")
    parser.add_argument("--only", nargs="+", choices=parts(True, ""), help="the parts to run")
    parser.add_argument("--rehearse", action="store_true", help="tiny parts, on the CPU")
    parser.add_argument("--no-time-limit", action="store_true", help="for a slower GPU")
    options = parser.parse_args(arguments)
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no GPU. Check the driver, or try the parts with --rehearse.")
    if not options.rehearse and "kernels" in (options.only or ()):
        parser.error("The part `kernels` needs --rehearse. On a GPU, `tests` compiles them.")
    if find_spec("lightning_atlas.configs") is None:
        parser.error("Install the project first: scripts/install dev, or pip install -e '.[dev]'.")
    results = {
        "format": 1,
        "device": "CPU (a rehearsal)" if options.rehearse else torch.cuda.get_device_name(),
        "cpu_cores": os.cpu_count(),
        "versions": {"python": platform.python_version()}
        | {module.__name__: module.__version__ for module in (torch, lightning)},
        "parts": {},
    }
    deadline = time.monotonic() + TIME_LIMIT
    with tempfile.TemporaryDirectory() as folder:
        for name, (command, seconds) in parts(options.rehearse, folder).items():
            if options.only and name not in options.only:
                continue
            seconds = 1e6 if options.no_time_limit else min(seconds, deadline - time.monotonic())
            part = results["parts"][name] = run_part(command, seconds)
            if (summary := Path(folder, name, "summary.json")).exists():
                part["summary"] = json.loads(summary.read_bytes())
            print(f"{name}: {part['status']} after {part['seconds']:.0f} s", flush=True)
            with atomic_path(options.output) as temporary:  # After each part, so none is lost.
                temporary.write_text(json.dumps(results, indent=1), encoding="utf-8")
    print(f"Wrote {options.output}")
    return int(any(part["status"] != "passed" for part in results["parts"].values()))


if __name__ == "__main__":
    sys.exit(main())
