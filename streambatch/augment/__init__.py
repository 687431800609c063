"""Transforms: speed, volume, noise, SpecAugment and normalisation."""
