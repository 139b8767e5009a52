"""Summaries of format 1, as today's record."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from lightning_atlas.errors import InputError
from lightning_atlas.results import RANDOM_WEIGHTS, Difference
from lightning_atlas.runs.record_files import load_record, save_record

FIRST_RELEASE = Path(__file__).with_name("format_1") / "run"
CAPPED = "probe was capped at epoch 10 of the benchmark's 100, which cut short 3 of 8 variables."


@pytest.fixture
def stored(tmp_path):
    """The stored summary, changed to that of a run on Pong."""

    def stored(**entries):
        summary = json.loads((FIRST_RELEASE / "summary.json").read_text())
        config = yaml.safe_load((FIRST_RELEASE / "config.yaml").read_text())
        name = "AtariARIDataModule"
        config["data"] = {"class_path": name, "init_args": {"game": "ALE/Pong-v5"}}
        scores = {"f1": 0.7, "accuracy": 0.8, "f1_by_episode": 0.6}
        summary |= {
            "data_module": name,
            "data": {"game": "pong", "published_f1": {"st_dim": 0.81, "random_cnn": 0.26}},
            "metrics": {f"test/probe/{name}": value for name, value in scores.items()}
            | {"test/untrained/probe/f1_by_episode": 0.2, "test/transfer/probe/mse": 2.0},
            "difference_errors": {
                "test/probe/f1_by_episode": {"error": 0.01, "unit": "episodes", "count": 9}
            },
        }
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        (tmp_path / "summary.json").write_text(json.dumps(summary | entries))
        return load_record(tmp_path)

    return stored


def test_a_stored_summary_opens_whole_and_can_be_saved_as_todays(tmp_path):
    old = json.loads((FIRST_RELEASE / "summary.json").read_text())
    record = load_record(FIRST_RELEASE)
    save_record(record, tmp_path)
    assert load_record(tmp_path) == record
    new = json.loads((tmp_path / "summary.json").read_text())
    assert {key: new[key] for key in old} == old | {"format": 2}
    mean = record.scores()["spectrum/held_out_mean"]
    assert (mean.value, mean.control) == pytest.approx((0.85953, 0.82141), abs=1e-5)
    assert (record.training.is_final, record.training_seed, record.trained_on) == (True, 0, None)


def test_old_scores_say_how_to_read_them(stored):
    record = stored()
    scores = record.scores()
    main = scores["probe/f1_by_episode"]
    assert (main.control, main.difference) == (0.2, Difference(0.01, "episodes", 9))
    assert [name for name, score in scores.items() if score.headline == 0] == [
        record.benchmark.metric
    ]
    assert (main.higher_is_better, scores["transfer/probe/mse"].higher_is_better) == (True, False)
    assert (main.origin, scores["transfer/probe/mse"].origin) == ("", "as saved")
    assert record.benchmark.scores == {"ST-DIM": 0.81, "random encoder": 0.26}
    assert record.measurements["measurements"].control == RANDOM_WEIGHTS
    assert record.scored_on.data == record.benchmark.task == "pong"


@pytest.mark.parametrize(
    ("notes", "follows"), [([], True), ([CAPPED], False), ([f"whitened_{CAPPED}"], True)]
)
def test_a_capped_probe_does_not_follow_the_benchmark(stored, notes, follows):
    found = {name for name, s in stored(notes=notes).scores().items() if s.follows_benchmark}
    assert found == ({"probe/f1_by_episode"} if follows else set())


def test_the_first_releases_notes_give_what_the_weights_trained_on(stored):
    record = stored(notes=["After step 4: data.game = ALE/Pong-v5 in place of Ms. Pac-Man."])
    assert (record.trained_on, record.is_transferred) == ("mspacman", True)
    assert record.scores()["probe/f1"].origin == "refitted"


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format": 2, "metrics": {"a": "b"}}', '{"format": 1}']
)
def test_a_damaged_summary_is_refused_by_name(text, tmp_path):
    folder = shutil.copytree(FIRST_RELEASE, tmp_path / "run")
    (folder / "summary.json").write_text(text)
    with pytest.raises(InputError, match=r"summary\.json is damaged"):
        load_record(folder)
