"""Every documented command passes the real parser, and one of each kind runs on a tiny budget."""

import argparse
import json
import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_atlas.cli import main
from lightning_atlas.commands.train import TrainerCLI
from tests import tiny
from tests.docs import pages

pytestmark = pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
TRAINER_COMMANDS = ("fit", "validate", "test", "predict")


class Parsed(BaseException):
    """Stops a command as soon as its arguments are accepted."""


def stop(*_, **__):
    raise Parsed


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stop_after_argparse(monkeypatch):
    for name in ("parse_args", "parse_intermixed_args"):
        parse = getattr(argparse.ArgumentParser, name)
        monkeypatch.setattr(argparse.ArgumentParser, name, lambda *a, parse=parse: stop(parse(*a)))


def assert_accepted(run):
    with pytest.raises((Parsed, SystemExit)) as stopped:
        run()
    assert getattr(stopped.value, "code", 0) == 0


def documented(kind):
    """Each distinct command once, named by the first page that has it."""
    found = {shlex.join(words): page for page in reversed(pages.PAGES) for words in kind(page)}
    return [
        pytest.param(page, shlex.split(line), id=f"{page}: {line}") for line, page in found.items()
    ]


def scripts(page):
    lines = [words[1:] for words in pages.shell_lines(page) if words and "python" in words[0]]
    return [words for words in lines if words[0].startswith(("examples/", "experiments/"))]


@pytest.mark.parametrize(("page", "arguments"), documented(pages.commands))
def test_the_command_is_accepted(page, arguments, monkeypatch):
    if arguments[0].startswith("-"):
        assert main(arguments) == 0
        return
    pages.save_files(page)
    for word in arguments:
        if word.endswith(".ckpt"):  # A run's folder brings its config.
            Path(word).parent.mkdir(parents=True, exist_ok=True)
            Path(word).touch()
            shutil.copy(pages.ROOT / "configs/sequence.yaml", Path(word).parents[1] / "config.yaml")
    if arguments[0] in TRAINER_COMMANDS:
        monkeypatch.setattr(TrainerCLI, "before_instantiate_classes", stop)
    elif arguments[0] == "sweep":  # It has planned its runs by then.
        monkeypatch.setattr("lightning_atlas.commands.sweep.check.check_runs", stop)
        arguments = [re.sub(r"\$\{?\w+\}?", "1", word) for word in arguments]
    elif arguments[0] == "suggest":
        monkeypatch.setattr("lightning_atlas.commands.suggest._sample", stop)
    else:
        stop_after_argparse(monkeypatch)
    assert_accepted(lambda: main(arguments))


@pytest.mark.parametrize(("page", "words"), documented(scripts))
def test_the_script_accepts_its_arguments(page, words, monkeypatch):
    stop_after_argparse(monkeypatch)
    monkeypatch.setattr(sys, "argv", words)
    assert_accepted(lambda: runpy.run_path(str(pages.ROOT / words[0]), run_name="__main__"))


@pytest.mark.parametrize("page", pages.PAGES)
def test_links_and_scripts_exist(page):
    for link in pages.links(page):
        name, _, anchor = link.partition("#")
        target = pages.PAGES[page].parent / name if name else pages.PAGES[page]
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.+)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
    for script in re.findall(r"(?<![\w/])scripts/[\w-]+", pages.text(page)):
        assert os.access(pages.ROOT / script, os.X_OK), script


def first(page, command):
    return next(arguments for arguments in pages.commands(page) if arguments[0] == command)


@pytest.mark.usefixtures("strong_penalties")
def test_the_tutorial_runs(monkeypatch):
    tiny.write_heartbeats(Path("ecg_mitbih_100.csv"))
    assert main([*first("guides/tutorial-ecg.md", "fit"), *tiny.FEW_STEPS]) == 0
    assert main(first("guides/tutorial-ecg.md", "predict")) == 0
    (plot,) = (words for words in scripts("guides/tutorial-ecg.md") if "plot" in words)
    monkeypatch.setattr(sys, "argv", plot)
    runpy.run_path(str(pages.ROOT / plot[0]), run_name="__main__")
    assert Path("ecg.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_is_resumed_tested_used_and_reported(atari_cache, capsys):
    small = [*tiny.small_dim_ua(atari_cache), *tiny.FEW_STEPS, "--trainer.callbacks=[]"]
    assert main([*first("reference/recipes.md", "fit"), *small, "--run_name=RUN"]) == 0
    with_checkpoint = [
        words for words in pages.commands("reference/recipes.md") if "--ckpt_path" in words
    ]
    assert {words[0] for words in with_checkpoint} >= {"fit", "test", "predict"}
    for arguments in with_checkpoint:
        assert main(arguments) == 0
    with np.load("features.npz") as predictions:
        assert predictions["embeddings"].shape[1] == 64
    capsys.readouterr()
    assert main(["report", "runs/RUN"]) == 0
    assert "Boxing".casefold() in capsys.readouterr().out.casefold()


def test_the_authors_weights_are_probed(atari_cache):
    torch.save(tiny.authors_state("main.9"), "encoder.pt")
    data = [flag for flag in tiny.small_dim_ua(atari_cache) if flag.startswith("--data")]
    probe = "{class_path: lightning_atlas.callbacks.LinearProbe, init_args: {max_epochs: 1}}"
    small = [*data, f"--trainer.callbacks=[{probe}]", "--run_name=run"]
    assert main([*first("reference/reuse.md", "test"), *small]) == 0
    summary = json.loads(Path("runs/run/summary.json").read_bytes())
    assert (summary["method"], summary["model"]["feature_dim"]) == ("STDIM", 16)
    assert "test/untrained/probe/f1" in summary["metrics"]
