"""One evaluation, in which ranks may have batches of any size and number."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from transformers import EvalPrediction
from transformers.trainer_pt_utils import nested_numpify
from transformers.trainer_utils import denumpify_detensorize

from streambatch.arrays import AnyArray
from streambatch.errors import OptionError
from streambatch.loading.dataset import BatchDataset
from streambatch.loading.indexed import IndexedSupply
from streambatch.toolkits.transformers.inputs import ModelInputs
from streambatch.toolkits.transformers.results import Gathered, Result, concatenated, listed, mapped

_ENDED = "ended"


def _array(tensor: torch.Tensor) -> AnyArray:
    """A copy, since a view would keep its batch's memory from being used again."""
    return np.array(nested_numpify(tensor.detach()))


def _prediction(gathered: Gathered, rows: Mapping[str, Any]) -> Any:
    prediction = EvalPrediction(**rows)
    prediction.keys = gathered.keys
    prediction.starts = gathered.starts
    return prediction


class Evaluation:
    """Stands in for `prediction_step`, and keeps the outputs from the Trainer, which could not gather them."""

    def __init__(self, trainer: Any, dataset: BatchDataset, *, is_prediction: bool) -> None:
        args = trainer.args
        self._trainer = trainer
        self._dataset = dataset
        self._predict: Callable[..., Any] = trainer.prediction_step
        self._included = list(args.include_for_metrics)
        self._by_batch = bool(args.batch_eval_metrics)
        self._keeps_rows = is_prediction or not self._by_batch
        self._results: list[Result] = []
        self._waiting: Sequence[Result] = ()  # A step is scored once it is known whether it is the last.
        self._losses: list[tuple[float, float]] = []
        self.examples = 0

    def step(self, model: Any, inputs: ModelInputs, *arguments: Any, **options: Any) -> tuple[None, None, None]:
        """A repeated batch is run too, since ranks that share the model's weights wait for each other."""
        loss, logits, labels = self._predict(model, inputs.copy(), *arguments, **options)
        self._exchange(None if inputs.repeated else self._result(inputs, loss, logits, labels))
        return None, None, None

    def _result(self, inputs: ModelInputs, loss: torch.Tensor | None, logits: Any, labels: Any) -> Result:
        trainer = self._trainer
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        rows = {"predictions": logits, "label_ids": labels}
        if logits is not None and "inputs" in self._included:
            rows["inputs"] = self._for_metrics(inputs)
        if logits is not None and loss is not None and "loss" in self._included:
            rows["losses"] = loss.repeat(len(inputs.examples))
        total, count = (None, 0) if loss is None else trainer.weigh_loss(float(loss), inputs)
        return Result(
            keys=inputs.examples, starts=inputs.starts, loss_sum=total, loss_count=count, rows=mapped(_array, rows)
        )

    def _for_metrics(self, inputs: ModelInputs) -> Any:
        if self._by_batch:
            return {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
        return inputs[getattr(self._trainer.model, "main_input_name", "input_ids")]

    def _exchange(self, own: Result | str | None) -> bool:
        """Takes one step's results from all ranks, and says whether any of them goes on."""
        messages = gather_object([own])
        results = [message for message in messages if isinstance(message, Result)]
        for result in results:
            result.check()  # Only here do all ranks raise alike.
            self.examples += len(result.keys)
            if result.loss_sum is not None:
                self._losses.append((result.loss_sum, result.loss_count))
        if self._keeps_rows:
            self._results += results
        if self._by_batch and results:
            self._score_waiting(is_last=False)
            self._waiting = results
        return any(message != _ENDED for message in messages)

    def _can_score(self, rows: Mapping[str, Any]) -> bool:
        has_both = rows["predictions"] is not None and rows["label_ids"] is not None
        return has_both and self._trainer.compute_metrics is not None

    def _score_waiting(self, *, is_last: bool) -> Any:
        if not self._waiting or not self._can_score(self._waiting[0].rows):
            return {}
        gathered = concatenated(self._waiting)
        rows = mapped(lambda array: torch.from_numpy(array).to(self._trainer.args.device), gathered.rows)
        return self._trainer.compute_metrics(_prediction(gathered, rows), compute_result=is_last)

    def _gathered(self) -> Gathered:
        if not self._results:
            return Gathered([], [], {"predictions": None, "label_ids": None})
        if not self._trainer.args.eval_do_concat_batches:
            return listed(self._results)
        has_order = (
            isinstance(self._dataset._supply, IndexedSupply) and self._results[0].rows["predictions"] is not None
        )
        return concatenated(self._results, self._dataset.table["key"].tolist() if has_order else ())

    def finish(self) -> tuple[Gathered, dict[str, Any]]:
        """All rows, and the metrics. Both are the same on every rank."""
        while self._exchange(_ENDED):  # Other ranks may have more steps.
            pass
        if not self.examples:
            raise OptionError("The dataset gave no example to evaluate. If it reads a generator, pass its function.")
        gathered = self._gathered()
        metrics = {}
        if self._by_batch:
            metrics = self._score_waiting(is_last=True)
        elif self._can_score(gathered.rows):
            metrics = self._trainer.compute_metrics(_prediction(gathered, gathered.rows))
        return gathered, dict(denumpify_detensorize(metrics or {}))

    def loss(self) -> float | None:
        """The mean over all ranks. A batch with nothing to score has no weight, and no say."""
        if not self._losses:
            return None
        count = sum(count for _, count in self._losses)
        return sum(total for total, count in self._losses if count) / count if count else math.nan
