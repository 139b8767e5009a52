import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score
from torch.utils.data import DataLoader, IterableDataset

from lightning_atlas.callbacks.kernel_pca import KernelPCA
from lightning_atlas.callbacks.linear_probe import LinearProbe
from lightning_atlas.contracts import Benchmark, PairBatch, Variable
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.evaluation import probes as probe_fits
from tests.callbacks.strangers import (
    Labelled,
    Stranger,
    Transparent,
    TwoCharts,
    loaders,
    pairs,
    samples,
)

pytestmark = pytest.mark.usefixtures("unsaved_figures")


@pytest.fixture
def score(make_trainer):
    """The test metrics of a model under some callbacks."""

    def run(model, *callbacks, data=None, **options):
        trainer = make_trainer(callbacks=list(callbacks), **options)
        (metrics,) = trainer.test(model, data or pairs(), verbose=False)
        return {name.removeprefix("test/"): value for name, value in metrics.items()}

    return run


@pytest.fixture
def fits(monkeypatch):
    """Has one entry for every probe fitted."""
    calls, fit_probe = [], probe_fits.fit_probe
    monkeypatch.setattr(probe_fits, "fit_probe", lambda *a: calls.append(a) or fit_probe(*a))
    return calls


def test_a_foreign_module_and_plain_loaders_under_fit_validate_and_test(make_trainer):
    model = Stranger()
    trainer = make_trainer(max_epochs=4, callbacks=LinearProbe(**loaders(shuffle=True)))
    trainer.fit(model, pairs(), pairs())
    in_fit = {name: float(value) for name, value in trainer.callback_metrics.items()}
    fresh = make_trainer(callbacks=LinearProbe(**loaders(shuffle=True)))
    assert fresh.validate(model, pairs(), verbose=False) == [in_fit]
    (tested,) = trainer.test(model, pairs(), verbose=False)
    for name in ("probe", "whitened_probe"):
        assert tested[f"test/{name}/f1"] > tested[f"test/untrained/{name}/f1"] + 0.2


def test_a_datamodule_with_both_tasks_gets_scores_controls_and_a_table(score):
    probe, data = LinearProbe(["benchmark", "whitened"], 3, 100), Labelled()
    metrics = score(Transparent(), probe, data=data)
    classes, values = data.splits["test"][1].T
    train_classes, train_values = data.splits["train"][1].T
    majority = train_classes.mode().values.expand_as(classes)
    assert metrics["majority/f1"] == pytest.approx(f1_score(classes, majority, average="weighted"))
    mean_error = (values - train_values.mean()).square().mean().item()
    assert metrics["mean_predictor/mse"] == pytest.approx(mean_error)
    assert metrics["probe/r2"] == pytest.approx(1)
    assert metrics["whitened_probe/r2"] == pytest.approx(1)
    assert metrics["probe/f1/agent"] == metrics["probe/f1/misc"] == metrics["probe/f1"] > 0.8

    first, second = probe.findings.tables["probe"]
    assert (first["variable"], first["categories"]) == ("class", "agent, misc")
    assert first["probe/epochs"] == 3 < 15 < first["whitened_probe/epochs"]
    assert first["untrained/probe/f1"] == pytest.approx(metrics["untrained/probe/f1"])
    assert second["probe/r2"] == pytest.approx(1)
    assert probe.findings.notes == [
        "probe was capped at epoch 3 of 100, which cut short 1 of 2 variables.",
        "The baseline is the principal components of the inputs.",
    ]


def test_loaders_can_hold_regression_labels(score):
    metrics = score(Transparent(), LinearProbe(task="regression", **loaders(regression=True)))
    assert metrics["probe/mse"] < 1e-8 < 1 < metrics["mean_predictor/mse"]
    assert not any("f1" in name for name in metrics)


def test_a_stream_without_a_length_can_be_probed(score):
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*samples(300, seed=0)[:2], strict=True)

    stream = DataLoader(Stream(), batch_size=50)
    probe = LinearProbe(max_epochs=5, train_loader=stream, val_loader=stream, test_loader=stream)
    assert score(Transparent(), probe)["probe/accuracy"] > 0.8


def test_nothing_is_chosen_on_the_test_split(score, tmp_path):
    data, scrambled = Labelled(), Labelled()
    scrambled.splits["test"][1].copy_(data.splits["test"][1].flip(0))
    first = score(Transparent(), LinearProbe(), data=data, default_root_dir=tmp_path / "a")
    second = score(Transparent(), LinearProbe(), data=scrambled, default_root_dir=tmp_path / "b")
    assert first["probe/accuracy"] > 0.8 > 0.5 > second["probe/accuracy"]
    for name in ("probe", "whitened_probe"):
        one, other = (torch.load(tmp_path / run / "probes" / f"{name}.pt") for run in "ab")
        for ours, theirs in zip(one["readouts"], other["readouts"], strict=True):
            assert torch.equal(ours["weight"], theirs["weight"])


def test_testing_after_fit_fits_nothing_again(make_trainer, score, fits):
    model, data = Stranger(), Labelled()
    trainer = make_trainer(max_epochs=2, callbacks=LinearProbe(["benchmark"], max_epochs=3))
    trainer.fit(model, data)
    assert len(fits) == 4  # Two validations, one control and one baseline.
    (reused,) = trainer.test(model, data, verbose=False)
    assert len(fits) == 4
    fresh = score(model, LinearProbe(["benchmark"], max_epochs=3), data=data)
    assert reused == {f"test/{name}": value for name, value in fresh.items()}


@pytest.mark.parametrize("change", ["checkpoint", "weight", "buffer", "setting", "input", "label"])
def test_a_probe_is_never_reused_after_a_change(make_trainer, fits, tmp_path, change):
    model, data, checkpoint = Stranger(), Labelled(), None
    trainer = make_trainer(max_epochs=1, callbacks=LinearProbe(["benchmark"], max_epochs=1))
    trainer.fit(model, data)
    if change == "checkpoint":
        other = make_trainer(max_epochs=1)
        other.fit(Stranger(), data)
        other.save_checkpoint(checkpoint := tmp_path / "other.ckpt")
    elif change == "weight":
        model.layers[0].weight.data[0, 0] += 1e-3
    elif change == "buffer":
        model.layers[1].running_mean[0] += 1e-3
    elif change == "setting":
        model.gain = 2.0
    else:
        data.splits["train"][change == "label"][-1, 0] += 1
    fits.clear()
    trainer.test(model, data, ckpt_path=checkpoint, verbose=False)
    assert fits


def test_a_map_for_each_chart_reads_what_one_map_cannot(score):
    shared = LinearProbe(["whitened"], max_epochs=5, **loaders())
    per_chart = LinearProbe(["whitened"], max_epochs=5, per_chart=True, name="charts", **loaders())
    metrics = score(TwoCharts(), shared, per_chart)
    assert shared.state_key != per_chart.state_key
    assert metrics["whitened_probe/accuracy"] < 0.6
    assert metrics["charts/whitened_probe/accuracy"] > 0.85
    assert {"untrained/charts/whitened_probe/f1", "charts/majority/f1"} <= set(metrics)
    assert list(per_chart.findings.tables) == ["charts/probe"]


class SlowAndFast(Labelled):
    """Pairs share the three inputs that decide the labels, so those are the slowest functions."""

    def pair_batches(self, split, num_pairs, part=(0, 1)):
        generator = torch.Generator().manual_seed(10 * len(split) + part[0])
        anchor, noise = torch.randn(2, num_pairs, 6, generator=generator)
        kept = torch.tensor([0.9, 0.8, 0.7, 0, 0, 0])
        return [PairBatch(anchor, kept * anchor + (1 - kept**2).sqrt() * noise)]

    def true_eigenvalues(self):
        return torch.tensor([1, 0.9, 0.8, 0.7], dtype=torch.float64)

    def true_eigenfunctions(self, inputs):
        return torch.nn.functional.pad(inputs[:, :3], (1, 0), value=1.0).double()


@pytest.mark.parametrize(("count", "r2"), [(2, 1 / 3), (4, 1)])
def test_only_the_leading_eigenfunctions_are_probed(score, count, r2):
    probe = LinearProbe((), eigenfunctions=count)
    metrics = score(Transparent(), probe, KernelPCA(num_components=4), data=SlowAndFast())
    for name in ("eigenfunction", "untrained/eigenfunction", "true_eigenfunction"):
        assert metrics[f"{name}_probe/r2"] == pytest.approx(r2, abs=0.12)
        assert (metrics[f"{name}_probe/accuracy"] > 0.95) == (count == 4)


def test_the_eigenfunction_control_is_the_untrained_models(score):
    model = Stranger()
    model.layers[0].weight.data = torch.eye(3, 6)
    callbacks = LinearProbe((), eigenfunctions=4), KernelPCA(num_components=4)
    metrics = score(model, *callbacks, data=SlowAndFast())
    assert metrics["eigenfunction_probe/accuracy"] > 0.95
    assert metrics["untrained/eigenfunction_probe/accuracy"] < 0.8


def test_too_few_eigenfunctions_are_not_passed_off_as_enough(score):
    callbacks = LinearProbe((), eigenfunctions=5), KernelPCA(num_components=4)
    with pytest.warns(AtlasWarning, match="eigenfunction_probe had only 4 of the 5"):
        score(Transparent(), *callbacks, data=SlowAndFast())


def test_data_without_labels_gets_a_note(score):
    probe = LinearProbe()
    assert score(Stranger(), probe, data=Labelled(labelled=False)) == {}
    assert "no labels" in probe.findings.notes[0]


def test_a_missing_test_loader_gets_a_warning(score):
    with pytest.warns(AtlasWarning, match="test_loader"):
        assert score(Stranger(), LinearProbe(**loaders() | {"test_loader": None})) == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocols": ["whitend"]}, "Did you mean 'whitened'"),
        ({"protocols": []}, "protocols is empty"),
        ({"max_epochs": 0}, "max_epochs must be at least 1"),
        ({"eigenfunctions": 0}, "eigenfunctions must be at least 1"),
        ({"task": "regresion"}, "Did you mean 'regression'"),
        ({"train_loader": []}, "both train_loader and val_loader"),
        ({"train_loader": iter([]), "val_loader": []}, "read only once"),
        ({}, "found no labelled data"),
        ({"train_loader": [], "val_loader": []}, "train split is empty"),
        ({"train_loader": [torch.ones(2, 6)], "val_loader": []}, "must be .inputs, labels"),
        ({"train_loader": [{"image": 1}], "val_loader": []}, "holds a dict"),
        (loaders(regression=True), 'Use task="regression"'),
        (loaders() | {"per_chart": True}, "Stranger has no atlas_view"),
        (loaders() | {"eigenfunctions": 3}, "Add KernelPCA"),
    ],
)
def test_bad_input_is_refused_before_training(make_trainer, options, message):
    model = Stranger()
    with pytest.raises(InputError, match=message):
        make_trainer(max_epochs=1, callbacks=LinearProbe(**options)).fit(model, pairs(), pairs())
    assert model.layers[1].num_batches_tracked == 0


def test_probes_that_would_overwrite_each_other_are_refused(score):
    with pytest.raises(InputError, match="Give one a `name`"):
        score(Stranger(), LinearProbe(**loaders()), LinearProbe(["whitened"], **loaders()))


def test_features_that_are_not_finite_are_refused(score):
    data = Labelled()
    data.splits["val"][0][7, 2] = torch.nan
    with pytest.raises(InputError, match="not all finite"):
        score(Transparent(), LinearProbe(), data=data)


def test_a_probe_too_large_for_memory_is_refused(score):
    wide = [(torch.zeros(2, 10**6), torch.tensor([0, 1]))]
    with pytest.raises(InputError, match=r"1,000,000 features .* GB"):
        score(Transparent(), LinearProbe(train_loader=wide, val_loader=wide, test_loader=wide))


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mixed_precision_changes_little(score, accelerator):
    model, data = Stranger(), Labelled()
    full = score(model, LinearProbe(max_epochs=5), data=data)
    options = {"accelerator": accelerator, "devices": 1, "precision": "bf16-mixed"}
    mixed = score(model, LinearProbe(max_epochs=5), data=data, **options)
    assert mixed == pytest.approx(full, abs=0.04)


def test_ignored_rows_change_no_score(score):
    padded, junk = Labelled(), (9 * torch.randn(900, 6), torch.full((900, 2), -1.0))
    for split, tensors in padded.splits.items():
        padded.splits[split] = tuple(map(torch.cat, zip(junk, tensors, strict=True)))
    model, probe = Transparent(), LinearProbe(max_epochs=3, ignore_label=-1)
    expected = score(model, LinearProbe(max_epochs=3), data=Labelled())
    assert score(model, probe, data=padded) == pytest.approx(expected, abs=1e-6)
    assert not probe.findings.warnings
    with pytest.raises(InputError, match=r"-1 of class .* ignore_label=-1"):
        score(model, LinearProbe(max_epochs=1), data=padded)


@pytest.mark.parametrize("split", ["train", "val", "test"])
@pytest.mark.parametrize(
    ("value", "message"),
    [(-1, "label of sum is ignore_label"), (torch.nan, "sum are not all finite")],
)
def test_a_split_without_usable_labels_is_refused(score, split, value, message):
    data = Labelled()
    data.splits[split][1][:, 1] = value
    with pytest.raises(InputError, match=message):
        score(Transparent(), LinearProbe(max_epochs=1, ignore_label=-1), data=data)


def test_a_class_without_training_rows_is_warned_of_once(make_trainer):
    data, model = Labelled(), Stranger()
    data.splits["val"][1][:10, 0] = 7
    trainer = make_trainer(max_epochs=2, callbacks=(probe := LinearProbe(max_epochs=1)))
    with pytest.warns(AtlasWarning, match=r"val split .* class = 7 \(9.9% of rows\)") as shown:
        trainer.fit(model, data)
    assert [str(w.message) for w in shown if w.category is AtlasWarning] == probe.findings.warnings


def test_new_values_in_a_game_get_one_note_and_no_warning(score):
    data, probe = Labelled(), LinearProbe(["whitened"])
    data.benchmark = lambda: Benchmark("A game", protocol="benchmark")
    data.label_variables = lambda: [Variable("score"), Variable("lives")]
    for _, labels in data.splits.values():
        labels[:, 1] = 3
    data.splits["test"][1][:32, 0] = 7
    score(Transparent(), probe, data=data)
    (note,) = probe.findings.notes
    assert f"{32 / 127 / 2:.1%} of test rows have a value with no training rows" in note
    assert not probe.findings.warnings


class Scaled(Transparent):
    def forward(self, inputs):
        return self.gain * inputs


def test_the_default_probe_measures_information_and_not_scale(score):
    faint, loud = Scaled(), Scaled()
    faint.gain, loud.gain = 1 / 300, 30
    first, second = (
        score(model, LinearProbe(max_epochs=1), data=Labelled()) for model in (faint, loud)
    )
    assert first["probe/accuracy"] == second["probe/accuracy"] > 0.95


@pytest.mark.parametrize(
    ("options", "may_stand_beside"),
    [
        ({}, True),
        ({"max_epochs": 99}, False),
        ({"protocols": ["converged"]}, False),
        ({"ignore_label": 0}, False),
    ],
)
def test_only_the_benchmarks_whole_probe_may_stand_beside_its_scores(
    score, options, may_stand_beside
):
    data, probe = Labelled(), LinearProbe(whitened_max_epochs=1, **options)
    data.benchmark = lambda: Benchmark("A game", protocol="benchmark", metric="probe/f1")
    score(Transparent(), probe, data=data)
    marked = [name for name, found in probe.findings.scores.items() if found.follows_benchmark]
    assert marked == ["probe/f1"] * may_stand_beside


@pytest.mark.parametrize("protocol", ["converged", "whitened"])
def test_a_weak_signal_of_a_rare_class_is_not_lost_to_the_constant_guess(score, protocol):
    def rows(count):
        labels = (torch.rand(count) < 0.15).long()
        return [(torch.randn(count, 32) + 0.6 * labels[:, None] * torch.eye(32)[0], labels)]

    for _ in range(3):
        splits = {"train_loader": rows(2000), "val_loader": rows(200), "test_loader": rows(2000)}
        metrics = score(Transparent(), LinearProbe(protocol, 5, **splits))
        assert next(value for name, value in metrics.items() if name.endswith("auc")) > 0.58


def test_a_loader_with_a_new_order_at_every_pass_keeps_its_labels(score):
    class Reshuffled:
        def __init__(self, seed):
            self.rows, self.random = samples(300, seed)[:2], np.random.default_rng(seed)

        def __iter__(self):
            order = self.random.permutation(300)
            yield tuple(part[order] for part in self.rows)

    own = {name: Reshuffled(seed) for seed, name in enumerate(loaders())}
    assert score(Transparent(), LinearProbe("converged", **own))["probe/accuracy"] > 0.9
