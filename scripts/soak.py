"""Runs epochs over a faulty loopback server while killing workers and resuming on other settings.

python scripts/soak.py [--epochs 50]

It fails unless every epoch holds each example once with the right frames, and memory and descriptors stay flat.
"""

import argparse
import gc
import json
import multiprocessing
import os
import random
import signal
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from faulty_server import serving

import streambatch as sb

EXAMPLES = 600


def serve(folder, pipe):
    with serving(folder) as server:
        server.fault = lambda: random.choices([None, 503, "short", "no range", "stall"], [90, 4, 4, 1.5, 0.5])[0]
        pipe.send(server.url)
        pipe.recv()


def usage():
    gc.collect()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return sum(int(status[name].split()[0]) for name in ("RssAnon", "RssShmem")) // 1024, len(
        os.listdir("/proc/self/fd")
    )


def leg(url, cache, state, rng, seen, events):
    """Reads on from `state` until the epoch ends, a worker is killed or it stops on a whim. Returns the new state."""
    options = {"max_frames": rng.choice([600, 1500]), "buffer_bytes": 32 << 20, "storage_options": {"timeout": 0.5}}
    loader = sb.Loader(sb.BatchDataset(url, cache_dir=cache, **options), num_workers=rng.choice([0, 1, 2, 3]))
    if state:
        loader.load_state_dict(json.loads(state))
    others = set(multiprocessing.active_children())
    killed = False
    try:
        for batch in loader:
            rows = zip(batch["keys"], batch["x"], batch["x_lens"], strict=True)
            assert all((row[:length] == int(key)).all() for key, row, length in rows)
            seen[loader.epoch] += Counter(batch["keys"])
            state = json.dumps(loader.state_dict())
            workers = [child for child in multiprocessing.active_children() if child not in others]
            if rng.random() < 0.01 and workers and not killed:
                killed = True
                events["kills"] += 1
                os.kill(rng.choice(workers).pid, signal.SIGKILL)
            elif rng.random() < 0.01 and not killed:
                events["stops"] += 1
                return state
    except RuntimeError:  # torch's report of a dead worker.
        if not killed:
            raise
        return state
    return json.dumps(loader.state_dict())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=50)
    epochs = parser.parse_args().epochs
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        examples = ({"x": np.full((rng.randint(20, 200), 80), n, np.float32)} for n in range(EXAMPLES))
        sb.write(examples, Path(folder, "shards"), shard_examples=EXAMPLES // 6)
        ours, theirs = multiprocessing.Pipe()
        server = multiprocessing.Process(target=serve, args=(Path(folder, "shards"), theirs), daemon=True)
        server.start()
        url = f"{ours.recv()}/0000{{0..5}}.tar"
        state = None
        events = Counter()
        history = []
        for epoch in range(epochs):
            seen = {epoch: Counter()}
            while not state or json.loads(state)["epoch"] == epoch:
                state = leg(url, Path(folder, "cache"), state, rng, seen, events)
            assert seen[epoch] == Counter(map(str, range(EXAMPLES))), f"epoch {epoch} lost or repeated examples"
            history.append(usage())
            print(
                f"epoch {epoch}: each of {EXAMPLES} once; {dict(events)}; {history[-1][0]} MB, "
                f"{history[-1][1]} descriptors"
            )
        ours.send(None)
        server.join()
    early, late = (np.max(half, axis=0) for half in np.array_split(history, 2))
    assert (late <= early + np.array([64, 16])).all(), f"memory and descriptors grew from {early} to {late}"
    print("passed")


if __name__ == "__main__":
    main()
