from unittest import mock

import pytest

from lightning_atlas import distributed, methods
from lightning_atlas.cli import main
from lightning_atlas.commands.check_ddp import command as ddp_check
from lightning_atlas.commands.check_ddp.cases import CASES
from lightning_atlas.commands.check_ddp.local_processes import on_processes

FAULTY = "tests.distributed.faulty"


def rows_of(output):
    """The table's `(loss, gradients, weights, outcome)` by case."""
    header, *lines = output.split("\n\n")[1].splitlines()
    width = len(header) - 33
    cells = {line[:width].strip(): line[width:].split(maxsplit=3) for line in lines}
    return {name: (*map(float, own[:3]), own[3]) for name, own in cells.items()}


def test_every_method_learns_on_two_processes_what_it_learns_on_one(capsys):
    assert main(["check-ddp", "--accelerator", "cpu"]) == 0
    rows = rows_of(capsys.readouterr().out)
    assert list(rows) == list(CASES)
    assert {type(CASES[name]()).__name__ for name in rows} == set(methods.__all__) - {"Pretrained"}
    assert all(max(row[:3]) <= 1e-9 and row[3] == "ok" for row in rows.values())


def test_each_classic_mistake_fails_the_check(capsys):
    kinds = "Sound", "ForgetsToGather", "GathersWithoutGradients", "LeavesAParameterUnused"
    chosen = [f"--method={FAULTY}.{kind}" for kind in kinds] + ["--method=SpIN"]
    assert main(["check-ddp", "--accelerator=cpu", "--devices=3", *chosen]) == 1
    output = capsys.readouterr().out
    sound, forgetful, detached, unused, spin = rows_of(output).values()
    assert sound[3] == spin[3] == "ok"
    assert min(*forgetful[:2], detached[1]) > 100 * ddp_check.TOLERANCE
    assert forgetful[3] == detached[3] == "FAILED"
    assert unused[3].startswith("FAILED")
    assert "parameters that were not used" in unused[3]
    assert "3 of 5 did not agree" in output


def without_gathering(names):
    with mock.patch.multiple(distributed, gather=lambda rows: rows, first_row=lambda _: 0):
        return ddp_check._traces(names, 2, "cpu", together=True)


def test_each_of_our_methods_would_fail_without_its_gathering():
    by_method = {name.partition(",")[0]: name for name in CASES}
    del by_method["EdgePrediction"]  # Its loss has no negatives, and so nothing to gather.
    names = list(by_method.values())
    alone = ddp_check._traces(names, 2, "cpu", together=False)
    by_rank = on_processes(2, without_gathering, names)
    for name in names:
        assert len(alone[name]["loss"]) == 3
        gap = max(ddp_check._gap(alone[name], own[name], "gradients") for own in by_rank)
        assert 100 * ddp_check.TOLERANCE < gap < float("inf"), name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--accelerator cpu --devices 1", "from 2 to"),
        ("--accelerator cuda --devices 999", "not 999. This machine has"),
        ("--method DIM-UA", "Did you mean 'DIMUA'"),
        ("--method no_such.Method", "No module named 'no_such'"),
        ("--method os.path", "os.path does not train"),
        ("--method lightning.LightningModule", "does not train on one process"),
    ],
)
def test_bad_arguments_are_named(capsys, arguments, message):
    assert main(["check-ddp", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_every_method_passes_through_nccl_on_one_gpu():
    assert main(["check-ddp", "--accelerator=cuda", "--devices=1"]) == 0
