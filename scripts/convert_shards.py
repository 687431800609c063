"""Converts a corpus into indexed shards. It is `streambatch convert`, and takes the same arguments."""

import sys

from streambatch.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["convert", *sys.argv[1:]]))
