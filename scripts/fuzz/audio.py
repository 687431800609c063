"""Audio headers, and the decoding of what they declare. Nothing is guarded, so a slip in our own code shows."""

import numpy as np

from streambatch.fields.audio import decode_streams
from streambatch.fields.headers import probe
from streambatch.formats.refs import Ref
from streambatch.storage.files import Blob
from tests.fields import sounds

MOST_DECODED = 1 << 20  # Samples of all channels.


def seeds():
    mono = sounds.sound(300)
    stereo = sounds.sound(300, 2)
    files = [sounds.by_soundfile(stereo, name) for name in ("WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "CAF", "NIST")]
    files += [sounds.by_soundfile(mono, "WAV", subtype) for subtype in ("PCM_24", "FLOAT", "ULAW", "IMA_ADPCM")]
    files += [
        sounds.by_soundfile(mono, "WAV", endian="BIG"),
        sounds.by_soundfile(stereo, "FLAC"),
        sounds.by_soundfile(mono, "MP3"),
        sounds.by_soundfile(mono, "OGG", "VORBIS"),
        sounds.by_soundfile(mono, "OGG", "OPUS"),
        sounds.by_ffmpeg(mono, "wav", "pcm_s16le", piped=True),
        sounds.by_ffmpeg(mono, "flac", "flac", piped=True),
        sounds.by_ffmpeg(sounds.sound(2000), "mp3", "libmp3lame", write_xing="0"),
        sounds.by_ffmpeg(mono, "wav", "libmp3lame"),
        sounds.by_ffmpeg(mono, "ipod", "aac"),
        sounds.by_ffmpeg(mono, "adts", "aac"),
        sounds.by_ffmpeg(mono, "webm", "libopus"),
        sounds.flac_of_depth((stereo * 2**19).astype(int), 20),
        sounds.wav_header(1200, 24, 4) + (mono * 2**23).astype("<i4").tobytes(),
    ]
    return files + [sounds.ID3_WITH_FOOTER + file + sounds.APE + file + sounds.ID3V1 for file in files]


def parse(data):
    blob = Blob.of(data)
    ref = Ref(blob, *probe(blob))
    (channels,) = ref.form.shape
    if ref.length * channels > MOST_DECODED:
        return
    for start in (ref.length // 2, 0):
        decode_streams(ref, start, np.empty((ref.length - start, channels), np.float32))
