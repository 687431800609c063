"""A character tokenizer and collater."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from streambatch.arrays import Ints

Text = str | Sequence[str]  # Several texts of one example are joined by spaces.

_PAD = 0
_UNKNOWN = 1


def _joined(text: Text | None) -> str:
    return text if isinstance(text, str) else " ".join(text or ())


class TokenCollater:
    """Ids are pad, unk, then bos and eos if enabled, then the characters by code point.

    It is also a tokenizer for `sb.Tokens`.

    Args:
        texts: They hold the characters that get ids. Any other becomes unk.
        add_eos: Whether each text ends with eos.
        add_bos: Whether each text starts with bos.
        pad_symbol: What `idx2token` calls pad.
        bos_symbol: What it calls bos.
        eos_symbol: What it calls eos.
        unk_symbol: What it calls unk.
    """

    def __init__(
        self,
        texts: Iterable[Text],
        add_eos: bool = True,
        add_bos: bool = True,
        pad_symbol: str = "<pad>",
        bos_symbol: str = "<bos>",
        eos_symbol: str = "<eos>",
        unk_symbol: str = "<unk>",
    ) -> None:
        self.add_bos = bool(add_bos)
        self.add_eos = bool(add_eos)
        specials = [pad_symbol, unk_symbol]
        self._before: list[int] = []  # The ids around each text.
        self._after: list[int] = []
        if add_bos:
            self._before.append(len(specials))
            specials.append(bos_symbol)
        if add_eos:
            self._after.append(len(specials))
            specials.append(eos_symbol)
        letters = sorted({letter for text in texts for letter in _joined(text)})
        self.idx2token = specials + letters
        self.token2idx = {token: number for number, token in enumerate(self.idx2token)}
        points = [ord(letter) for letter in letters]
        self._ids = np.full(max(points, default=0) + 2, _UNKNOWN, np.int64)  # By code point; the last for all higher.
        self._ids[points] = np.arange(len(specials), len(self.idx2token))

    def __len__(self) -> int:
        return len(self.idx2token)

    def _letter_ids(self, text: str) -> Ints:
        points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
        return np.asarray(self._ids.take(points, mode="clip"))

    def encode(self, text: Text) -> list[int]:
        return [*self._before, *self._letter_ids(_joined(text)).tolist(), *self._after]

    def __call__(self, texts: Iterable[Text]) -> tuple[Tensor, Tensor]:
        """int64 (B, T), and int32 lengths that count bos and eos."""
        joined = [_joined(text) for text in texts]
        letters = np.array([len(text) for text in joined], np.int32)
        lens = letters + len(self._before) + len(self._after)
        tokens = np.full((len(joined), lens.max(initial=0)), _PAD, np.int64)
        body = tokens[:, len(self._before) :]
        body[np.arange(body.shape[1]) < letters[:, None]] = self._letter_ids("".join(joined))
        if self.add_bos:
            tokens[:, :1] = self._before[0]
        if self.add_eos:
            tokens[np.arange(len(tokens)), lens - 1] = self._after[0]
        return torch.from_numpy(tokens), torch.from_numpy(lens)

    def inverse(self, tokens: Tensor | ArrayLike, tokens_lens: Tensor | ArrayLike) -> list[str]:
        """The texts again, without padding, bos and eos."""
        rows = torch.as_tensor(tokens).tolist()
        lens = torch.as_tensor(tokens_lens).tolist()
        texts = []
        for row, length in zip(rows, lens, strict=True):
            body = row[len(self._before) : length - len(self._after)]
            texts.append("".join([self.idx2token[token] for token in body]))
        return texts
