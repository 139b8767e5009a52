import random

from tests.runs.kills import fit, kill_then_finish


def test_a_run_that_is_killed_in_each_phase_ends_as_if_it_never_was(tmp_path):
    reference = tmp_path / "uninterrupted"
    assert fit(reference) == 0, (reference / "log.txt").read_text()
    phases = ["collection", "checkpoint", "probe"]
    kill_then_finish(tmp_path / "killed", reference, phases, random.Random(0))
