"""The one table of the column names that mean a key, a text, a speaker or audio.

Names are in lower case. Where an example has several of one role, the first in the table wins.
"""

import enum


class Where(enum.Flag):
    """The places in which a column's name can make it the key."""

    DICT = enum.auto()  # An example given to `sb.write`, or by a stream.
    PARQUET = enum.auto()  # A Parquet shard.
    SIDE_FILE = enum.auto()  # A text file that is joined to shards.
    TABLE = enum.auto()  # A table or manifest.
    FILES = PARQUET | SIDE_FILE | TABLE


# A key's column is not served as a field. So counting a name in one more place changes the keys and the fields of data
# that exists. Whoever builds a dict can call its key `key`, which is why dicts know the fewest names.
_KEYS = {
    "__key__": Where.DICT | Where.PARQUET | Where.SIDE_FILE,  # WebDataset's.
    "key": Where.DICT | Where.FILES,
    "id": Where.DICT | Where.FILES,
    "utt_id": Where.FILES,
    "utterance_id": Where.FILES,
    "uttid": Where.FILES,
    "utt": Where.SIDE_FILE | Where.TABLE,
    # In a table these often name the recording that several rows are cut from, or count within it.
    "audio_id": Where.PARQUET,
    "segment_id": Where.PARQUET,
}


def key_names(where: Where) -> tuple[str, ...]:
    return tuple(name for name, places in _KEYS.items() if where in places)


DICT_KEYS = key_names(Where.DICT)
PARQUET_KEYS = key_names(Where.PARQUET)
SIDE_FILE_KEYS = key_names(Where.SIDE_FILE)
TABLE_KEYS = key_names(Where.TABLE)

# These count in tables. Shards and side files keep the names of their columns.
AUDIO_NAMES = (
    "audio_filepath",
    "audio",
    "wav",
    "path",
    "audio_path",
    "wav_path",
    "wav_filename",
    "audio_file",
    "file_name",
    "filename",
    "file_path",
    "filepath",
    "file",
    "features",
)
TEXT_NAMES = (
    "text",
    "sentence",
    "transcript",
    "transcription",
    "txt",
    "tgt_text",
    "wrd",
    "words",
    "normalized_text",
)
TEXT_FILE_NAMES = ("text_filepath", "text_path", "transcript_path", "transcript_filepath", "txt_path")
SPEAKER_NAMES = ("speaker", "speaker_id", "spk_id", "spk", "speaker_name", "client_id")
KNOWN_NAMES = frozenset([*AUDIO_NAMES, *TEXT_NAMES, *SPEAKER_NAMES, *TABLE_KEYS])

# The field that each of Kaldi's files of labels stands for.
KALDI_LABELS = {"text": "text", "utt2spk": "speaker", "utt2lang": "language", "utt2category": "category"}

# The field that each of fairseq's files of targets stands for, by suffix.
FAIRSEQ_TARGETS = {"wrd": "text", "ltr": "letters", "phn": "phones", "km": "units"}
