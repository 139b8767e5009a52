import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.neighbors import KNeighborsClassifier

from lightning_atlas.callbacks import FeatureMonitor, LinearProbe, RunReport
from lightning_atlas.data import SequenceDataModule
from lightning_atlas.reporting.closing_table import closing_table
from lightning_atlas.runs.record_files import load_record
from tests.callbacks.strangers import Labelled, Stranger
from tests.reporting.stored_runs import Page


class Sighted(Stranger):
    """It sees the three inputs that decide the labels, and its control the other three."""

    def __init__(self, seen=slice(3)):
        super().__init__()
        self.seen = seen

    def forward(self, inputs):
        return inputs[:, self.seen]

    def untrained_copy(self):
        return Sighted(slice(3, 6))


def test_the_table_and_the_report_judge_each_score(make_trainer, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_atlas.reporting.report._Figures.add", lambda *_: [])
    model, data = Sighted(), Labelled()
    data.label_units = lambda split: ("<wards>", np.arange(len(data.splits[split][0])) // 20)
    trainer = make_trainer(callbacks=[RunReport(), LinearProbe("whitened", 2, baseline=False)])
    trainer.test(model, data, verbose=False)
    page = Page(tmp_path / "report.html")
    assert page.row("whitened_probe/accuracy")[-1] == "better"
    assert "over 7 <wards>" in page.text
    judged = [row[-2:] for row in page.rows if row[0] in ("sum", "agent") and "±" in row[-2]]
    assert {verdict for _, verdict in judged} == {"better"}
    assert {difference[0] for difference, _ in judged} == {"+", "-"}  # The squared error fell.

    trainer.validate(model, data, verbose=False)  # The table still shows the test split.
    text = " ".join(closing_table(load_record(tmp_path)).split())
    assert text.count(" better ") == 3
    assert "test split" in text
    assert "over 7 <wards>" in text


@pytest.mark.parametrize("num_samples", [9, 60])
def test_sampled_neighbours_keep_their_episodes(make_trainer, num_samples):
    data, seen = Labelled(), []
    inputs, labels = data.splits["test"]
    data.label_episodes = lambda split: range(len(data.splits[split][0]))
    model, monitor = Sighted(), FeatureMonitor(1, num_samples=num_samples)
    model.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    make_trainer(callbacks=monitor).test(model, data, verbose=False)
    is_seen = torch.isin(inputs[:, 0], torch.cat(seen)[:, 0])
    bank, classes = data.splits["train"]
    truth = labels[is_seen, 0].numpy()
    guesses = [
        KNeighborsClassifier(1, metric="cosine")
        .fit(bank[:, part], classes[:, 0])
        .predict(inputs[is_seen, part])
        for part in (slice(3), slice(3, 6))
    ]
    right = [(own == truth).astype(float) for own in guesses]
    lucky = [(own[:, None] == truth).mean() for own in guesses]
    found = vars(monitor.results["test"].scores["knn/accuracy"].difference)
    assert found.pop("by_chance") == pytest.approx(lucky[0] - lucky[1], abs=0.2 / num_samples)
    expected = pytest.approx(stats.sem(right[0] - right[1]))
    assert found == {"error": expected, "unit": "episodes", "count": num_samples}

    data.label_episodes = lambda split: is_seen.tolist()  # Every sampled row is in episode 1.
    make_trainer(callbacks=monitor).test(model, data, verbose=False)
    found = vars(monitor.results["test"].scores["knn/accuracy"].difference)
    assert found == {"error": None, "unit": "episodes", "count": 1, "by_chance": 0}


@pytest.mark.parametrize(
    ("count", "rows", "options", "expected"),
    [
        (1, 2000, {}, ("blocks", 10)),
        (1, 200, {}, ("blocks", 2)),
        (2, 2000, {"split_by": "time"}, ("blocks", 10)),
        (6, 400, {"split_by": "time"}, ("recordings", 6)),
        (10, 100, {}, ("recordings", 2)),
        (30, 100, {"groups": list("abcde") * 6}, ("groups", 1)),
    ],
)
def test_recordings_are_resampled_as_they_were_held_out(count, rows, options, expected):
    recordings = list(np.random.default_rng(0).normal(size=(count, rows, 2)))
    labels = {"sign": [(recording[:, 0] > 0).astype(int) for recording in recordings]}
    data = SequenceDataModule.from_arrays(recordings, labels, window=4, **options)
    kind, units = data.label_units("test")
    assert (kind, len(set(units))) == expected
    assert len(units) == sum(len(batch[1]) for batch in data.labelled_batches("test"))
