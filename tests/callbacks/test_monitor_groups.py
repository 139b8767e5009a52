import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_mutual_info_score
from sklearn.metrics.cluster import contingency_matrix

from lightning_atlas.callbacks import AtlasMonitor, LinearProbe, RunReport
from lightning_atlas.callbacks.base import Measurement
from lightning_atlas.errors import InputError
from lightning_atlas.probing.atlas_statistics import adjusted_mutual_information
from tests.callbacks.strangers import Subjects, Transparent, TwoCharts


class LearnedEdge(TwoCharts):
    def untrained_copy(self):
        return TwoCharts(edge=1.0)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 3)), min_size=6, max_size=80))
def test_adjusted_mutual_information_equals_scikit_learns(rows):
    groupings = list(zip(*rows, strict=True))
    counts = torch.nn.functional.pad(torch.tensor(contingency_matrix(*groupings)), (0, 1))
    expected = adjusted_mutual_info_score(*groupings)
    assert adjusted_mutual_information(counts) == pytest.approx(expected, abs=1e-9)


def test_the_report_says_how_far_charts_follow_the_groups(make_trainer, tmp_path):
    data, monitor = Subjects(are_held_out=True), AtlasMonitor()
    trainer = make_trainer(callbacks=[monitor, LinearProbe(["whitened"], 1), RunReport()])
    (metrics,) = trainer.test(LearnedEdge(), data, verbose=False)
    for split, name in (("test", "group_information"), ("train", "training_group_information")):
        for model, edge in (("test", 0), ("test/untrained", 1)):
            charts = data.splits[split][0][:, -1] > edge
            expected = adjusted_mutual_info_score(data.label_groups(split), charts)
            assert metrics[f"{model}/atlas/{name}"] == pytest.approx(expected, abs=1e-6)
    rows = {row["group"]: row for row in monitor.findings.tables["charts_by_group"]}
    assert [rows[group]["chart_1"] for group in ("train0", "test2")] == [0, 1]
    assert rows["test1"]["rows"] == data.label_groups("test").count("test1")
    page = (tmp_path / "report.html").read_text()
    assert "If charts follow the groups" in page
    assert "accuracy by group" in page
    assert "<h2>More" not in page


def test_without_charts_or_two_groups_there_is_no_score(make_trainer, monkeypatch):
    monkeypatch.setattr(Measurement, "draw", lambda *arguments: None)

    def scores(model, data):
        (metrics,) = make_trainer(callbacks=AtlasMonitor()).test(model, data, verbose=False)
        return [name for name in metrics if "group" in name and "untrained" not in name]

    assert scores(TwoCharts(), Subjects()) == ["test/atlas/group_information"]
    assert scores(Transparent(), Subjects()) == scores(TwoCharts(), Subjects(cuts=[99.0])) == []
    short = Subjects()
    short.label_groups = lambda split: ["a", "b"]
    with pytest.raises(InputError, match="one for each row"):
        scores(TwoCharts(), short)
