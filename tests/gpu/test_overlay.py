"""`--config gpu.yaml` on the command line, and `scripts/gpu-check`."""

import json
import sys
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import yaml
from lightning import Trainer, seed_everything

from lightning_atlas.cli import main
from lightning_atlas.commands.check_ddp.local_processes import on_processes
from lightning_atlas.data import RegionsDataModule
from lightning_atlas.errors import AtlasWarning
from lightning_atlas.gpu import FastPath
from lightning_atlas.methods import KernelContrastive
from lightning_atlas.recipes.finding import is_recipe, shipped_configs
from tests import tiny
from tests.gpu import check

pytestmark = pytest.mark.usefixtures("unsaved_figures")


def test_on_a_cpu_a_recipe_gives_its_usual_result(tmp_path, atari_cache, capsys):
    flags = [*tiny.FEW_STEPS, *tiny.small_dim_ua(atari_cache), "--trainer.max_steps=5"]
    flags.append(f"--trainer.default_root_dir={tmp_path}")
    flags += ["--checkpoint_every_n_steps=2", "--trainer.log_every_n_steps=1"]  # Both at one step.
    for name, overlays in {"usual": [], "fast": ["--config=gpu.yaml"]}.items():
        assert main(["fit", "--config=dim_ua.yaml", *overlays, *flags, f"--run_name={name}"]) == 0
    said = capsys.readouterr().err
    assert said.count("FastPath leaves off bf16, TF32 and the compiled step") == 1

    def both(name):
        return [(tmp_path / run / name).read_text(encoding="utf-8") for run in ("usual", "fast")]

    usual, fast = map(json.loads, both("summary.json"))
    assert fast["metrics"] == usual["metrics"]
    assert fast["hardware"] == usual["hardware"] | {"fast_path": "none"}
    assert len(set(both("metrics.csv"))) == 1

    embeddings = []
    for name in ("usual", "fast"):
        checkpoint, output = tmp_path / name / "checkpoints/last.ckpt", tmp_path / f"{name}.npz"
        assert main(["predict", f"--ckpt_path={checkpoint}", f"--output={output}"]) == 0
        with np.load(output) as arrays:
            embeddings.append(arrays["embeddings"])
    np.testing.assert_array_equal(*embeddings)


def test_it_changes_only_the_plugins_of_a_recipe(capsys):
    def resolved(*configs):
        with pytest.raises(SystemExit, match="0"):
            main(["fit", *(f"--config={name}.yaml" for name in configs), "--print_config"])
        return yaml.safe_load(capsys.readouterr().out)

    plain, fast = resolved("dim_ua", "paper/atari"), resolved("dim_ua", "gpu", "paper/atari")
    (plugin,), plain["trainer"]["plugins"] = fast["trainer"]["plugins"], fast["trainer"]["plugins"]
    assert (plugin["class_path"], fast) == ("lightning_atlas.gpu.FastPath", plain)
    for path in filter(is_recipe, shipped_configs().values()):
        assert not {"plugins", "precision"} & set(yaml.safe_load(path.read_bytes())["trainer"])


def test_a_precision_beside_it_is_refused_with_a_cure_that_works(capsys):
    words = ["fit", "--config=regions_spectral.yaml", "--config=gpu.yaml"]
    assert main([*words, "--trainer.precision=32"]) == 2
    cure = capsys.readouterr().err.strip(".\n").split()[-2:]
    with pytest.raises(SystemExit, match="0"):
        main([*words, *cure, "--print_config"])
    (plugin,) = yaml.safe_load(capsys.readouterr().out)["trainer"]["plugins"]
    assert plugin["init_args"]["bf16"] is False


def test_a_bad_argument_of_the_plugin_is_refused(capsys):
    words = ["fit", "--config=regions_spectral.yaml", "--config=gpu.yaml"]
    assert main([*words, "--trainer.plugins.memory_share=50"]) == 2
    assert "memory_share must be from 0 to 1" in capsys.readouterr().err


def test_the_check_of_a_machine_writes_what_passed_and_what_did_not(tmp_path, monkeypatch):
    def parts(*_):
        return {
            "passes": ([sys.executable, "-c", "print('all well')"], 20),
            "fails": ([sys.executable, "-c", "raise SystemExit('no driver')"], 20),
            "hangs": ([sys.executable, "-c", "print('so far'); import time; time.sleep(60)"], 2),
        }

    monkeypatch.setattr(check, "parts", parts)
    output = tmp_path / "results.json"
    assert check.main(["--rehearse", f"--output={output}"]) == 1
    results = json.loads(output.read_text(encoding="utf-8"))
    assert {name: (p["status"], p["output"]) for name, p in results["parts"].items()} == {
        "passes": ("passed", ["all well"]),
        "fails": ("failed", ["no driver"]),
        "hangs": ("out of time", ["so far"]),
    }
    assert results["versions"]["torch"] == torch.__version__


def fit_on_regions(folder, processes):
    seed_everything(0)
    model = KernelContrastive(optimizer=partial(torch.optim.SGD, lr=1e-3))
    plugin = FastPath(bf16=False, tf32=False, on_cpu=True) if processes > 1 else None
    trainer = Trainer(
        accelerator="cpu",
        devices=processes,
        strategy="ddp",
        plugins=plugin,
        max_steps=4,
        limit_val_batches=0,
        logger=False,
        default_root_dir=folder,
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.fit(model, RegionsDataModule(batch_size=16 // processes))
    said = [str(warning.message) for warning in caught if warning.category is AtlasWarning]
    return said, [model.state_dict(), trainer.callback_metrics["train/loss"]]


def test_several_processes_run_the_eager_step_and_learn_what_one_does(tmp_path):
    ((_, alone),) = on_processes(1, fit_on_regions, tmp_path, 1)
    (said, first), (also_said, second) = on_processes(2, fit_on_regions, tmp_path, 2)
    assert said + also_said == [
        "FastPath leaves off the compiled step: the loss gathers from the other processes."
    ]
    torch.testing.assert_close([first, second], [alone, alone])
