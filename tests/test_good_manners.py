"""What only a fresh interpreter shows: the side effects of importing, and all that a run prints."""

import json
import re
import subprocess
import sys

from tests import tiny

# Lightning and torch change things when they are imported. That is not ours to undo.
IMPORT_EVERYTHING = """
import importlib, json, logging, os, pkgutil, random, signal, sys, threading, warnings
import lightning, matplotlib, numpy, torch
os.environ.update(KMP_DUPLICATE_LIB_OK="True", KMP_INIT_AT_FORK="FALSE")  # As scikit-learn does.

def state():
    loggers = {"root": logging.root, **logging.root.manager.loggerDict}
    return {
        "environment": dict(os.environ),
        "folder": (os.getcwd(), os.listdir()),
        "path": list(sys.path),
        "hooks": (sys.excepthook, warnings.showwarning, sys.stdout, sys.stderr),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "threads": (threading.active_count(), torch.get_num_threads()),
        "warning filters": list(warnings.filters),
        "logging": {
            name: (own.level, list(own.handlers)) for name, own in loggers.items()
            if name.startswith(("root", "lightning")) and isinstance(own, logging.Logger)
        },
        "random": random.getstate(),
        "numpy": ([numpy.array(x).tolist() for x in numpy.random.get_state()], numpy.geterr()),
        "torch random": torch.get_rng_state().tolist(),
        "torch": (
            torch.get_default_dtype(), torch.is_grad_enabled(), torch.cuda.is_initialized(),
            torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled(),
            torch.backends.cudnn.benchmark, torch.serialization.get_safe_globals(),
        ),
        "matplotlib": dict(dict.items(matplotlib.rcParams)),
        "Lightning": [dict(vars(kind)) for kind in (lightning.Trainer, lightning.LightningModule)],
    }

before = state()
import lightning_atlas
on_request = ("__main__", "atari.wrapper", "reporting.dashboard")
found = pkgutil.walk_packages(lightning_atlas.__path__, "lightning_atlas.")
names = [module.name for module in found if not module.name.endswith(on_request)]
for name in names:
    importlib.import_module(name)
after = state()
print(json.dumps({
    "imported": names,
    "changed": [name for name in before if before[name] != after[name]],
    "loaded": sorted({"wandb", "wandb_workspaces", "ale_py", "gymnasium"} & set(sys.modules)),
}))
"""

RUN_COMMANDS = """
import json, sys
from lightning_atlas.cli import main
sys.exit(any(main(command) for command in json.loads(sys.stdin.read())))
"""
# Progress, and our own warnings, each of which names its cure.
EXPECTED_ON_STDERR = re.compile(r"\s*$|(Training|Validating|Collecting|Scoring)\b|warning: ")


def python(script, folder, stdin=""):
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=folder, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_importing_changes_nothing_and_loads_neither_wandb_nor_the_emulator(tmp_path):
    done = python(IMPORT_EVERYTHING, tmp_path)
    found = json.loads(done.stdout)
    assert {"lightning_atlas.cli", "lightning_atlas.data.atari.emulator"} <= set(found["imported"])
    assert (found["changed"], found["loaded"], done.stderr) == ([], [], "")


def test_normal_runs_print_nothing_that_the_user_cannot_act_on(tmp_path, atari_cache):
    plain = ["--config=regions_spectral.yaml", "--trainer.callbacks=[]", "--run_name=first"]
    checkpoint = ["--ckpt_path", "runs/first/checkpoints/last.ckpt"]
    commands = [
        ["fit", "--config=dim_ua.yaml", *tiny.small_dim_ua(atari_cache), *tiny.FEW_STEPS],
        ["fit", *plain, *tiny.FEW_STEPS],
        ["test", *checkpoint],
        ["predict", *checkpoint],
        ["fit", *checkpoint, "--trainer.max_steps=8"],
    ]
    done = python(RUN_COMMANDS, tmp_path, json.dumps(commands))
    assert done.stdout.count("Run folder") == 4
    assert [line for line in done.stderr.splitlines() if not EXPECTED_ON_STDERR.match(line)] == []
    assert not re.search(r"(?i)warning\b(?!:)|\wWarning|deprecat|\btip\b", done.stdout)
