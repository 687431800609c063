"""Where the audio lies in each kind of file, and where it ends. Nothing here decodes."""
