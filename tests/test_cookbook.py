"""Runs the recipes of docs/cookbook.md as they are printed, and checks their values against independent ones."""

import gzip
import json
import math
import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
import transformers as hf
from tokenizers.pre_tokenizers import ByteLevel

import streambatch as sb
from tests.corpora import ROOT, encoded, once, signal, tone
from tests.fields.test_features import WENET, kaldis, librosa  # noqa: F401
from tests.manifests.test_returnn import hdf

INTRODUCTION, *SECTIONS = (ROOT / "docs" / "cookbook.md").read_text().split("\n## ")
BYTES = {letter: number for number, letter in enumerate(sorted(ByteLevel.alphabet()))}


def blocks(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def cook(title, block=0, **given):
    """The names that a recipe defines, given those that it leaves to the reader."""
    (section,) = (own for own in SECTIONS if title in own.partition("\n")[0])
    for code in [*blocks(INTRODUCTION), blocks(section)[block]]:
        exec(compile(code, title, "exec"), given)
    return SimpleNamespace(**given)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """With one thread, as in a worker: on such small inputs, more only wait for each other."""
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def rows(dataset, epochs=1):
    """Each row's number, and its entries with no padding."""
    for epoch in range(epochs):
        dataset.set_epoch(epoch)
        for batch in dataset:
            for at, key in enumerate(batch["keys"]):
                row = {name: value[at] for name, value in batch.items()}
                for name in [name for name in row if f"{name}_lens" in row]:
                    row[name] = row[name][: row[f"{name}_lens"]].numpy()
                yield int(key[1:]), row


def write_lines(path, records):
    text = "".join(json.dumps(record) + "\n" for record in records).encode()
    Path(path).write_bytes(gzip.compress(text) if path.endswith(".gz") else text)


def write_wav(path, samples, rate=16_000):
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    soundfile.write(path, samples, rate)
    return path


def as_rank(monkeypatch, rank):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", "2")


def pitch(samples, rate):
    spectrum = np.abs(np.fft.rfft(samples, rate * 2))
    return spectrum.argmax() / 2


def test_there_are_twelve_short_recipes():
    assert len(SECTIONS) == 12
    assert max(len(re.findall(r".+", code)) for section in SECTIONS for code in blocks(section)) <= 25


def lhotse_cut(key, features):
    np.save(f"fbank/{key}.npy", features.astype(np.float32))
    span = {"start": 0, "duration": len(features) / 100}
    form = {"type": "fbank", "num_frames": len(features), "num_features": 80, "frame_shift": 0.01}
    storage = {"storage_type": "numpy_files", "storage_path": "fbank", "storage_key": f"{key}.npy"}
    supervision = {"id": key, "recording_id": key, "text": f"text of {key}", **span}
    stored = {"sampling_rate": 16_000, **span, **form, **storage}
    return {"id": key, "type": "MonoCut", "channel": 0, "supervisions": [supervision], "features": stored, **span}


def test_icefall():
    """Each cut's features are its number, so whatever lies above that is noise."""
    Path("fbank").mkdir()
    lengths = [*range(200, 800, 20), 90, 2100]
    cuts = [lhotse_cut(f"u{n}", np.full((length, 80), n / 10)) for n, length in enumerate(lengths)]
    write_lines("fbank/cuts_train.jsonl.gz", cuts)
    write_lines("fbank/musan_cuts.jsonl.gz", [lhotse_cut("hum", np.zeros((300, 80)))])
    served = Counter()
    noisy = []
    gaps = 0
    for batch in cook("icefall").loader:
        inputs = batch["inputs"].numpy()
        assert inputs.shape[1] <= 2000 and inputs[..., 0].size <= 20_000
        ends = {}
        spans = zip(*map(batch["supervisions"].get, ("cut", "text", "sequence_idx", "start_frame", "num_frames")))
        for cut, text, row, start, count in sorted(spans, key=lambda span: span[3]):
            n = int(cut.id[1:])
            assert (text, count) == (f"text of u{n}", lengths[n])
            own = inputs[row, start : start + count]
            np.testing.assert_allclose(own, own[0, 0], atol=1e-4)
            noise = math.exp(own[0, 0] - n / 10) - 1
            assert abs(noise) < 1e-4 or 0.0099 < noise < 0.101
            if int(row) in ends:
                end, level = ends[int(row)]
                assert start == end + 100
                np.testing.assert_allclose(inputs[row, end:start], level, atol=0.02)
                gaps += 1
            noisy.append(noise > 1e-3)
            ends[int(row)] = start + count, math.log(noise) + n / 10 if noisy[-1] else math.log(1e-10)
            served[cut.id] += 1
    assert served == once(30) and gaps > 10 and 8 < sum(noisy) < 22


class Unigram:
    """SentencePiece's interface. "a" is 1 and "aa" is 2, and one "aa" is e**10 times as likely as two "a"."""

    def encode(self, text):
        return [2] * (len(text) // 2)

    def nbest_encode_as_ids(self, text, count):
        best = self.encode(text)
        return [best, [1, 1, *best[1:]]]

    def get_score(self, piece):
        return -10.0


def test_wenet():
    waves = [signal(12_000 + 300 * n, n) for n in range(30)]
    texts = ["aa" * count for count in [*range(1, 29), 0, 401]]
    paths = [write_wav(f"u{n}.wav", wave) for n, wave in enumerate(waves)]
    write_lines("data.list", [{"key": f"u{n}", "wav": paths[n], "txt": texts[n]} for n in range(30)])
    train = cook("WeNet", tokenizer=Unigram()).train
    found = list(rows(train, epochs=3))
    assert Counter(n for n, _ in found) == dict.fromkeys(range(28), 3)
    assert all(row["target"].sum() == len(texts[n]) for n, row in found)
    assert np.mean([1 in row["target"] for _, row in found]) == pytest.approx(1 / (1 + math.e), abs=0.12)
    assert np.mean([(row["feats"] == 0).all(0).any() for _, row in found]) > 0.9
    speeds = Counter(round((len(waves[n]) - 320) / 160 / len(row["feats"]), 1) for n, row in found)
    assert set(speeds) == {0.9, 1, 1.1}
    moved = 0
    for n, row in found:
        wanted = kaldis(waves[n], **WENET)
        if len(wanted) == len(row["feats"]):
            heard = row["feats"] != 0
            assert (~heard).all(0).sum() <= 20 or not heard.any()
            # Each frame is Kaldi's but for the dither, from its own place or an earlier one.
            errors = (np.abs(row["feats"][:, None] - wanted) * heard[:, None]).mean(2)[heard.any(1)]
            shifts = np.flatnonzero(heard.any(1)) - errors.argmin(1)
            assert (errors.min(1) > 1e-4).all() and (errors.min(1) < 0.01).all() and (shifts >= 0).all()
            moved += shifts.any()
    assert moved > 10
    batch = next(iter(train))
    assert batch["target"].min() == -1 and (batch["feats_lens"].diff() <= 0).all()


def whisper_tokenizer():
    special = ["<|startoftranscript|>", "<|startofprev|>", "<|notimestamps|>"]
    return hf.WhisperTokenizer(BYTES, [], pad_token="<|endoftext|>", additional_special_tokens=special)


def whisper_features(wave, bins=80):
    extractor = hf.WhisperFeatureExtractor(bins)
    return extractor(wave, sampling_rate=16_000, return_attention_mask=True, return_tensors="pt")


def talk(n, text, previous="", samples=3000):
    return {"key": f"u{n}", "audio": encoded(signal(samples, n)), "text": text, "previous": previous}


def test_whisper():
    tokenizer = whisper_tokenizer()
    start, before, end = tokenizer.convert_tokens_to_ids(["<|startoftranscript|>", "<|startofprev|>", "<|endoftext|>"])
    texts = [f"{n}" * (3 if n % 3 else 200) for n in range(40)]
    earlier = [f"before {n}" * (1 if n % 2 else 40) for n in range(40)]
    unfit = [talk(40, "x" * 445), talk(41, "long", samples=480_200)]
    sb.write([*(talk(n, texts[n], earlier[n]) for n in range(40)), *unfit], "talks")
    sb.write([talk(0, "one"), talk(1, "three")], "talks_dev")
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 4}
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end, "decoder_start_token_id": start}
    config = hf.WhisperConfig(vocab_size=len(tokenizer), d_model=4, begin_suppress_tokens=None, **sizes, **tokens)
    model = hf.WhisperForConditionalGeneration(config)
    args = hf.Seq2SeqTrainingArguments("run", use_cpu=True, predict_with_generate=True, generation_max_length=3)

    def compute_metrics(found):
        labels = [row[(row >= 0) & (row != end)].tolist() for row in found.label_ids]
        assert labels == [tokenizer.encode(text)[1:-1] for text in ("one", "three")]
        return {"rows": len(found.predictions)}

    recipe = cook("Whisper", tokenizer=tokenizer, model=model, args=args, compute_metrics=compute_metrics)
    prompts = []
    for n, row in rows(recipe.train, epochs=2):
        ids = tokenizer.encode(texts[n])
        inputs = row["decoder_input_ids"].tolist()
        prompt = inputs[: inputs.index(start)]
        assert inputs[len(prompt) :] == ids[:-1]
        assert row["labels"].tolist() == [-100] * len(prompt) + ids[1:]
        if prompt:
            assert prompt[0] == before and f" {earlier[n]}".endswith(tokenizer.decode(prompt[1:]))
            assert len(prompt) == min(len(earlier[n]) + 2, 224, 449 - len(ids))
        prompts.append(len(prompt))
    assert len(prompts) == 80 and 8 < np.count_nonzero(prompts) < 26 and 224 in prompts
    batch = recipe.train.batch(["u0", "u1"])
    wanted = whisper_features([signal(3000, 0), signal(3000, 1)]).input_features
    np.testing.assert_allclose(batch["input_features"], wanted, atol=1e-4)
    assert recipe.trainer.compute_loss(model, {name: batch[name] for name in recipe.train.fields}).isfinite()
    assert recipe.trainer.evaluate()["eval_rows"] == 2


class Aggregate:
    """The interface of NeMo's CanaryTokenizer, in which each language has its own range of ids."""

    pad_id = 1
    eos_id = 2
    special = ("startoftranscript", "en", "de", "transcribe", "translate", "pnc", "nopnc")

    def text_to_ids(self, text, language):
        if language == "spl_tokens":
            return [3 + self.special.index(name) for name in re.findall(r"<\|(\w+)\|>", text)]
        return [{"en": 100, "de": 200}[language] + int(digit) for digit in text]


def test_canary():
    corpora = {"asr_en": ([3, 4, 6, 4, 8], 100), "asr_de": ([3, 5, 6, 5, 9], 200), "ast_en_de": ([3, 4, 7, 5, 8], 200)}
    tasks = list(corpora.values())
    counts = [40 if n == 7 else 1 + n % 9 for n in range(90)]
    lengths = [800 + 1600 * (n % 2) + n for n in range(90)]
    paths = [write_wav(f"u{n}.wav", signal(lengths[n], n)) for n in range(90)]
    for task, name in enumerate(corpora):
        records = ({"audio_filepath": paths[n], "answer": f"{n % 10}" * counts[n]} for n in range(90))
        write_lines(f"{name}.json", list(records)[30 * task :][:30])
    bins = [[0.1, 10], [0.1, 15], [0.2, 10], [0.2, 15]]
    sizes = [8, 6, 4, 2]
    train = cook("Canary", tokenizer=Aggregate(), bins=bins, sizes=sizes).train
    shares = Counter()
    for n, row in rows(train, epochs=4):
        prompt, first_id = tasks[n // 30]
        assert row["tokens"].tolist() == [*prompt, *[first_id + n % 10] * counts[n], 2]
        np.testing.assert_array_equal(row["audio"], signal(lengths[n], n))
        shares[n // 30] += 1
    assert [shares[task] / shares.total() for task in range(3)] == pytest.approx([0.42, 0.28, 0.3], abs=0.04)
    for batch in train:
        (bucket,) = set((2 * (batch["audio_lens"] > 1600) + (batch["tokens_lens"] > 10)).tolist())
        assert len(batch["keys"]) <= sizes[bucket]
    assert train.counts()["oversize"] == 1


def test_speech_llm():
    """Qwen2-Audio's own processor is the oracle."""
    special = ["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>", "<|im_start|>", "<|im_end|>"]
    tokenizer = hf.Qwen2Tokenizer(BYTES, [], additional_special_tokens=special)
    processor = hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(128), tokenizer)
    sizes = [[1600], [1601, 1760, 1761], [1761], [2400, 5000], [3000]]
    clips = [[signal(size, size) for size in own] for own in sizes]
    answers = [f"{n}" * 2000 for n in range(5)]
    chats = (
        {"key": f"u{n}", "question": f"Why {n}?", "answer": answers[n]}
        | {f"clips_{at}": encoded(clip) for at, clip in enumerate(clips[n])}
        for n in range(5)
    )
    sb.write(chats, "chats")
    recipe = cook("speech LLM", tokenizer=tokenizer)
    served = Counter()
    for planned, batch in zip(recipe.train.plan(0), recipe.loader, strict=True):
        assert batch.pop("use_cache") is False
        wanted = {name: [] for name in batch}
        for n in (int(key[1:]) for key in planned.keys):
            content = [*({"type": "audio", "audio": ""} for _ in clips[n]), {"type": "text", "text": f"Why {n}?"}]
            chat = [{"role": "user", "content": content}, {"role": "assistant", "content": answers[n]}]
            text = processor.apply_chat_template(chat)
            theirs = processor(text=text, audio=clips[n], sampling_rate=16_000, return_tensors="pt")
            theirs["position_ids"] = torch.arange(theirs["input_ids"].shape[1])[None]
            theirs["labels"] = theirs["input_ids"].clone()
            theirs["labels"][:, :-2002] = -100
            for name in wanted.keys() & theirs.keys():
                wanted[name].append(theirs[name])
        for name, parts in wanted.items():
            np.testing.assert_allclose(batch[name], torch.cat(parts, 0 if "feature" in name else 1), atol=1e-4)
        assert batch["input_ids"].numel() <= 8192
        served.update(planned.keys)
    assert served == once(5) and len(recipe.train) == 2


def test_pseudo_labelling(monkeypatch):
    """The teacher says how loud a clip is, which the reference has right for two clips in three."""
    tokenizer = whisper_tokenizer()
    waves = [tone(300, 1600) / 1.5**n for n in range(9)]
    heard = [f"{float(peak):.2f}" for peak in whisper_features(waves).input_features.amax((1, 2))]
    talks = [{"key": f"u{n}", "audio": encoded(waves[n]), "text": heard[n] if n % 3 else "no"} for n in range(9)]
    sb.write([*talks, {"key": "u9", "audio": encoded(np.zeros(480_200)), "text": "long"}], "talks")

    def generate(features, max_length):
        return [tokenizer.encode(f"{float(row.max()):.2f}") for row in features]

    given = {"model": SimpleNamespace(generate=generate), "tokenizer": tokenizer, "wer": lambda *two: len(set(two)) - 1}
    with monkeypatch.context() as patch:
        for rank in range(2):
            as_rank(patch, rank)
            cook("Pseudo", **given)
    lines = [json.loads(line) for rank in range(2) for line in Path(f"pseudo/{rank}.jsonl").read_text().splitlines()]
    assert sorted((line["key"], line["text"]) for line in lines) == [(f"u{n}", heard[n]) for n in range(9)]
    labels = {n: row["labels"].tolist() for n, row in rows(cook("Pseudo", 1, **given).train)}
    assert labels == {n: tokenizer.encode(heard[n]) for n in range(9) if n % 3}


def test_returnn_hybrid(monkeypatch):
    lengths = [20, 50, 51, *range(900, 2400, 101)]
    features = [signal(length, length, channels=4) for length in lengths]
    classes = [own.argmax(1).astype("i4") for own in features]
    tags = [f"u{n}" for n in range(len(lengths))]
    hdf(Path("train.hdf"), [[length, 0] for length in lengths], features, tags=tags)
    hdf(Path("alignments.hdf"), [[length, 0] for length in lengths[::-1]], classes[::-1], tags=tags[::-1])
    log_prior = torch.tensor([0.1, 0.2, 0.3, 0.4]).log()
    drift = torch.linspace(1, 30, 50)[:, None]  # So that two chunks disagree about a frame.
    recipe = cook("RETURNN", model=lambda data: data * drift[: data.shape[1]], log_prior=log_prior)
    chunks = Counter()
    for epoch in range(6):
        recipe.loader.set_epoch(epoch)
        for batch in recipe.loader:
            assert batch["classes"].numel() <= 5000
            for at, (tag, start) in enumerate(zip(batch["seq_tag"], batch["starts"].tolist())):
                own = slice(batch["data:seq_len"][at])
                assert np.array_equal(batch["data"][at, own], features[int(tag[1:])][start : start + 50])
                assert np.array_equal(batch["classes"][at, own], classes[int(tag[1:])][start : start + 50])
                chunks[tag, start] += 1
    assert set(chunks) == {(tag, start) for tag, length in zip(tags, lengths) for start in range(0, length, 25)}
    assert chunks.total() < len(chunks) + 6 * 100  # An epoch is rounded up to whole steps.
    shares = []
    for rank in range(2):
        as_rank(monkeypatch, rank)
        shares.append(dict(recipe.scores("train.hdf")))
    assert all(shares) and sorted([*shares[0], *shares[1]]) == sorted(tags)
    for tag, scores in (shares[0] | shares[1]).items():
        data = torch.from_numpy(features[int(tag[1:])])
        sums = torch.zeros_like(data)
        for start in range(0, len(data), 25):
            chunk = data[start : start + 50]
            sums[start : start + 50] += (chunk * drift[: len(chunk)]).softmax(1)
        np.testing.assert_allclose(scores, (sums / sums.sum(1, keepdim=True)).log() - 0.3 * log_prior, atol=1e-4)


def test_diarization():
    waves = [signal(seconds * 16_000, seconds) for seconds in (60, 30, 20)]
    sb.write(({"key": f"u{n}", "audio": encoded(wave, format="WAV")} for n, wave in enumerate(waves)), "meetings")
    regions = [[(2, 16), (20, 25), (40, 58)], [(5, 30)], [(0, 9)]]
    turns = [[(at * 1.7, 0.5 + at % 4 * 0.9, "abcd"[at % 4]) for at in range(33)], [(8, 3, "e")], []]
    uem = (f"u{n} 1 {low} {high}\n" for n in range(3) for low, high in regions[n])
    rttm = (f"SPEAKER u{n} 1 {at} {span} <NA> <NA> {who} <NA> <NA>\n" for n in range(3) for at, span, who in turns[n])
    Path("train.uem").write_text("".join(uem))
    Path("train.rttm").write_text("".join(rttm))
    found = list(rows(cook("Diarization").train, epochs=2))
    assert Counter(n for n, _ in found) == {0: 12, 1: 6}
    assert len({int(row["starts"]) for _, row in found}) == 18
    for n, row in found:
        start = int(row["starts"])
        assert any(low * 16_000 <= start <= (high - 10) * 16_000 for low, high in regions[n])
        np.testing.assert_array_equal(row["audio"], waves[n][start : start + 160_000])
        edges = start / 16_000 + np.linspace(0, 10, 590)
        active = {who: np.zeros(589, bool) for who in "abcde"}
        for at, span, who in turns[n]:
            active[who] |= (edges[:-1] < at + span) & (edges[1:] > at)
        assert row["activity"].sum(0).tolist() == sorted(map(sum, active.values()), reverse=True)[:3]
        assert all(any(np.array_equal(column, own) for own in active.values()) for column in row["activity"].T)


def test_vocoder(librosa):  # noqa: F811
    waves = [signal(length, length) for length in (5000, 36 * 256, 20_000, 30_000)]
    peaks = [float(np.abs(wave).max()) for wave in waves]
    sb.write(({"key": f"u{n}", "audio": encoded(waves[n], 22_050), "peak": peaks[n]} for n in range(4)), "voices")
    found = list(rows(cook("vocoder").train))
    assert len(found) == 4 and any(row["starts"] for _, row in found)
    for n, row in found:
        audio = np.pad(waves[n], (0, 8192))[256 * row["starts"] :][:8192] * 0.95 / peaks[n]
        np.testing.assert_allclose(row["audio"], audio, atol=1e-6)
        spectrum = librosa.stft(np.pad(audio, 384, "reflect"), n_fft=1024, hop_length=256, center=False)
        spectrum = np.sqrt(np.abs(spectrum) ** 2 + 1e-9)
        for name, top in (("mel", 8000), ("loss_mel", None)):
            filters = librosa.filters.mel(sr=22_050, n_fft=1024, n_mels=80, fmax=top)
            np.testing.assert_allclose(row[name], np.log(np.maximum(filters @ spectrum, 1e-5)).T, atol=1e-3)


def test_voice_prompts():
    """A code says whose it is, and where it lies."""
    lengths = [*range(100, 1000, 50), 30, 1100]
    codes = [np.tile(n * 10_000 + np.arange(length)[:, None], 8) for n, length in enumerate(lengths)]
    sb.write(({"key": f"u{n}", "codes": codes[n], "text": f"{n}", "speaker": f"s{n % 3}"} for n in range(20)), "voices")
    train = cook("vocoder", 1, tokenizer=lambda text: [int(text)]).train
    prompts = set()
    for n, row in rows(train, epochs=2):
        other, start = divmod(row["prompt"][0, 0], 10_000)
        assert other != n and other % 3 == n % 3 and max(other, n) < 18 and row["phones"].tolist() == [n]
        assert len(row["prompt"]) == min(225, lengths[other])
        np.testing.assert_array_equal(row["prompt"], codes[other][start : start + 225])
        np.testing.assert_array_equal(row["codes"], codes[n])
        prompts.add((n, other, start))
    assert len(prompts) > 30
    assert all(batch["codes"][..., 0].numel() <= 80 * 75 for batch in train)


def test_speaker_verification(monkeypatch):
    """Speakers and noises are tones, and the room flips the sign, so a row's waveform tells what it has got."""
    lengths = (20_000, 30_000, 36_000, 40_000)
    clips = [(speaker, tone(1000 + 10 * speaker, length)) for speaker in range(32) for length in lengths]
    examples = (
        {"key": f"u{n}", "audio": encoded(wave, format="WAV"), "speaker": f"s{speaker:02}"}
        for n, (speaker, wave) in enumerate([*clips, (0, tone(1000, 15_000))])
    )
    sb.write(examples, "voxceleb")
    noises = {3000: ("noise", 0, 15), 4000: ("speech", 10, 30), 5000: ("music", 5, 15)}
    for hertz, (kind, *_) in noises.items():
        write_wav(f"musan/{kind}/clip.wav", tone(hertz, 50_000))
    write_wav("rirs/room.wav", np.array([0, -0.5, 0]))
    heard = []
    extract = sb.Fbank.features

    def features(field, waveform, *others):
        heard.append(waveform.copy())
        return extract(field, waveform, *others)

    train = cook("Speaker").train
    monkeypatch.setattr(sb.Fbank, "features", features)
    found = list(rows(train))
    assert sorted(n for n, _ in found) == list(range(128)) and len(train) == 1
    assert all(len({n // 4 for n, _ in found[at : at + 4]}) == 1 for at in range(0, 128, 4))
    kinds = Counter()
    for (n, row), wave in zip(found, heard, strict=True):
        speed, speaker = divmod(int(row["label"]), 32)
        assert speaker == n // 4 and len(wave) == 199 * 160 + 400 and wave[-400:].std() > 0.2
        assert pitch(wave[:16_000], 16_000) == pytest.approx((1000 + 10 * speaker) * (1, 0.9, 1.1)[speed], abs=1)
        power = np.abs(np.fft.rfft(wave[:16_000])) ** 2
        for hertz, (kind, low, high) in noises.items():
            snr = 10 * np.log10(power[:2000].sum() / (power[hertz] + 1e-9))
            assert snr > 50 or low - 0.2 < snr < high + 0.2
            kinds[kind] += snr < 50
        kinds["room"] += int(row["starts"] == 0 and wave[2] < 0)  # Only there is the phase known.
        if n % 16 == 0:
            wanted = kaldis(wave, window="hamming", **WENET)
            loud = wanted.min(0) > 14  # Elsewhere the dither shows.
            assert loud.any()
            np.testing.assert_allclose(row["feats"][:, loud], (wanted - wanted.mean(0))[:, loud], atol=0.1)
    assert min(kinds.values()) > 4 and 25 < kinds.total() - kinds["room"] < 52


def test_separation():
    """Each utterance is a tone of its own, and those of a speaker are an octave apart."""
    lengths = [4000 + 500 * n for n in range(8)]
    hertz = [(300 + 70 * (n % 4)) * (1 + n // 4) for n in range(8)]
    waves = [encoded(tone(hertz[n], 2 * lengths[n])) for n in range(8)]
    sb.write(({"key": f"u{n}", "audio": waves[n], "speaker": f"s{n % 4}"} for n in range(8)), "wsj0")
    pairs = set()
    speeds = set()
    gains = []
    for n, row in rows(cook("Separation").train, epochs=8):
        one, other = row["sources"].T
        speed = round(pitch(one, 8000) / hertz[n], 2)
        (rival,) = np.flatnonzero(np.abs(np.array(hertz) * speed - pitch(other, 8000)) < 2)
        assert rival % 4 != n % 4
        assert len(one) == pytest.approx(min(lengths[n], lengths[rival]) / speed, abs=1)
        np.testing.assert_array_equal(row["mixture"], one + other, strict=True)
        assert np.abs([one, other, one + other]).max() == pytest.approx(0.9)
        gains.append(20 * np.log10(other.std() / one.std()))
        pairs.add((n, rival))
        speeds.add(speed)
    assert len(pairs) > 25 and speeds == {0.95, 1, 1.05}
    assert (np.mean(gains), np.std(gains)) == pytest.approx((-2.51, 2.66), abs=0.8)


def test_hubert():
    """A unit is its frame's number, so it says which samples must lie above it."""
    lengths = [31_000, 300_000, 400_000, *range(32_000, 66_000, 2001)]
    waves = [signal(length, n) for n, length in enumerate(lengths)]
    paths = [write_wav(f"u{n}.wav", wave) for n, wave in enumerate(waves)]
    Path("train.tsv").write_text(f"{Path.cwd()}\n" + "".join(f"{path}\t{size}\n" for path, size in zip(paths, lengths)))
    Path("train.km").write_text("".join(" ".join(map(str, range((size - 80) // 320))) + "\n" for size in lengths))
    train = cook("HuBERT").train
    starts = {}
    for n, row in rows(train, epochs=3):
        start = int(row["target"][0])
        assert row["target"].tolist() == list(range(start, start + len(row["target"])))
        np.testing.assert_array_equal(row["source"], waves[n][320 * start :][: 320 * len(row["target"])])
        starts.setdefault(n, set()).add(start)
    assert set(starts) == set(range(1, len(lengths))) and len(starts[2]) == 3
    for batch in train:
        assert batch["audio"].numel() <= 1_400_000 and (len(batch["keys"]) < 8 or len(batch["keys"]) % 8 == 0)
        assert 0 <= min(250_000, *(lengths[int(key[1:])] for key in batch["keys"])) - batch["source"].shape[1] < 400
