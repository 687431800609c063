"""The files of a Kaldi or ESPnet data folder."""
