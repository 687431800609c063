"""All of a first batch's code that needs no torch. A script pays for it where it imports, not in its first epoch."""

# ruff: noqa: F401
from numpy import ma  # np.unique would import it.

from streambatch.corpus import corpus, members, originals, planning
from streambatch.formats import dicts, memory, tables, writing, yamlfiles
from streambatch.loading import book, config, figures, fingerprint
from streambatch.plan import schedule, shares
from streambatch.read import copying, deriving, draft, exiting, segments, wishes
