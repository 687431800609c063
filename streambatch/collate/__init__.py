"""Padding, and the stand-alone collaters that are built on it."""

from streambatch.collate.arrays import (
    collate_audio,
    collate_custom_field,
    collate_features,
    collate_images,
    collate_matrices,
    collate_multi_channel_features,
    collate_vectors,
    collate_video,
)
from streambatch.collate.characters import TokenCollater

__all__ = [
    "TokenCollater",
    "collate_audio",
    "collate_custom_field",
    "collate_features",
    "collate_images",
    "collate_matrices",
    "collate_multi_channel_features",
    "collate_vectors",
    "collate_video",
]
