"""Pinned memory and asynchronous copies against recycled slots. These need a GPU, and skip without one."""

import pytest
import torch

import streambatch as sb
from tests.corpora import check_rows, once, seen, signal, some_lengths, write_features

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("workers", [0, 4])
@pytest.mark.parametrize("pin", [False, True])
def test_copies_that_lag_behind_the_loader_get_the_right_frames(tmp_path, pin, workers):
    dataset = sb.BatchDataset(write_features(tmp_path, some_lengths(1500), 1000), max_frames=1000)
    moved = []
    for batch in sb.Loader(dataset, num_workers=workers, pin_memory=pin):
        assert batch["x"].is_pinned() == pin
        torch.cuda._sleep(20_000_000)  # The copy waits in the stream while workers go on filling slots.
        moved.append(batch.to("cuda", non_blocking=True))
    torch.cuda.synchronize()
    for batch in moved:
        check_rows(batch.to("cpu"), 1000)
    assert seen(moved) == once(1500)


@pytest.mark.parametrize("features", [sb.fbank, sb.whisper_fbank])
def test_features_on_the_gpu_are_those_of_the_cpu(features):
    audio, lens = torch.from_numpy(signal(64_000)).view(2, -1), torch.tensor([32_000, 9001])
    audio[1, 9001:] = 0
    with torch.autocast("cuda"):
        found = features(audio.cuda(), lens)
    torch.testing.assert_close([value.cpu() for value in found], list(features(audio, lens)), atol=0.01, rtol=0)
