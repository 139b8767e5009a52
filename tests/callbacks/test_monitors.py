import pytest
import torch

from lightning_atlas.callbacks.atlas_monitor import AtlasMonitor
from lightning_atlas.callbacks.feature_monitor import FeatureMonitor
from lightning_atlas.callbacks.linear_probe import LinearProbe
from lightning_atlas.errors import AtlasWarning, InputError
from tests.callbacks.strangers import Labelled, Stranger, Transparent, TwoCharts, loaders, pairs


def test_chart_usage_is_counted_over_the_samples_asked_for(make_trainer, tmp_path):
    seen = []

    class Watched(TwoCharts):
        def atlas_view(self, inputs):
            seen.append(inputs)
            return super().atlas_view(inputs)

    monitor = AtlasMonitor(num_samples=150, loader=loaders()["train_loader"])
    (metrics,) = make_trainer(callbacks=monitor).test(Watched(0.5), pairs(), verbose=False)
    sample = torch.cat(seen).unique(dim=0)
    assert len(sample) == 150
    share = (sample[:, -1] > 0.5).float().mean().item()
    expected = {"usage_0": 1 - share, "usage_1": share, "entropy": 0, "chart_similarity": -1}
    expected |= {"charts_in_use": share**-share * (1 - share) ** (share - 1), "dead_units": 0.25}
    for prefix in ("test/atlas", "test/untrained/atlas"):
        assert {name: metrics[f"{prefix}/{name}"] for name in expected} == pytest.approx(expected)
    assert not monitor.findings.notes
    assert (tmp_path / "figures" / "chart_usage.png").is_file()


def test_a_collapsed_atlas_is_named_in_a_note(make_trainer):
    monitor = AtlasMonitor()
    (metrics,) = make_trainer(callbacks=monitor).validate(TwoCharts(-9), Labelled(), verbose=False)
    assert metrics["val/atlas/charts_in_use"] == 1
    assert "collapsed to one chart: 100.0% of inputs go to chart 1" in monitor.findings.notes[0]
    assert not monitor.findings.warnings


def test_a_model_without_an_atlas_gets_dead_units_alone(make_trainer):
    model = Stranger()
    model.layers[0].weight.data[1] = 0
    monitor = AtlasMonitor()
    (metrics,) = make_trainer(callbacks=monitor).test(model, Labelled(), verbose=False)
    expected = {"test/atlas/dead_units": 1 / 3, "test/untrained/atlas/dead_units": 0}
    assert metrics == pytest.approx(expected)
    assert not monitor.findings.warnings


def test_a_unit_is_dead_only_if_it_varies_in_no_batch_nor_between_them(make_trainer):
    batches = [torch.tensor([[0.0, -4, 1, 1], [0, -4, 1, 2]]), torch.tensor([[0.0, -4, 2, 1]])]
    trainer = make_trainer(callbacks=AtlasMonitor(loader=batches))
    assert trainer.test(Transparent(), pairs(), verbose=False)[0]["test/atlas/dead_units"] == 0.5


def test_a_model_whose_units_have_all_died_gets_a_warning(make_trainer):
    model = Stranger()
    model.layers[0].weight.data.zero_()
    with pytest.warns(AtlasWarning, match="every unit is dead"):
        make_trainer(callbacks=AtlasMonitor()).test(model, Labelled(), verbose=False)


def test_training_raises_knn_accuracy_above_its_control(make_trainer):
    trainer = make_trainer(max_epochs=4, callbacks=FeatureMonitor(**loaders()))
    trainer.fit(Stranger(), pairs(), pairs())
    metrics = trainer.callback_metrics
    assert metrics["val/knn/accuracy"] > 0.85 > 0.7 > metrics["val/untrained/knn/accuracy"]
    assert 1.5 < metrics["val/effective_rank"] <= 3


def test_a_capped_bank_covers_a_split_sorted_by_class(make_trainer):
    labels = torch.arange(6).repeat_interleave(100)
    batches = list(zip(torch.eye(6)[labels].split(100), labels.split(100), strict=True))
    model, seen = Transparent(), []
    model.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    monitor = FeatureMonitor(3, 30, 60, train_loader=batches, val_loader=batches)
    (metrics,) = make_trainer(callbacks=monitor).validate(model, pairs(), verbose=False)
    assert metrics["val/knn/accuracy"] == 1
    assert metrics["val/effective_rank"] == pytest.approx(6)
    checks = 40  # A few inputs tell whether the model has changed, and its control is one.
    assert 0 <= sum(seen) - 2 * (30 + 60) <= checks


def test_without_class_labels_there_is_only_a_rank(make_trainer):
    regression = FeatureMonitor(task="regression", **loaders(regression=True))
    for monitor, data in ((FeatureMonitor(), Labelled(labelled=False)), (regression, pairs())):
        (metrics,) = make_trainer(callbacks=monitor).validate(Transparent(), data, verbose=False)
        expected = {"val/effective_rank": 6, "val/untrained/effective_rank": 6}
        assert metrics == pytest.approx(expected, abs=0.1)


def test_rounding_in_half_precision_adds_no_directions(make_trainer):
    layers = torch.nn.Linear(6, 2, bias=False), torch.nn.Linear(2, 1024, bias=False)
    model, ranks = Stranger(), []
    model.layers = torch.nn.Sequential(*layers)
    for precision in ("32", "bf16-mixed"):
        monitor = FeatureMonitor(task="regression", **loaders(regression=True))
        trainer = make_trainer(callbacks=monitor, precision=precision)
        ranks.append(trainer.validate(model, pairs(), verbose=False)[0]["val/effective_rank"])
    assert ranks[1] == pytest.approx(ranks[0], abs=0.01)


@pytest.mark.parametrize("monitor", [AtlasMonitor, FeatureMonitor])
def test_a_monitor_without_inputs_is_refused(make_trainer, monitor):
    with pytest.raises(InputError, match=f"{monitor.__name__} found no inputs"):
        make_trainer(callbacks=monitor()).fit(Stranger(), pairs(), pairs())


def test_training_is_bit_identical_with_callbacks_on_or_off(make_trainer):
    splits = loaders(shuffle=True)
    measuring = [LinearProbe(max_epochs=2, **splits), FeatureMonitor(**splits)]
    states = []
    for callbacks in ([], [*measuring, AtlasMonitor(loader=splits["val_loader"])]):
        torch.manual_seed(1)
        model = Stranger()
        trainer = make_trainer(max_epochs=2, val_check_interval=4, callbacks=callbacks)
        trainer.fit(model, pairs(), pairs())
        states.append(model.state_dict())
    assert "val/probe/f1" in trainer.callback_metrics
    torch.testing.assert_close(*states, rtol=0, atol=0)
