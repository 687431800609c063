"""Batches that reach other processes, while their memory would be recycled."""

import gc
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import streambatch as sb

FORK = multiprocessing.get_context("fork")
COUNT = 160
PATIENCE = 30  # Seconds, so that a failure is no hang.


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    sb.write(({"key": str(n), "x": np.full((120, 80), n, np.float32)} for n in range(COUNT)), folder)
    return folder


def loader_of(shards, workers=1, persistent=False, collate_fn=None, **options):
    return sb.Loader(
        sb.BatchDataset(shards, max_cuts=2, **options),
        num_workers=workers,
        persistent_workers=persistent,
        multiprocessing_context=FORK if workers else None,
        collate_fn=collate_fn,
    )


def is_intact(keys, rows):
    return all(bool((row == int(key)).all()) for key, row in zip(keys, rows, strict=True))


def intact_rows(batches):
    return sum(len(batch["keys"]) for batch in batches if is_intact(batch["keys"], batch["x"]))


class Witness:
    """Forks a descendant that looks at some rows only when asked."""

    def __init__(self):
        self._ours, self._theirs = FORK.Pipe()

    def watch(self, keys, rows, generations=1):
        child = os.fork()
        if child:
            if generations > 1:
                os.waitpid(child, 0)
            return child
        try:
            if generations == 1 or not os.fork():
                # A worker counts as running for as long as its descriptors are open.
                os.closerange(3, self._theirs.fileno())
                os.closerange(self._theirs.fileno() + 1, 4096)
                self._theirs.poll(PATIENCE)
                self._theirs.send(is_intact(keys, rows))
        finally:
            os._exit(0)

    def saw_them_intact(self):
        self._ours.send("look")
        return self._ours.poll(PATIENCE) and self._ours.recv()


@pytest.mark.parametrize("generations", [1, 2])
@pytest.mark.parametrize(
    "options",
    [{"workers": 0}, {"workers": 0, "threads": 2}, {}, {"stream": True}, {"workers": 2, "persistent": True}],
    ids=str,
)
def test_a_slice_held_by_a_descendant_is_never_overwritten(shards, options, generations):
    loader = loader_of(shards, **options)
    witness = Witness()
    for step, batch in enumerate(loader):
        if step == 0:
            witness.watch(batch["keys"], batch["x"][:, 5:9].numpy(), generations)
    assert intact_rows(loader) == COUNT
    del loader
    assert witness.saw_them_intact()


def test_a_batch_held_by_a_workers_child_is_never_overwritten(shards):
    witness = Witness()
    children = []

    def fork_once(batch):
        if not children:
            children.append(witness.watch(batch["keys"], batch["x"]))
        return batch

    assert intact_rows(loader_of(shards, collate_fn=fork_once)) == COUNT
    assert witness.saw_them_intact()


def slots_in(pid):
    """The inodes of the slots that a process has mapped, by address range."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[0]: line.split()[4] for line in lines if "memfd:streambatch" in line}


def slot_of(tensor):
    for span, inode in slots_in("self").items():
        low, high = (int(edge, 16) for edge in span.split("-"))
        if low <= tensor.data_ptr() < high:
            return inode
    return None


@pytest.mark.skipif(sys.platform != "linux", reason="Slots are shared only on Linux")
def test_forks_leak_no_slots_and_recycling_goes_on_after_them(shards):
    gc.collect()
    loader = loader_of(shards, persistent=True, collate_fn=lambda batch: sb.Batch(batch, worker=os.getpid()))
    before = len(slots_in("self"))
    for step, batch in enumerate(loader):
        if step == 0:
            second = loader_of(shards, persistent=True)
            next(iter(second))
        elif step < 30:
            child = FORK.Process(target=FORK.Event().wait, args=(PATIENCE,))
            child.start()
            child.kill()
            child.join()
        worker = batch["worker"]
    used = {slot_of(batch["x"]) for batch in loader}
    assert None not in used and len(used) <= 6
    assert len(slots_in(worker)) - before <= 8
    assert len(slots_in("self")) - before <= 12


def test_a_batch_sent_through_a_queue_stays_whole_on_both_sides(shards):
    inbox = FORK.Queue()
    outbox = FORK.Queue()

    def keep():
        batch = inbox.get(timeout=PATIENCE)
        outbox.put("received")
        inbox.get(timeout=PATIENCE)
        outbox.put(is_intact(batch["keys"], batch["x"]))

    child = FORK.Process(target=keep)
    child.start()
    for step, batch in enumerate(loader_of(shards)):
        if step == 0:
            keys = batch["keys"]
            view = batch["x"].numpy()
            inbox.put(batch)
            outbox.get(timeout=PATIENCE)
    inbox.put("look")
    assert outbox.get(timeout=PATIENCE)
    assert is_intact(keys, view)
    child.join()


def test_a_worker_freezes_its_parents_objects_once_even_if_some_were_frozen(shards):
    gc.freeze()
    try:
        marker = [[]]
        loader = loader_of(
            shards,
            persistent=True,
            epoch_steps=1,
            collate_fn=lambda _: (any(found is marker for found in gc.get_objects()), gc.get_freeze_count()),
        )
        ((visited, first),) = loader
        ((_, second),) = loader
    finally:
        gc.unfreeze()
    assert not visited
    assert second <= first
