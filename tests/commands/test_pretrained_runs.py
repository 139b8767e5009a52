import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from lightning_atlas import load_run
from lightning_atlas.cli import main
from lightning_atlas.commands.train import TrainerCLI
from lightning_atlas.runs.signals import StopSignals
from tests import tiny
from tests.pretrained_models import save

pytestmark = pytest.mark.usefixtures("unsaved_figures")
TEST = "test --config pretrained.yaml --model.name model --data.path images"
CALLBACKS = [
    {"class_path": "lightning_atlas.callbacks.LinearProbe", "init_args": {"max_epochs": 2}},
    {"class_path": "lightning_atlas.callbacks.FeatureMonitor"},
    {
        "class_path": "lightning_atlas.callbacks.KernelPCA",
        "init_args": {"num_components": 3, "num_pairs": 60, "num_held_out_pairs": 20},
    },
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line, *flags):
    assert main([*line.split(), "--trainer.accelerator=cpu", *flags]) == 0


def summary(name):
    return json.loads(Path("runs", name, "summary.json").read_bytes())


def write_photos(width, height):
    Path("images").mkdir()
    for number in range(20):
        blobs = np.random.default_rng(number).integers(256, size=(4, 6, 3), dtype=np.uint8)
        Image.fromarray(blobs).resize((width, height)).save(f"images/{number}.png")


def test_a_test_leaves_a_run_that_opens_without_the_models_files():
    theirs = save("timm_resnet", "model")
    tiny.write_images(Path("images"), count=20)
    run(TEST, "--run_name=a", f"--trainer.callbacks={json.dumps(CALLBACKS)}")
    metrics = summary("a")["metrics"]
    for name in ("probe/accuracy", "knn/accuracy", "spectrum/held_out_mean"):
        assert {f"test/{name}", f"test/untrained/{name}"} <= metrics.keys()
    page = Path("runs/a/report.html").read_text(encoding="utf-8")
    assert "cannot know what they were trained on" in page
    assert str(Path("model").resolve()) in page
    assert "lightning-atlas fit" not in page

    save("timm_resnet", "model")  # Other weights, under the same name.
    run("predict --ckpt_path runs/a/checkpoints/last.ckpt")
    with np.load("predictions.npz") as found:
        expected = theirs(Image.open("images/a/0.png")).detach()
        np.testing.assert_allclose(found["embeddings"][:1], expected, atol=2e-3)
        functions = found["eigenfunctions"]
    assert functions.shape == (40, 3)
    shutil.rmtree("model")
    loaded, image = load_run("runs/a"), np.array(Image.open("images/a/0.png"))[None]
    np.testing.assert_allclose(loaded.transform(image), expected, atol=2e-3)
    np.testing.assert_allclose(loaded.eigenfunctions(image), functions[:1], atol=1e-3)
    run("test --ckpt_path runs/a/checkpoints/last.ckpt --run_name b")
    assert {name: summary("b")["metrics"][name] for name in metrics} == pytest.approx(metrics)
    assert not Path("runs/b/checkpoints").exists()  # The first test holds the run's own fits.

    for number in range(40):
        blobs = np.random.default_rng(number).integers(256, size=(4, 4, 3), dtype=np.uint8)
        (place := Path("others", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(blobs).resize((32, 32)).save(place / f"{number}.png")
    run("test --ckpt_path runs/a/checkpoints/last.ckpt --data.path others --run_name c")
    assert "test/refitted/knn/accuracy" in summary("c")["metrics"]
    np.testing.assert_allclose(load_run("runs/c").eigenfunctions(image), functions[:1], atol=1e-3)


def test_images_that_the_saved_probe_has_seen_are_not_scored_in_another_folder():
    save("timm_resnet", "model")
    tiny.write_images(Path("images"), count=20)
    run(TEST, "--run_name=a", f"--trainer.callbacks={json.dumps(CALLBACKS[:1])}")
    for path in Path("images").glob("*/*.png"):  # New names give new splits.
        path.rename(path.with_stem(f"{int(path.stem) * 7 % 20}x"))
    run("test --ckpt_path runs/a/checkpoints/last.ckpt --run_name b --data.seed 1")
    assert any("keep the splits that they had" in text for text in summary("b")["warnings"])
    own, other = summary("a")["metrics"], summary("b")["metrics"]
    for name in ("probe/auc", "whitened_probe/auc"):
        assert other[f"test/{name}"] == own[f"test/{name}"]


@pytest.mark.parametrize(
    ("kind", "sides", "flags", "expected"),
    [
        ("dinov2", (120, 80), "", (39, "crop")),
        ("dinov2", (24, 16), "", (16, "crop")),
        ("dinov2", (120, 80), "--model.image_size 64", (78, "crop")),
        ("dinov2", (120, 80), "--data.image_size 50 --data.square stretch", (50, "stretch")),
        ("vit", (120, 80), "", (32, "stretch")),
    ],
)
def test_images_get_the_detail_that_the_model_uses_and_the_files_have(kind, sides, flags, expected):
    theirs = save(kind, "model")
    write_photos(*sides)
    cli = TrainerCLI(f"{TEST} {flags}".split(), StopSignals())
    stored = cli.plain_settings["data"]["init_args"]
    assert (stored["image_size"], stored["square"]) == expected
    if not flags:
        ours = cli.model(cli.datamodule.prediction_batches()[0][0][:1])
        assert torch.cosine_similarity(ours, theirs(Image.open("images/0.png"))) > 0.999


def test_the_images_of_an_archive_keep_their_size():
    save("dinov2", "model")
    np.savez("images.npz", train_images=np.zeros((20, 36, 36), np.uint8))
    assert TrainerCLI(f"{TEST}.npz".split(), StopSignals()).datamodule.image_size == 36


def test_shrinking_images_before_the_model_enlarges_them_gets_a_warning():
    save("dinov2", "model")
    write_photos(120, 80)
    run(f"{TEST} --data.image_size 16 --trainer.callbacks [] --run_name a")
    assert any("--data.image_size 39" in text for text in summary("a")["warnings"])


def test_a_test_that_stopped_before_its_summary_runs_again_and_a_finished_one_does_not():
    save("timm_resnet", "model")
    tiny.write_images(Path("images"), count=20)
    line = [*TEST.split(), "--run_name=a", f"--trainer.callbacks={json.dumps(CALLBACKS[1:2])}"]
    assert main(line) == 0
    first = summary("a")
    assert main(line) == 2
    Path("runs/a/summary.json").unlink()
    assert main(line) == 0
    assert summary("a")["metrics"] == first["metrics"]


def test_fine_tuning_resumes_exactly_without_the_models_files():
    save("dinov2", "model")
    write_photos(60, 40)
    fit = "fit --config images.yaml --model.backbone model --data.path images --data.batch_size 4"
    fit += " --model.lr_scheduler null --trainer.limit_val_batches 0"
    callbacks = f"--trainer.callbacks={json.dumps(CALLBACKS[1:2])}"
    run(fit, callbacks, "--trainer.max_steps=4", "--run_name=whole")
    run(fit, callbacks, "--trainer.max_steps=2", "--run_name=half")
    shutil.rmtree("model")
    run("fit --ckpt_path runs/half/checkpoints/last.ckpt --trainer.max_steps 4 --run_name rest")

    whole, rest = summary("whole"), summary("rest")
    assert rest["weights"] == whole["weights"]
    control = "test/untrained/effective_rank"
    assert rest["metrics"][control] == whole["metrics"][control]
    assert any("before fine-tuning" in note for note in rest["notes"])
    config = yaml.safe_load(Path("runs/rest/config.yaml").read_bytes())
    assert config["data"]["init_args"]["image_size"] == 39
