"""The scripts, run as users run them. Distributed ones run under torchrun on loopback."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from tests.corpora import ROOT

ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def start(script, *arguments, processes=0, **variables):
    with socket.create_server(("127.0.0.1", 0)) as free:
        launcher = [
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={processes}",
            "--master-addr=127.0.0.1",
            f"--master-port={free.getsockname()[1]}",
        ]
    command = [sys.executable, *launcher * bool(processes), ROOT / "scripts" / script, *map(str, arguments)]
    return subprocess.Popen(command, env={**os.environ, **ENVIRONMENT, **variables}, stdout=subprocess.PIPE, text=True)


def run(*arguments, **options):
    with start(*arguments, **options) as process:
        try:
            output = process.communicate(timeout=280)[0]
        finally:
            process.terminate()  # Or a script that hangs would hang the suite.
    assert process.returncode == 0
    return output


def accuracy(output):
    found = re.search(r"accuracy (\S+) on (\d+) examples", output)
    return float(found[1]), int(found[2])


def trained(work):
    return [
        (int(epoch), int(step), keys)
        for path in work.glob("seen-*.txt")
        for epoch, step, *keys in map(str.split, path.read_text().splitlines())
    ]


def family(pid):
    children = [
        int(child) for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
    ]
    return [pid, *(member for child in children for member in family(child))]


def test_ddp_learns_and_a_killed_job_resumes_to_the_same_weights_or_on_three_processes(samples, tmp_path):
    options = ("--data", samples / "speech" / "fsdd" / "metadata.csv", "--epochs", 5)
    unbroken, killed, wider = tmp_path / "unbroken", tmp_path / "killed", tmp_path / "wider"
    found, count = accuracy(run("train_ddp.py", unbroken, *options, processes=2))
    assert found > 0.8 and count == 300
    with start("train_ddp.py", killed, *options, processes=2) as job:
        while not (killed / "seen-0.txt").exists() or "\n3 6 " not in (killed / "seen-0.txt").read_text():
            assert job.poll() is None
            time.sleep(0.002)
        for pid in family(job.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    state = torch.load(killed / "checkpoint.pt")["loader"]
    before = [
        key
        for epoch, step, keys in trained(killed)
        if epoch == state["epoch"] and step <= state["step"]
        for key in keys
    ]
    assert 0 < len(before) < 600
    shutil.copytree(killed, wider, ignore=shutil.ignore_patterns("seen-*"))
    run("train_ddp.py", killed, *options, processes=2)
    torch.testing.assert_close(
        *(torch.load(work / "checkpoint.pt")["model"] for work in (unbroken, killed)), atol=0, rtol=0
    )
    assert accuracy(run("train_ddp.py", wider, *options, processes=3))[1] == 300
    times = Counter(before + [key for epoch, _, keys in trained(wider) if epoch == state["epoch"] for key in keys])
    assert (len(times), times.total()) == (600, 600)


@pytest.mark.parametrize("framework", ["lightning", "accelerate", "trainer"])
def test_frameworks_resume_and_count_every_example_once(framework, tmp_path):
    if framework == "trainer" and version("torch").startswith("2.6."):
        pytest.skip("The Trainer loads its optimizer to the device 'cpu:0', which torch 2.6 rejects.")
    options = (
        f"train_{framework}.py",
        tmp_path,
        "--epochs",
        3,
        "--workers",
        0,
        *["--devices", 2] * (framework == "lightning"),
    )
    run(*options, "--stop-at", 25, processes=2)
    assert 300 < sum(len(keys) for _, _, keys in trained(tmp_path)) < 600
    found, count = accuracy(run(*options, processes=2))
    times = Counter((epoch, key) for epoch, _, keys in trained(tmp_path) for key in keys)
    assert (len(times), times.total(), count) == (900, 900, 100) and found > 0.5


@pytest.mark.parametrize(("script", "real"), [("train_ctc.py", True), ("train_frames.py", False)])
def test_the_loss_falls_and_held_out_digits_are_recognised(script, real, tmp_path, request):
    data = ("--data", request.getfixturevalue("samples") / "speech" / "fsdd" / "metadata.csv") if real else ()
    output = run(script, tmp_path, *data, "--epochs", 10 if "ctc" in script else 4)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 2 and accuracy(output)[0] > 0.25


@pytest.mark.download
def test_whisper_gives_the_same_text_through_our_features(samples, tmp_path):
    output = run("finetune_whisper.py", tmp_path, "--data", samples / "speech" / "LibriSpeech", HF_HUB_OFFLINE="0")
    assert "same text for 8 of 8" in output and "stew for dinner" in output and "step 5 loss" in output


def test_a_short_soak():
    assert run("soak.py", "--epochs", 4).endswith("passed\n")
