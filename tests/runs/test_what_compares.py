"""Runs that must not be taken for the plain run, or stand beside a published score."""

from lightning_atlas.contracts import Benchmark
from lightning_atlas.data import AtariARIDataModule
from lightning_atlas.reporting.closing_table import transfer_note
from lightning_atlas.reporting.compare.groups import group_runs
from lightning_atlas.reporting.compare.runs import find_runs
from lightning_atlas.reporting.scores import published_scores
from lightning_atlas.results import Result, Score
from lightning_atlas.runs.provenance import Stage, Training
from lightning_atlas.runs.record import RunRecord
from lightning_atlas.runs.record_files import save_record
from tests.reporting.stored_runs import record_of


def test_another_k_is_other_data_though_the_images_are_the_same():
    trained, scored = (
        Stage.of({"data": {"class_path": "MNISTDataModule", "init_args": {"k": k}}})
        for k in (10, 20)
    )
    trained.fingerprint = scored.fingerprint = "the same images"
    assert trained.other_data(scored).startswith("MNIST k=10")
    assert trained.other_data(trained) is None


def stage(**settings):
    return Stage.of({"data": {"class_path": "Frames", "init_args": settings}})


def test_an_environment_with_other_arguments_is_other_data():
    assert stage(env_kwargs=None).other_data(stage(env_kwargs={"g": 3.0}))
    assert stage(env_kwargs={"g": 3.0}).other_data(stage(env_kwargs={"speed": 1}))
    assert not stage(env_kwargs={"g": 3.0}).other_data(stage(env_kwargs={"g": 3.0}))


def test_a_setting_that_is_taken_from_training_makes_no_other_data():
    training = Training()
    for size in (16, None):
        training.begin(stage(image_size=size), seed=0)
    assert len(training.stages) == 1
    assert not any(training.data_other_than(stage(image_size=size)) for size in (16, None))
    assert training.data_other_than(stage(image_size=32)) == "Frames (data.image_size=16)"
    assert stage(image_size=None).other_data(stage(image_size=16))


def test_own_annotations_have_no_published_scores(tmp_path):
    assert AtariARIDataModule("Pong", tmp_path).benchmark().scores
    assert not AtariARIDataModule("Pong", tmp_path, annotations={"score": 13}).benchmark().scores


def test_published_scores_stand_only_beside_the_test_split():
    benchmark = Benchmark("AtariARI", metric="probe/f1", scores={"ST-DIM": 0.81})
    found = {"LinearProbe": Result({"probe/f1": Score(0.5, follows_benchmark=True)})}
    assert published_scores(RunRecord(benchmark=benchmark, results={"test": found}))
    assert not published_scores(RunRecord(benchmark=benchmark, results={"val": found}))


def test_no_mean_over_games_mixes_an_own_probe_with_a_saved_one(tmp_path):
    for game in ("pong", "boxing"):
        record = record_of({"probe/f1": Score(0.5, headline=0)}, game, trained_on="pong")
        record.training.stages.append(Stage("boxing", None, record.scored_on.settings, 700))
        save_record(record, tmp_path / game)
    runs = find_runs([tmp_path])
    assert len({run.experiment for run in runs}) == 1
    assert [group.data for group in group_runs(runs)] == ["boxing", "pong"]


def test_the_scored_environment_is_named():
    record = record_of({}, "Trajectory", trained_on="Pendulum-v1", data={"env": "CartPole-v1"})
    assert transfer_note(record).endswith("Scored on CartPole-v1.")
