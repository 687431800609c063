"""A character tokenizer and collater."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streambatch.arrays import Ints

Text = str | Sequence[str]  # Several texts of one example are joined by spaces.


def _joined(text: Text | None) -> str:
    return text if isinstance(text, str) else " ".join(text or ())


class TokenCollater:
    """Ids are pad, unk, then bos and eos if enabled, then the characters of `texts` by code point.

    It is also a tokenizer for `sb.Tokens`.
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
        self.add_bos, self.add_eos = bool(add_bos), bool(add_eos)
        letters = sorted({letter for text in texts for letter in _joined(text)})
        self._specials = [pad_symbol, unk_symbol, *[bos_symbol] * self.add_bos, *[eos_symbol] * self.add_eos]
        self.idx2token = [*self._specials, *letters]
        self.token2idx = {token: number for number, token in enumerate(self.idx2token)}
        self._ids = np.ones(
            ord(letters[-1]) + 2 if letters else 1, np.int64
        )  # By code point. The last is for all higher.
        self._ids[list(map(ord, letters))] = np.arange(len(self._specials), len(self.idx2token))

    def __len__(self) -> int:
        return len(self.idx2token)

    def _letters(self, text: str) -> Ints:
        return np.asarray(
            self._ids.take(np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32), mode="clip")
        )

    def encode(self, text: Text) -> list[int]:
        return [*[2] * self.add_bos, *self._letters(_joined(text)).tolist(), *[len(self._specials) - 1] * self.add_eos]

    def __call__(self, texts: Iterable[Text]) -> tuple[Tensor, Tensor]:
        """int64 (B, T), and int32 lengths that count bos and eos."""
        joined = [_joined(text) for text in texts]
        sizes = np.array([len(text) for text in joined], np.int32)
        lens = sizes + self.add_bos + self.add_eos
        out = np.zeros((len(joined), lens.max(initial=0)), np.int64)
        body = out[:, int(self.add_bos) :]
        body[np.arange(body.shape[1]) < sizes[:, None]] = self._letters("".join(joined))
        out[:, : int(self.add_bos)] = 2
        if self.add_eos:
            out[np.arange(len(out)), lens - 1] = len(self._specials) - 1
        return torch.from_numpy(out), torch.from_numpy(lens)

    def inverse(self, tokens: Any, tokens_lens: Any) -> list[str]:
        """The texts again, without padding, bos and eos."""
        rows = zip(torch.as_tensor(tokens).tolist(), torch.as_tensor(tokens_lens).tolist(), strict=True)
        return [
            "".join([self.idx2token[token] for token in row[self.add_bos : length - self.add_eos]])
            for row, length in rows
        ]
