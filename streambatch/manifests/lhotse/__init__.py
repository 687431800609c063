"""What Lhotse's manifests mean. `readers/lhotse.py` puts the parts together."""
