import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score

from lightning_atlas.callbacks import LinearProbe, RunReport
from lightning_atlas.data import AtariARIDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.probing.classifiers import Schedule, fit_classifiers
from lightning_atlas.probing.readout import Labelled as Rows
from tests.callbacks.strangers import Episodes, Labelled, Transparent, TwoCharts


class Pixels(Transparent):
    def forward(self, frames):
        return frames.flatten(1) / 255


def scores_of(make_trainer, data, model=None, *others, **options):
    trainer = make_trainer(callbacks=[LinearProbe(max_epochs=3, **options), *others])
    return trainer.test(model or Transparent(), data, verbose=False)[0]


def test_the_other_metrics_stay_as_they_are(make_trainer):
    plain, found = scores_of(make_trainer, Labelled()), scores_of(make_trainer, Episodes())
    assert {name: found[name] for name in plain} == plain
    assert found.keys() - plain.keys() == {
        f"test/{source}/{score}_by_episode{category}"
        for source in (
            *("probe", "whitened_probe", "untrained/probe", "untrained/whitened_probe"),
            *("baseline/probe", "baseline/whitened_probe", "majority"),
        )
        for score in ("f1", "accuracy")
        for category in ("", "/agent", "/misc")
    }


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
def test_atari_episodes_are_weighted_after_duplicates_are_dropped(make_trainer, tmp_path):
    """A frame shows `shown`, which is its label but for the short episode's first frames."""
    rng = np.random.default_rng(0)

    def episode(shown, labels):
        frames = rng.integers(20, size=(len(shown), 1, 2, 2))
        frames[:, 0, 0, 0] = 255 * np.array(shown)
        frames[:, 0, 1, 1] = 255 - frames[:, 0, 0, 0]
        frames[:, 0, 0, 1] += 30 * len(shown) % 200  # No frame repeats another episode's.
        return list(frames), [{"ball_x": label} for label in labels]

    train, val = (episode([0, 1, 1] * n, [0, 1, 1] * n) for n in (99, 20))
    short, long = episode([0, 0, 1, 1], [1, 1, 1, 1]), episode([0, 1] * 6, [0, 1] * 6)
    repeats = [part[:9] for part in train]
    test = [short[0] + repeats[0], repeats[0], long[0]]
    test_labels = [short[1] + repeats[1], repeats[1], long[1]]
    data = AtariARIDataModule.from_episodes(
        [train[0]], [val[0]], [train[1]], [val[1]], test, test_labels, game="Pong", batch_size=4
    )
    assert data.label_episodes("test") == [2] * 4 + [4] * 12

    found = scores_of(make_trainer, data, Pixels(), RunReport())
    truth, weights = [1] * 4 + [0, 1] * 6, [1 / 4] * 4 + [1 / 12] * 12
    for name, guessed in {
        "whitened_probe": [0, 0, 1, 1] + [0, 1] * 6,
        "majority": [1] * 16,
    }.items():
        f1 = f1_score(truth, guessed, average="weighted", sample_weight=weights)
        assert found[f"test/{name}/f1_by_episode"] == pytest.approx(f1)
        accuracy = accuracy_score(truth, guessed, sample_weight=weights)
        assert found[f"test/{name}/accuracy_by_episode"] == pytest.approx(accuracy)
    assert found["test/whitened_probe/accuracy"] == pytest.approx(14 / 16)
    assert "probe/f1_by_episode by variable" in (tmp_path / "report.html").read_text("utf-8")


def test_episodes_that_do_not_match_the_rows_are_refused(make_trainer):
    data = Episodes()
    data.label_episodes = lambda split: [0] * 5
    with pytest.raises(InputError, match="5 entries for the 127 labelled rows"):
        scores_of(make_trainer, data)


def test_msimclrs_probe_is_plain_adam_for_every_epoch(make_trainer):
    """With under 128 rows, an epoch is one step on all of them."""
    data = Labelled()
    inputs, labels = data.splits["train"] = tuple(part[:100] for part in data.splits["train"])
    probe = LinearProbe("msimclr", max_epochs=40)
    trainer = make_trainer(callbacks=probe)
    trainer.test(Transparent(), data, verbose=False)
    layer = torch.nn.Linear(inputs.shape[1], 3)
    adam = torch.optim.Adam([torch.nn.init.zeros_(p) for p in layer.parameters()], 1e-3)
    for _ in range(40):
        adam.zero_grad()
        torch.nn.functional.cross_entropy(layer(inputs), labels[:, 0].long()).backward()
        adam.step()
    schedule = Schedule.of_msimclr(40)
    train = Rows(inputs, labels[:, :1].long())
    (readout,) = fit_classifiers(train, train, schedule, seed=0)
    torch.testing.assert_close(readout.weight, layer.weight.detach())
    assert (probe.findings.tables["probe"][0]["probe/epochs"], schedule.batch_size) == (40, 128)
    with pytest.raises(InputError, match="same metrics"):
        LinearProbe(["benchmark", "msimclr"])


@pytest.mark.parametrize("is_needed", [False, True])
def test_the_model_can_decide_on_a_map_for_each_chart(make_trainer, is_needed):
    model = TwoCharts()
    model.needs_probe_per_chart = is_needed
    found = scores_of(make_trainer, Labelled(), model, per_chart=None)
    assert found == scores_of(make_trainer, Labelled(), model, per_chart=is_needed)
    assert found != scores_of(make_trainer, Labelled(), model, per_chart=not is_needed)
