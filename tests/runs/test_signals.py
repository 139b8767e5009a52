import shlex
import signal

import pytest

from lightning_atlas.data import RegionsDataModule
from lightning_atlas.runs import signals
from tests.runs.runs import assert_same_run, atlas, checkpoint, last, sending, summary


def test_each_printed_command_resumes_and_the_run_ends_as_if_never_stopped(
    recipe, uninterrupted, plan, capsys, tmp_path
):
    stops = [  # The hook, the steps before it, the signal, and the step that must be saved.
        ("step", 1, signal.SIGINT, 2),
        ("step", 5, signal.SIGTERM, 6),  # A validation is due.
        ("validation", 6, signal.SIGINT, 6),
        ("validation", 12, signal.SIGTERM, 12),
        ("test", 12, signal.SIGTERM, 12),
    ]
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    words = ["fit", "--config", recipe]
    for hook, step, number, saved in stops:
        plan[hook, step] = sending(number)
        assert atlas(*words) == 128 + number
        (folder,) = (tmp_path / "runs").iterdir()
        assert checkpoint(folder)["global_step"] == saved
        assert not (folder / "summary.json").exists()
        message, _, command = capsys.readouterr().err.strip().rpartition("Resume with: ")
        assert f"Step {saved} is saved" in message
        _, *words = shlex.split(command)
        assert words == ["fit", "--ckpt_path", str(last(folder))]
    assert atlas(*words) == 0
    assert_same_run(folder, uninterrupted)
    assert summary(folder)["recipe"] == "tiny"
    assert summary(folder)["earlier_commands"][0] == f"lightning-atlas fit --config {recipe}"
    assert summary(folder)["budget"]["steps"] == 12
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers


def test_a_signal_before_training_stops_at_once(recipe, monkeypatch, capsys, tmp_path):
    went_on = []

    def collect(data):
        signal.raise_signal(signal.SIGTERM)
        went_on.append(True)

    monkeypatch.setattr(RegionsDataModule, "prepare_data", collect)
    assert atlas("fit", "--config", recipe) == 143
    assert not went_on
    assert not list(tmp_path.rglob("*.ckpt"))


def test_a_signal_waits_for_accumulated_gradients(recipe, plan, tmp_path):
    plan["step", 1] = sending(signal.SIGTERM)  # The fifth of the batches, and the sixth validates.
    flags = ["--run_name", "run", "--trainer.accumulate_grad_batches", 4]
    assert atlas("fit", "--config", recipe, *flags) == 143
    saved = checkpoint(tmp_path / "runs" / "run")
    assert saved["global_step"] == 2
    assert saved["loops"]["fit_loop"]["state_dict"]["combined_loader"][0]["step"] == 8


def test_ctrl_c_again_stops_without_waiting_but_a_launchers_echo_does_not(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(signals, "monotonic", lambda: clock[0])
    stops = signals.StopSignals()
    with stops.handling():
        stops.held = True
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        clock[0] = 5.0
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(signals.Stopped, match="Ctrl-C"):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("callback", "stop"),
    [
        (["EMAWeightAveraging"], ("validation", 12)),
        (["GradientAccumulationScheduler", "--trainer.callbacks.scheduling={0: 2}"], ("step", 1)),
    ],
)
def test_a_run_with_lightnings_callbacks_resumes_exactly(callback, stop, recipe, plan, tmp_path):
    words = ["fit", "--config", recipe, "--trainer.callbacks+", *callback]
    whole, broken = (tmp_path / "runs" / name for name in ("whole", "broken"))
    assert atlas(*words, "--run_name", whole.name) == 0
    plan[stop] = sending(signal.SIGTERM)
    assert atlas(*words, "--run_name", broken.name) == 143
    assert atlas("fit", "--ckpt_path", last(broken)) == 0
    assert summary(broken)["weights"] == summary(whole)["weights"]
    assert summary(broken)["metrics"] == summary(whole)["metrics"]
