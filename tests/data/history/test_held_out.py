"""Every item carries its own number, so a test sees for itself what was trained on and scored."""

import copy
import json
import shutil
import struct
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import LightningModule, Trainer
from PIL import Image

from lightning_atlas.cli import main
from lightning_atlas.data import (
    AtariARIDataModule,
    CIFAR10DataModule,
    ImageFolderDataModule,
    MNISTDataModule,
    SequenceDataModule,
)
from lightning_atlas.errors import AtlasWarning, InputError, warnings_of
from lightning_atlas.methods import VICReg

pytestmark = pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning")
SPLITS = ("train", "val", "test")
KEPT, REFUSED = "keep the splits that they had", "too little is left"


class Foreign(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, _):
        return self.weight * batch[0].float().mean()

    validation_step = test_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Remembering(Foreign):
    def __init__(self):
        super().__init__()
        self.data_history = []

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = self.data_history

    def on_load_checkpoint(self, checkpoint):
        self.data_history = checkpoint.get("seen")


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trainer(steps=1):
    limits = {"limit_val_batches": 1, "limit_test_batches": 1}
    return Trainer(accelerator="cpu", max_steps=steps, barebones=True, **limits)


def fit(data, model=None, resume=None, name="run"):
    fitting, path = trainer(2 if resume else 1), Path(name, "checkpoints", "last.ckpt")
    fitting.fit(model or Foreign(), data, ckpt_path=resume, weights_only=True)
    fitting.save_checkpoint(path)
    return path


def score(data, checkpoint, command="test", model=None):
    run = getattr(trainer(), command)
    run(model or Foreign(), data, ckpt_path=checkpoint, verbose=False, weights_only=True)
    return data


def as_released(checkpoint, data, **settings):
    """Take the record out, and leave what a released run had."""
    content, key = torch.load(checkpoint), type(data).__qualname__
    del content[key]["data_history"]
    run = {"format": 1, "settings": {"data": {"init_args": settings}}}
    run |= {"recipe": "", "commands": [], "metrics": {}, "notes": []}
    torch.save(
        {k: v for k, v in content.items() if v != {}} | {"lightning_atlas_run": run}, checkpoint
    )
    stored = {"seed": data.seed, "data": data.budget()}
    (checkpoint.parents[1] / "summary.json").write_text(json.dumps(stored))
    return checkpoint


def numbers(data):
    return {s: {int(n) for _, y in data.labelled_batches(s) for n in y[:, 0]} for s in SPLITS}


def assert_held_out(now, *earlier):
    assert all(now.values())
    for before in earlier:
        assert not now["val"] & before["train"]
        assert not now["test"] & (before["train"] | before["val"])


# Recordings


def write(name, source, rows=slice(None), digits=8):
    rng = np.random.default_rng(source)
    signal = np.sin(np.arange(900)[:, None] / [7, 11]) + rng.normal(0, 0.1, (900, 2))
    table = np.column_stack([signal, 1000 * source + np.arange(900)])[rows]
    Path(name).parent.mkdir(exist_ok=True)
    np.savetxt(name, table, f"%.{digits}f", ",", header="a,b,number", comments="")


def recordings(path="data", **options):
    tasks = {"number": "regression"}
    options = {"window": 1, "gap": 5, "batch_size": 4, "label_tasks": tasks} | options
    return SequenceDataModule(path, ["number"], feature_columns=["a", "b"], **options)


def nine_recordings():
    for source in range(9):
        write(f"data/s{source}.csv", source, slice(300))
    return recordings()


def rename_all():
    for source in range(9):
        Path(f"data/s{source}.csv").rename(f"data/t{(source + 4) % 9}.csv")


def cut_all():
    shutil.rmtree("data")
    for source in range(9):
        write(f"data/t{8 - source}.csv", source, slice(13, 280))


def round_all():
    for source in range(9):
        write(f"data/s{source}.csv", source, slice(13, 280), digits=2)


def copy_all():
    for source in range(9):
        shutil.copy(f"data/s{source}.csv", f"data/copy{source}.csv")


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda: write("data/s9.csv", 9), {}),
        (lambda: Path("data/s0.csv").unlink(), {}),
        (rename_all, {}),
        (cut_all, {}),
        (round_all, {"test_fraction": 0.5}),
        (None, {"test_fraction": 0.5}),
        (None, {"test_fraction": 0.3}),  # Only the validation recording would be tested on.
        (None, {"split_by": "time"}),
    ],
)
def test_recordings_keep_their_splits(change, options):
    trained = nine_recordings()
    checkpoint, before = fit(trained), numbers(trained)
    if change:
        change()
    with pytest.warns(AtlasWarning, match=KEPT) as shown:
        after = numbers(score(recordings(**options), checkpoint))
    assert sum(KEPT in str(warning.message) for warning in shown) == 1
    assert_held_out(after, before)
    assert len(after["test"] & before["test"]) >= 300  # A whole recording.


@pytest.mark.parametrize(
    ("rows", "options"), [(slice(800), {}), (slice(40, 820), {}), (slice(None), {"gap": 60})]
)
def test_one_recording_keeps_its_rows(rows, options):
    write("data/a.csv", 1)
    checkpoint, before = fit(trained := recordings()), numbers(trained)
    write("other/b.csv", 1, rows)
    with pytest.warns(AtlasWarning, match=KEPT):
        after = numbers(score(recordings("other", **options), checkpoint))
    present = set(range(1000, 1900)[rows])
    assert after == {split: before[split] & present for split in SPLITS}


@pytest.mark.parametrize("command", ["test", "validate"])
def test_the_first_half_of_a_recording_is_refused_by_name_but_predicted(command):
    write("data/a.csv", 1)
    checkpoint = fit(recordings())
    write("data/a.csv", 1, slice(450))
    with pytest.raises(InputError, match=rf"validated on \d+ of the rows \(a.csv\).*{REFUSED}"):
        score(recordings(), checkpoint, command)
    predicting = recordings()
    predicting.load_state_dict(torch.load(checkpoint)["SequenceDataModule"])
    predicting.setup("predict")
    assert predicting.prediction_batches().num_items == 450


@pytest.mark.parametrize(("source", "rows"), [(1, 600), (1, 900), (2, 600)])
def test_unchanged_extended_and_new_recordings_are_split_as_ever(source, rows):
    write("data/a.csv", 1, slice(600))
    checkpoint, before = fit(trained := recordings()), numbers(trained)
    write("data/a.csv", source, slice(rows))
    tested = score(recordings(), checkpoint)
    assert numbers(tested) == numbers(recordings())
    assert_held_out(numbers(tested), before)
    same = tested.budget()["fingerprint"] == trained.budget()["fingerprint"]
    assert same == ((source, rows) == (1, 600))


def test_an_edited_recording_that_was_split_by_time_is_refused():
    write("data/a.csv", 1)
    checkpoint = fit(recordings())
    write("data/a.csv", 1, slice(450), digits=2)
    with pytest.raises(InputError, match=r"a\.csv has changed since"):
        score(recordings(), checkpoint)


def test_other_data_of_the_same_name_elsewhere_is_new():
    write("data/a.csv", 1)
    write("other/a.csv", 2, slice(450))
    assert numbers(score(recordings("other"), fit(recordings()))) == numbers(recordings("other"))


@pytest.mark.parametrize("folder", ["filtered", "data"])
def test_whole_recordings_that_were_edited_and_cropped_are_known_by_name_in_any_folder(folder):
    checkpoint, before = fit(trained := nine_recordings()), numbers(trained)
    for source in range(14):
        write(f"{folder}/s{source}.csv", source, slice(13, 280), digits=2)
    with pytest.warns(AtlasWarning, match=KEPT):
        assert_held_out(numbers(score(recordings(folder, test_fraction=0.5), checkpoint)), before)


def test_converted_recordings_are_known_in_folders_of_splits():
    checkpoint, before = fit(trained := nine_recordings()), numbers(trained)
    Path("sorted").mkdir()
    for source in range(9):
        write(f"sorted/{('train', 'test')[source % 2]}/s{source}.csv", source, slice(300), digits=2)
    with pytest.warns(AtlasWarning, match=KEPT):
        assert numbers(score(recordings("sorted"), checkpoint)) == before


def test_a_record_of_format_1_knows_whole_recordings_under_any_name():
    checkpoint, before = fit(trained := nine_recordings()), numbers(trained)
    content = torch.load(checkpoint)
    (entry,) = content["SequenceDataModule"]["data_history"]
    entry["format"] = 1
    del entry["hashes"], entry["rows"], entry["largest_hash"], entry["path"]
    torch.save(content, checkpoint)
    rename_all()
    with pytest.warns(AtlasWarning, match=KEPT):
        assert numbers(score(recordings(), checkpoint)) == before


def test_the_record_grows_when_training_resumes_on_other_data():
    write("data/a.csv", 1)
    write("other/a.csv", 2)
    first = fit(recordings())
    second = fit(recordings("other"), resume=first, name="second")
    for source in (1, 2):
        write("cut/a.csv", source, slice(450))
        with pytest.raises(InputError, match=REFUSED):
            score(recordings("cut"), second)
    again = fit(recordings(), resume=first, name="again")
    assert len(torch.load(again)["SequenceDataModule"]["data_history"]) == 1


def test_a_resumed_run_trains_on_none_of_its_old_test_recordings():
    checkpoint, before = fit(trained := nine_recordings()), numbers(trained)
    write("data/s9.csv", 9)
    with pytest.warns(AtlasWarning, match=KEPT):
        fit(resumed := recordings(), resume=checkpoint, name="second")
    assert_held_out(numbers(resumed), before)
    assert not numbers(resumed)["train"] & before["test"]
    assert KEPT in warnings_of(resumed)[0]


def test_a_model_that_carries_the_record_needs_no_ckpt_path():
    write("data/a.csv", 1)
    checkpoint = fit(recordings(), model := Remembering())
    write("data/a.csv", 1, slice(450))
    for carrier in (model, Remembering.load_from_checkpoint(checkpoint, weights_only=True)):
        with pytest.raises(InputError, match=REFUSED):
            score(recordings(), None, model=carrier)
    assert numbers(score(recordings(), None, model=Remembering())) == numbers(recordings())


def saved_and_loaded(model, _):
    torch.save(model.state_dict(), "weights.pt")
    return torch.load("weights.pt")


@pytest.mark.parametrize("weights_of", [saved_and_loaded, lambda _, c: torch.load(c)["state_dict"]])
@pytest.mark.parametrize("change", [rename_all, cut_all])
def test_bare_weights_carry_the_record(weights_of, change):
    trained, model = nine_recordings(), VICReg()
    checkpoint, before = fit(trained, model), numbers(trained)
    (loaded := VICReg()).load_state_dict(weights_of(model, checkpoint))
    change()
    with pytest.warns(AtlasWarning, match=KEPT):
        after = numbers(score(recordings(test_fraction=0.5), None, model=loaded))
    assert_held_out(after, before)


def test_bare_weights_name_no_file_and_no_person():
    for source in range(9):
        write(f"data/sub-smith{source}.csv", source, slice(300))
    fit(recordings(), model := VICReg())

    def told(entries):
        packed = (value for entry in entries for value in entry.values() if torch.is_tensor(value))
        texts = [zlib.decompress(own.numpy()) for own in packed if own.dtype == torch.uint8]
        return repr([entries, texts])

    assert "smith" in told(model.data_history)
    assert "smith" not in told(model.state_dict()._metadata[""]["data_history"])


def test_an_average_of_two_fits_is_tested_on_what_both_held_out():
    nine_recordings()
    fit(first := recordings(test_fraction=0.2), one := VICReg())
    fit(recordings(test_fraction=0.5), other := VICReg())
    (soup := VICReg()).load_state_dict(one.state_dict())
    for name, weight in (weights := other.state_dict()).items():
        weights[name] = (weight + soup.state_dict()[name]) / 2
    soup.load_state_dict(weights)
    with pytest.warns(AtlasWarning, match=KEPT):
        tested = score(recordings(test_fraction=0.5), None, model=soup)
    assert_held_out(numbers(tested), numbers(first))


def test_loading_weights_makes_a_model_forget_nothing():
    write("data/a.csv", 1)
    model = VICReg(input_shape=[2, 1])
    average = copy.deepcopy(model)  # As an EMA is made before the fit.
    fit(recordings(), model)
    for weights in (average.state_dict(), model.state_dict()):
        model.load_state_dict(weights)
    write("data/a.csv", 1, slice(450), digits=2)  # Only its name is the same.
    with pytest.raises(InputError, match="has changed since"):
        score(recordings(), None, model=model)


def test_the_record_reaches_a_subclass_and_a_trainer_that_is_used_again():
    class Subclass(SequenceDataModule):
        pass

    write("data/a.csv", 1)
    checkpoint, testing = fit(recordings()), trainer()
    for _ in range(2):
        testing.test(Foreign(), recordings(), checkpoint, verbose=False, weights_only=True)
    write("data/a.csv", 1, slice(450))
    with pytest.raises(InputError, match=REFUSED):
        score(Subclass("data", feature_columns=["a", "b"], window=1), checkpoint)


def test_copies_that_are_added_follow_their_originals():
    checkpoint, before = fit(trained := nine_recordings()), numbers(trained)
    copy_all()
    assert numbers(score(recordings(split_by="recording"), checkpoint)) == before


def test_a_record_from_a_later_release_is_refused():
    state = torch.load(fit(nine_recordings()))["SequenceDataModule"]
    state["data_history"][0]["format"] = 3
    (data := recordings()).load_state_dict(state)
    with pytest.raises(InputError, match="training data has format 3"):
        data.test_dataloader()


def test_a_released_run_is_held_to_the_names_in_its_summary():
    trained = nine_recordings()
    checkpoint, before = as_released(fit(trained), trained, path="data"), numbers(trained)
    with pytest.warns(AtlasWarning, match="has no record") as shown:
        assert numbers(score(recordings(), checkpoint)) == before
    assert sum(warning.category is AtlasWarning for warning in shown) == 1
    write("data/s9.csv", 9)
    with pytest.raises(InputError, match="not those of the training run"):
        score(recordings(), checkpoint)


def test_a_released_run_refuses_a_cut_recording():
    write("data/a.csv", 1)
    checkpoint = as_released(fit(trained := recordings()), trained, path="data")
    write("data/a.csv", 1, slice(450))
    with pytest.raises(InputError, match="train_rows is"):
        score(recordings(), checkpoint)


def test_the_command_line_refuses_a_cut_recording(capsys):
    write("data/a.csv", 1)
    flags = "--data.path data --data.window 4 --data.batch_size 8 --data.feature_columns [a,b]"
    flags += (
        " --trainer.max_steps 1 --trainer.accelerator cpu --trainer.callbacks [] --run_name run"
    )
    assert main(["fit", "--config", "sequence.yaml", *flags.split()]) == 0
    write("data/a.csv", 1, slice(450))
    assert main(["test", "--ckpt_path", "runs/run/checkpoints/last.ckpt"]) != 0
    assert REFUSED in capsys.readouterr().err


# Images


def paint(folder, count=30, first=0, suffix="png"):
    """The mean of an image's red channel is four times its number."""
    for number in range(first, first + count):
        pixels = np.random.default_rng(number).integers(256, size=(4, 4, 3), dtype=np.uint8)
        pixels[..., 0] = 4 * number
        path = Path(folder, ("cat", "dog")[number % 2], f"{number - first}.{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.repeat(8, 0).repeat(8, 1)).save(path, quality=95, subsampling=0)


def images(**options):
    return ImageFolderDataModule("data", 8, 2, num_workers=0, split_by="image", **options)


def image_numbers(data):
    reds = {s: torch.cat([x[:, 0] for x, _ in data.labelled_batches(s)]) for s in SPLITS}
    return {s: set((red.float().mean((1, 2)) / 4).round().tolist()) for s, red in reds.items()}


def save_again_under_other_names():
    for path in list(Path("data").glob("*/*.png")):
        Image.open(path).save(path.with_name(f"{99 - int(path.stem)}.bmp"))
        path.unlink()


def convert():
    shutil.rmtree("data")
    paint("data", suffix="jpg")


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda: Path("data/cat").rename("data/kitten"), {}),
        (lambda: shutil.copytree("data/cat", "data/dog/more"), {"test_fraction": 0.2}),
        (lambda: paint("data/cat", first=30), {}),
        (save_again_under_other_names, {"test_fraction": 0.2}),
        (convert, {"test_fraction": 0.2}),
        (None, {"test_fraction": 0.2}),
    ],
)
def test_images_keep_their_splits(change, options):
    paint("data")
    checkpoint, before = fit(trained := images()), image_numbers(trained)
    if change:
        change()
    with pytest.warns(AtlasWarning, match=KEPT):
        after = image_numbers(score(images(**options), checkpoint))
    assert {split: {n for n in after[split] if n < 30} for split in SPLITS} == before


@pytest.mark.parametrize("first", [0, 30])
def test_unchanged_images_and_new_ones_with_the_old_names_are_split_as_ever(first):
    paint("data")
    checkpoint = fit(trained := images())
    shutil.rmtree("data")
    paint("data", first=first)
    tested = score(images(), checkpoint)
    assert image_numbers(tested) == image_numbers(images())
    assert (tested.budget()["fingerprint"] == trained.budget()["fingerprint"]) == (first == 0)


@pytest.mark.parametrize("order", [1, -1])
def test_images_keep_their_splits_between_a_folder_and_an_array(order):
    paint("data")
    paths = sorted(Path("data").glob("*/*.png"), reverse=True)
    labels = [path.parent.name for path in paths]
    np.savez("all.npz", images=[np.asarray(Image.open(path)) for path in paths], labels=labels)
    packed = ImageFolderDataModule("all.npz", 8, 2, test_fraction=0.3)
    first, second = [images(), packed][::order]
    checkpoint = fit(first)
    with pytest.warns(AtlasWarning, match=KEPT):
        assert image_numbers(score(second, checkpoint)) == image_numbers(first)


def test_converted_images_of_one_name_in_two_splits_stay_apart():
    for suffix in ("png", "jpg"):
        paint(f"{suffix}/train", suffix=suffix)
        paint(f"{suffix}/test", 6, first=30, suffix=suffix)
    trained, tested = (ImageFolderDataModule(p, 8, 2, split_by="image") for p in ("png", "jpg"))
    with pytest.warns(AtlasWarning, match=KEPT):  # Other names draw other validation images.
        assert image_numbers(score(tested, fit(trained))) == image_numbers(trained)


def test_other_images_with_the_names_of_a_stated_split_are_new():
    paint("data/train")
    paint("other", first=30)
    other = partial(ImageFolderDataModule, "other", 8, 2, split_by="image", test_fraction=0.3)
    assert image_numbers(score(other(), fit(images()))) == image_numbers(other())


def test_a_released_run_refuses_other_image_counts():
    paint("data")
    checkpoint = as_released(fit(trained := images()), trained)
    with pytest.warns(AtlasWarning, match="has no record"):
        score(images(), checkpoint)
    with pytest.raises(InputError, match="test_images is 6 and was 3"):
        score(images(test_fraction=0.2), checkpoint)


def test_cifar10_keeps_its_validation_images():
    paint("data/train")
    paint("data/test", 6, first=30)
    checkpoint = fit(trained := CIFAR10DataModule("data", 2))
    with pytest.warns(AtlasWarning, match=KEPT):
        tested = score(CIFAR10DataModule("data", 2, val_fraction=0.4), checkpoint, "validate")
    assert image_numbers(tested) == image_numbers(trained)


# Atari and MNIST


def episodes(chosen, frames=slice(None)):
    played = [np.random.default_rng(n).integers(256, size=(60, 1, 2, 2))[frames] for n in chosen]
    labels = [[{"number": n}] * len(episode) for n, episode in zip(chosen, played, strict=True)]
    return AtariARIDataModule.from_episodes(played, labels, batch_size=4)


@pytest.mark.parametrize("frames", [slice(None), slice(5, 55)])
def test_given_episodes_keep_their_splits(frames):
    checkpoint, before = fit(trained := episodes(range(10))), numbers(trained)
    with pytest.warns(AtlasWarning, match=KEPT):
        assert numbers(score(episodes(range(9, -1, -1), frames), checkpoint)) == before
    with pytest.raises(InputError, match=REFUSED):
        score(episodes(range(7), frames), checkpoint)
    assert numbers(score(episodes(range(10, 20), frames), checkpoint))["test"] == {18, 19}


def test_other_steps_hold_out_no_collected_episode_that_was_used(monkeypatch):
    def played_frames(game, key, policy):
        """Episodes of 70 frames, and longer ones in the last two emulators."""
        rng = np.random.default_rng(key)
        for step in range(10**6):
            episode = step // (10**6 if key[1] >= 6 else 70)
            ram = np.full(128, 100 * key[2] + 10 * key[1] + episode, np.uint8)
            yield episode, rng.integers(256, size=(1, 160), dtype=np.uint8), ram

    def atari(steps, seed=0):
        return AtariARIDataModule("Pong", "cache", 4, steps, steps, seed, num_workers=0)

    def anchors(data, split):
        return {frame.numpy().tobytes() for p in data.pair_batches(split, 10**6) for frame in p[0]}

    monkeypatch.setattr("lightning_atlas.data.atari.emulator.played_frames", played_frames)
    checkpoint, before = fit(trained := atari(560)), numbers(trained)
    assert anchors(atari(2240), "val") & anchors(trained, "train")
    with pytest.warns(AtlasWarning, match=KEPT):
        tested = score(atari(2240), checkpoint)
    assert_held_out(numbers(tested), before)
    assert not anchors(tested, "val") & anchors(trained, "train")
    assert numbers(score(atari(560, seed=1), checkpoint)) == numbers(atari(560, seed=1))
    as_released(checkpoint, trained, seed=0)
    with pytest.raises(InputError, match="probe_steps is 2240 and was 560"):
        score(atari(2240), checkpoint)


def test_mnist_says_when_its_validation_images_were_trained_on():
    (folder := Path("MNIST/raw")).mkdir(parents=True)
    for prefix, count in [("train", 120), ("t10k", 10)]:
        pixels = np.random.default_rng(count).bytes(count * 784)
        header = struct.pack(">4I", 0x803, count, 28, 28)
        (folder / f"{prefix}-images-idx3-ubyte").write_bytes(header + pixels)
        labels = struct.pack(">2I", 0x801, count) + bytes(count)
        (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(labels)
    with pytest.warns(AtlasWarning, match=r"5 of the MNIST images \(train/110"):
        checkpoint = fit(MNISTDataModule(".", num_images=115))
    with pytest.warns(AtlasWarning, match=r"5 of the MNIST images \(train/110"):
        score(MNISTDataModule(".", num_images=64), checkpoint).labelled_batches("val")
    checkpoint = fit(MNISTDataModule(".", num_images=110))
    score(MNISTDataModule(".", num_images=64), checkpoint).labelled_batches("val")
