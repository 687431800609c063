"""The examples that tell voices apart, on real speech. They run in this process, which saves importing torch."""

import re
import runpy
import sys

import pytest
import torch

from tests.corpora import ROOT


@pytest.fixture
def train(samples, tmp_path, monkeypatch, capsys):
    def run(script, epochs):
        data = samples / "speech" / "fsdd" / "metadata.csv"
        monkeypatch.setattr(sys, "argv", [script, str(tmp_path), "--data", str(data), "--epochs", str(epochs)])
        runpy.run_path(str(ROOT / "scripts" / script), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.syspath_prepend(ROOT / "scripts")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # More would only compete with the other test processes.
    with torch.random.fork_rng(devices=[]):
        yield run
    torch.set_num_threads(threads)


def test_embeddings_verify_the_speakers_of_held_out_recordings(train):
    found = re.search(r"EER (\S+) on all pairs of 300 recordings \(untrained (\S+),", train("train_speakers.py", 5))
    assert float(found[1]) < 0.15 and float(found[2]) > 0.25


def test_held_out_mixtures_are_separated(train):
    found = re.search(r"improvement (\S+) dB on 300 mixtures \(untrained (\S+) dB", train("train_separation.py", 5))
    assert float(found[1]) > 2.5 and float(found[2]) < 1
