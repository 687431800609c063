"""The examples that a window's rows read: their own, their partners, or the clips of a transform."""

from collections.abc import Iterable

import numpy as np

from streambatch.arrays import Ints
from streambatch.corpus.corpus import Corpus
from streambatch.corpus.originals import originals
from streambatch.read.failures import Failures


class Party:
    """Some fields of one example for each row. A row has the place of that among the distinct examples."""

    def __init__(self, corpus: Corpus, example: Ints, names: Iterable[str], *, is_own: bool = False) -> None:
        self._corpus = corpus
        self.is_own = is_own
        self.examples, self.place = np.unique(example, return_inverse=True)
        self.values = {name: corpus.values(name, self.examples) for name in names}
        # Reading only text from afar needs no request, and verifying it would take one for each example.
        has_payload = any(values.has_payload for values in self.values.values())
        picks = (pick for values in self.values.values() for pick in values.picks)
        self.originals = originals(picks, len(self.examples), remote_too=has_payload)

    def describe(self, row: int) -> str:
        return f"its partner, {self._corpus.describe(int(self.examples[self.place[row]]))}"

    def blaming(self, failures: Failures) -> Failures:
        """The same failures, whose messages say if it is not the row's own example that is at fault."""
        return failures if self.is_own else failures.blaming(self.describe)
