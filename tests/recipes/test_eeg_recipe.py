import json

import mne
import numpy as np
import pytest
import torch

from lightning_atlas import load_run
from lightning_atlas.cli import main
from lightning_atlas.data import SequenceDataModule
from lightning_atlas.probing.patterns import Bands

RATE, RHYTHMS = 128, (9, 27)


def write_subject(folder, seed):
    """Noise with a rhythm that changes every 6 s, and lies on other channels in each subject."""
    rng = np.random.default_rng(seed)
    classes = rng.permutation([0, 1] * 60)  # A minute or two could be learned by heart.
    hertz = np.repeat(np.take(RHYTHMS, classes), 6 * RATE)
    rhythm = np.sin(2 * np.pi * hertz * np.arange(len(hertz)) / RATE)
    signal = rng.normal(size=(3, len(hertz))) + np.roll([1, 0.5, 0], seed)[:, None] * rhythm
    raw = mne.io.RawArray(1e-5 * signal, mne.create_info(3, RATE, "eeg"), verbose="error")
    raw.set_annotations(mne.Annotations(6 * np.arange(120), 6, classes.astype(str)))
    folder.mkdir(parents=True)
    raw.save(folder / "a_raw.fif", verbose="error")


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
def test_the_recipe_finds_rhythms_that_it_was_not_told(tmp_path):
    for subject in range(4):
        write_subject(tmp_path / f"eeg/s{subject}", subject)
    run, file = tmp_path / "run", tmp_path / "eeg/s1/a_raw.fif"
    small = [
        "--trainer.max_steps=100",
        "--data.batch_size=32",
        "--data.stride=64",
        "--data.event_span=[1,5]",
    ]
    where = [f"--trainer.default_root_dir={tmp_path}", "--run_name=run"]
    data = f"--data.path={tmp_path / 'eeg'}"
    assert (
        main(["fit", "--config=eeg.yaml", data, *small, *where, "--trainer.accelerator=cpu"]) == 0
    )

    summary = json.loads((run / "summary.json").read_text(encoding="utf-8"))
    trained, untrained = (
        summary["metrics"][f"test/{prefix}whitened_probe/accuracy"] for prefix in ("", "untrained/")
    )
    assert trained > max(0.9, untrained)
    assert "not_held_out" not in summary["data"]
    assert summary["data"]["training_items"] <= summary["data"]["train_rows"] // 64
    saved = load_run(run)
    bands = Bands.of(
        saved.model.for_prepared_inputs.encoder.filters(), torch.eye(3).repeat(96, 1, 1)
    )
    weight_at_each_hertz = bands.density(torch.arange(48).double())
    assert weight_at_each_hertz.argmax() in RHYTHMS
    assert weight_at_each_hertz[list(RHYTHMS)].min() > 1.15 * weight_at_each_hertz.median()
    assert (run / "figures/filters.png").exists()

    checkpoint, output = run / "checkpoints/last.ckpt", tmp_path / "out.npz"
    arguments = [f"--ckpt_path={checkpoint}", f"--data.path={file}", f"--output={output}"]
    assert main(["predict", *arguments]) == 0
    np.testing.assert_array_equal(saved.transform(file), np.load(output)["embeddings"])


def test_real_subjects_are_held_out_whole_by_default(ssvep):
    data = SequenceDataModule(ssvep / "subject1*" / "*_raw.fif", window="1s")
    budget = data.budget()
    people = [
        {name.partition("/")[0] for name in budget[f"{split}_recordings"]}
        for split in ("train", "val", "test")
    ]
    assert sorted(who for own in people for who in own) == ["subject10", "subject11", "subject12"]
    assert (budget["held_out"], budget["sampling_rate"]) == ("people", 256)
    assert budget["label_classes"] == {"event": ["1", "2", "3", "4"]}
