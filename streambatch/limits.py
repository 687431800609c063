"""Rules for a dataset's `limits=[...]`. All are hard caps, and a plain function of the longest lengths is one too."""

from streambatch.plan.limits import Bins, Buckets, Duration, Folded, Padding, TotalFrames

__all__ = ["Bins", "Buckets", "Duration", "Folded", "Padding", "TotalFrames"]
