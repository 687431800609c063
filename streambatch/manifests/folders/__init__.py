"""Folders of clips with no manifest: which files are clips, of which split, with which labels."""
