from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_atlas.probing.classifiers import Schedule, fit_classifiers, shuffled_epochs
from lightning_atlas.probing.penalty_path import fit_penalty_path
from lightning_atlas.probing.readout import Labelled
from lightning_atlas.probing.stack import ClassifierStack


def problem(samples):
    """Four noisy variables with different numbers of classes, on labels that aren't 0, 1, ..."""
    features = torch.randn(samples, 12, dtype=torch.float64)
    noisy = features + 0.7 * torch.randn_like(features)
    columns = [
        noisy[:, :7].argmax(1) * 40 - 3,
        (noisy[:, 7] > 0).long(),
        torch.full((samples,), 255),
        noisy[:, 8:].argmax(1) + 10**12,
    ]
    return Labelled(features, torch.stack(columns, dim=1))


def fit_alone(train, val, column, schedule):
    """One variable, the way the benchmark does it. Returns weight, bias, epochs and last rate."""
    classes, targets = train.labels[:, column].unique(return_inverse=True)
    probe = nn.Linear(12, len(classes), dtype=torch.float64)
    for parameter in probe.parameters():
        nn.init.zeros_(parameter)
    optimizer = torch.optim.Adam(probe.parameters(), lr=schedule.rate, eps=1e-5)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, mode="max", patience=5, factor=0.2, min_lr=1e-5
    )
    accuracies, history = [], []
    for batches in shuffled_epochs(len(targets), 64, seed=5):
        for rows in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(probe(train.features[rows]), targets[rows]).backward()
            optimizer.step()
        correct = classes[probe(val.features).argmax(1)] == val.labels[:, column]
        accuracies.append(correct.double().mean().item())
        history.append([parameter.detach().clone() for parameter in probe.parameters()])
        best = accuracies.index(max(accuracies))
        if len(history) - 1 - best == 15 or len(history) == schedule.max_epochs:
            break
        scheduler.step(accuracies[-1])
    kept = history[-1]
    return *kept, len(history), optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize("rate", [3e-4, 2e-2])
def test_each_variable_gets_what_fitting_it_alone_gives(rate):
    train, val = problem(300), problem(200)
    schedule = Schedule(max_epochs=40, rate=rate)
    readouts = fit_classifiers(train, val, schedule, seed=5)
    for column, readout in enumerate(readouts):
        weight, bias, epochs, last_rate = fit_alone(train, val, column, schedule)
        torch.testing.assert_close(readout.weight, weight, rtol=0, atol=1e-10)
        torch.testing.assert_close(readout.bias, bias, rtol=0, atol=1e-10)
        assert readout.epochs == epochs
        assert readout.hit_cap or last_rate < rate
    assert len({readout.epochs for readout in readouts}) >= 3, "the variables must stop apart"


def test_outputs_exist_only_for_training_labels_and_others_count_as_wrong():
    train = problem(10).columns([1])
    val = Labelled(train.features, train.labels + 2)
    (readout,) = fit_classifiers(train, val, Schedule(), seed=0)
    assert readout.classes.tolist() == [0, 1]
    assert (readout.epochs, readout.hit_cap) == (16, False)


def test_a_cap_is_recorded():
    train = problem(70)
    readouts = fit_classifiers(train, train, replace(Schedule(), max_epochs=3), seed=0)
    assert {(readout.epochs, readout.hit_cap) for readout in readouts} == {(3, True)}


def test_an_epoch_visits_samples_once_in_a_new_order():
    epochs = shuffled_epochs(200, 64, seed=0)
    first, second = next(epochs), next(epochs)
    assert first.shape == (3, 64)
    assert len(first.unique()) == 192
    assert not torch.equal(first, second)


def test_moments_of_a_feature_gone_quiet_never_become_denormal():
    features = torch.tensor([[1.0, 1.0], [0.0, 1.0]])
    stack = ClassifierStack([2], features)
    targets = torch.tensor([[0], [1]])
    stack.train(features, targets, torch.tensor([[0]]), [3e-4], 1e-5)
    for _ in range(12):
        stack.train(features, targets, torch.ones(100, 1, dtype=torch.long), [3e-4], 1e-5)
        sizes = stack._weight.abs()
        assert ((sizes == 0) | (sizes >= torch.finfo(torch.float32).tiny)).all()


@pytest.mark.gpu
def test_a_gpu_gives_the_same_weights():
    train, val = problem(300), problem(200)
    on_gpu = [Labelled(*(tensor.cuda() for tensor in split)) for split in (train, val)]
    expected = fit_classifiers(train, val, Schedule(), seed=0)
    for found, on_cpu in zip(fit_classifiers(*on_gpu, Schedule(), seed=0), expected, strict=True):
        torch.testing.assert_close(found.weight.cpu(), on_cpu.weight, rtol=0, atol=1e-6)


@pytest.mark.parametrize("fit", [fit_classifiers, fit_penalty_path])
def test_an_epoch_reads_from_the_device_once(fit):
    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            reading = ("tolist", "item", "__int__", "__float__", "__bool__", "cpu", "nonzero")
            self.count += function.__name__ in reading
            return function(*args, **kwargs or {})

    train, val, counts = problem(200), problem(50), []
    for epochs in (2, 7):
        with Reads() as reads:
            fit(train, val, Schedule(max_epochs=epochs), seed=0)
        counts.append(reads.count)
    assert counts[1] - counts[0] == 5
