"""Links: how to get a value that lies outside its manifest. A kind that indexes may hold is named in saving.py."""
