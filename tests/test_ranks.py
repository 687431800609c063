"""Launchers, and the guards against ranks that would repeat or lose examples."""

import os
import pickle
import sys
from types import SimpleNamespace

import pytest
import torch.distributed
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.state import PartialState
from torch.utils.data import ChainDataset, DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import streambatch as sb
from tests.corpora import keys_of, once, seen, some_lengths, write_features

STEP = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4"
SHELL = "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=4"


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_features(tmp_path_factory.mktemp("shards"), some_lengths(12))


@pytest.fixture
def launch(monkeypatch):
    def set_variables(variables):
        for variable in variables.split():
            name, value = variable.split("=")
            monkeypatch.setenv(name, value.format(pid=os.getpid()))

    return set_variables


@pytest.fixture
def in_group(monkeypatch):
    """Makes this process rank 1 of 2 in a way that, like a real process group, only a fork inherits."""

    def start():
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)

    return start


def first_batch(loader):
    batches = iter(loader)
    try:
        return next(batches)
    finally:
        if hasattr(batches, "_shutdown_workers"):  # After an error, the collector would take five seconds for this.
            batches._shutdown_workers()


def rank_of(shards, **options):
    dataset = sb.BatchDataset(shards, max_cuts=2, **options)
    return dataset.rank, dataset.world_size


@pytest.mark.parametrize(
    ("variables", "found"),
    [
        ("RANK=2 WORLD_SIZE=3", (2, 3)),
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3", (2, 3)),
        ("MV2_COMM_WORLD_RANK=2 MV2_COMM_WORLD_SIZE=3", (2, 3)),
        ("PMI_RANK=2 PMI_SIZE=3", (2, 3)),
        ("JSM_NAMESPACE_RANK=2 JSM_NAMESPACE_SIZE=3", (2, 3)),
        ("NODE_RANK=0 LOCAL_RANK=2 WORLD_SIZE=3", (2, 3)),
        ("NODE_RANK=1 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 WORLD_SIZE=4", (3, 4)),
        ("RANK=-1 LOCAL_RANK=-1 WORLD_SIZE=", (0, 1)),
        (STEP, (1, 4)),
        (f"{STEP} WORLD_SIZE=4", (1, 4)),
        (f"{STEP} WORLD_SIZE=1", (0, 1)),
        (f"{STEP} RANK=5 WORLD_SIZE=8", (5, 8)),
        (f"{STEP} PMI_RANK=0 PMI_SIZE=1", (0, 1)),
        (f"{STEP} SLURM_JOB_NAME=interactive SLURM_TASK_PID={{pid}}", (1, 4)),
        ("SLURM_PROCID=0 SLURM_NTASKS=4", (0, 1)),
        (f"{SHELL} SLURM_JOB_NAME=bash", (0, 1)),
        (f"{SHELL} SLURM_JOB_NAME=interactive", (0, 1)),
        (f"{SHELL} SLURM_JOB_NAME=zsh SLURM_PTY_PORT=1", (0, 1)),
        (f"{SHELL} SLURM_JOB_NAME=bash PMI_JOBID=7.0 PMI_RANK=0 PMI_SIZE=4", (0, 1)),
        (f"{SHELL} SLURM_JOB_NAME=bash PMI_JOBID=7.0 PMI_RANK=0 PMI_SIZE=2 MPI_LOCALRANKID=0", (0, 2)),
    ],
)
def test_the_innermost_launcher_gives_the_rank(shards, launch, variables, found):
    launch(variables)
    assert rank_of(shards) == found


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ("WORLD_SIZE=2", "RANK is not"),
        (f"{STEP} WORLD_SIZE=8", "RANK is not"),
        ("NODE_RANK=1 LOCAL_RANK=0 WORLD_SIZE=4", "RANK is not"),
        ("LOCAL_RANK=1", "not how many"),
        ("SLURM_PROCID=1 SLURM_NTASKS=4", "not how many"),
        (f"{STEP} SLURM_JOB_NAME=bash", "interactive SLURM job"),
        ("RANK=2 WORLD_SIZE=2", "does not exist"),
        ("RANK=0 WORLD_SIZE=0", "does not exist"),
        ("RANK=one WORLD_SIZE=2", "RANK='one'"),
        ("PMI_RANK=0 PMI_SIZE=2.0", "PMI_SIZE='2.0'"),
    ],
)
def test_a_rank_that_cannot_be_known_is_refused_unless_given(shards, launch, variables, cause):
    launch(variables)
    with pytest.raises(sb.OptionError, match=cause):
        rank_of(shards)
    assert rank_of(shards, rank=1, world_size=2) == (1, 2)


@pytest.mark.parametrize(("running", "found"), [(True, (5, 8)), (False, (0, 1))])
def test_xla_gives_the_rank_once_its_runtime_runs(shards, monkeypatch, running, found):
    native = SimpleNamespace(_xla_runtime_is_initialized=lambda: running)
    runtime = SimpleNamespace(global_ordinal=lambda: 5, world_size=lambda: 8)
    monkeypatch.setitem(sys.modules, "torch_xla", SimpleNamespace(_XLAC=native))
    monkeypatch.setitem(sys.modules, "torch_xla.runtime", runtime)
    assert rank_of(shards) == found


@pytest.mark.parametrize(
    ("make", "context"),
    [(sb.Loader, "spawn"), (DataLoader, "fork"), (DataLoader, "spawn"), (StatefulDataLoader, "forkserver")],
)
def test_a_dataset_built_before_the_process_group_is_refused(shards, in_group, make, context):
    dataset = sb.BatchDataset(shards, max_cuts=2)
    in_group()
    with pytest.raises(sb.OptionError, match="built as rank 0 of 1, but runs as rank 1 of 2"):
        first_batch(make(dataset, batch_size=None, num_workers=1, multiprocessing_context=context))


def test_a_spawned_worker_reads_as_the_rank_of_its_parent(shards, in_group, launch):
    launch(STEP)
    in_group()
    dataset = sb.BatchDataset(shards, max_cuts=2)
    loader = DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="spawn")
    assert keys_of(loader) == dataset.plan(0, num_workers=1).keys


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("variables", ["RANK=1 WORLD_SIZE=2", "LOCAL_RANK=1"])
def test_a_dataset_that_is_handed_to_a_rank_is_refused_there(shards, launch, variables, workers):
    handed = pickle.loads(pickle.dumps(sb.BatchDataset(shards, max_cuts=2)))
    given = sb.BatchDataset(shards, max_cuts=2, world_size=1)
    launch(variables)
    with pytest.raises(sb.OptionError, match="pass rank and world_size"):
        first_batch(DataLoader(handed, batch_size=None, num_workers=workers))
    assert seen(given) == once(12)


def test_persistent_workers_from_before_the_process_group_are_refused(shards, in_group):
    loader = sb.Loader(sb.BatchDataset(shards, max_cuts=2), num_workers=1, persistent_workers=True)
    assert seen(loader) == once(12)
    in_group()
    with pytest.raises(sb.OptionError, match="built as rank 0 of 1"):
        list(loader)
    with pytest.raises(sb.OptionError, match="built as rank 0 of 1"):
        loader.dataset.set_epoch(2)


def test_accelerate_cannot_deal_the_batches_of_spawned_workers_again(shards):
    dataset = sb.BatchDataset(shards, max_cuts=2, rank=0, world_size=2)
    wrapped = ChainDataset([dataset])  # It hides set_epoch, which would raise before any worker starts.
    PartialState(cpu=True)
    with pytest.raises(sb.OptionError, match="a second time"):
        list(DataLoaderDispatcher(wrapped, batch_size=None, num_workers=1, multiprocessing_context="spawn"))
