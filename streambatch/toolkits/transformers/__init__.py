"""Training, resume and exact evaluation in the Hugging Face Trainer."""

from streambatch.errors import need

need("accelerate", "transformers")
need("transformers", "transformers")

from streambatch.toolkits.transformers.inputs import ModelInputs  # noqa: E402
from streambatch.toolkits.transformers.results import Predictions  # noqa: E402
from streambatch.toolkits.transformers.trainer import TrainerMixin  # noqa: E402

__all__ = ["ModelInputs", "Predictions", "TrainerMixin"]
