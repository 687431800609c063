"""The Trainer's methods that a BatchDataset needs otherwise. It overrides and calls public ones only."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from accelerate.utils import gather_object
from transformers import DataCollatorWithPadding, Trainer, default_data_collator
from transformers.trainer_utils import EvalLoopOutput, get_last_checkpoint

from streambatch.collate.arrays import IGNORE_INDEX
from streambatch.errors import OptionError
from streambatch.loading.dataset import BatchDataset
from streambatch.loading.indexed import IndexedSupply
from streambatch.toolkits.transformers.checks import check_evaluation, check_training
from streambatch.toolkits.transformers.evaluation import Evaluation
from streambatch.toolkits.transformers.inputs import (
    Collater,
    Enveloping,
    InputsLoader,
    ModelInputs,
    Selector,
)
from streambatch.toolkits.transformers.results import Gathered, Predictions
from streambatch.toolkits.transformers.resume import Checkpoint, Counters, StreambatchPosition, TrainLoader

L = TypeVar("L", bound=InputsLoader)

_LABELS = ("labels", "shift_labels")  # What the Trainer counts.


@contextlib.contextmanager
def _overridden(owner: object, **values: object) -> Iterator[None]:
    """Sets attributes for a while. On a trainer this reaches a method even if a subclass has its own."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(before)


def _is_repeated(inputs: object) -> bool:
    return isinstance(inputs, ModelInputs) and inputs.repeated


def _unlabelled(inputs: Mapping[str, Any]) -> dict[str, Any]:
    labels = [name for name in _LABELS if isinstance(inputs.get(name), torch.Tensor)]
    return {**inputs, **{name: torch.full(inputs[name].shape, IGNORE_INDEX) for name in labels}}


def _weightless(compute_loss: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda *arguments, **options: 0 * compute_loss(*arguments, **options)


class TrainerMixin(Trainer):  # type: ignore[misc]
    """Lets a Trainer take `BatchDataset`s: `class SpeechTrainer(TrainerMixin, Seq2SeqTrainer)`.

    Checkpoints hold the position in the data, and evaluation counts each example once on any number of ranks. The
    model gets the entries that its `forward` names, and an `attention_mask`. A `data_collator` replaces that choice:
    it takes a whole `Batch`, and returns the model's arguments. Other datasets are served as usual.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._checkpoint: Checkpoint | None = None
        self._examples_trained: int | None = None  # On this rank, in the present call of `train`.
        self._eval_loaders: dict[str | None, InputsLoader] = {}
        self._evaluated: Gathered | None = None
        # In front, so that the others see the epoch that it corrects.
        self.callback_handler.callbacks.insert(0, StreambatchPosition())
        planned = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        for dataset in planned:
            if isinstance(dataset, BatchDataset):
                check_evaluation(self, dataset)  # Now, and not after hours of training.

    def _collater(self) -> Collater:
        collater: Collater = self.data_collator
        origin = getattr(collater, "__module__", "")
        is_default = collater is default_data_collator or isinstance(collater, DataCollatorWithPadding)
        if is_default:
            return self._selector()
        if origin.startswith("transformers."):
            raise OptionError(
                f"The data_collator {type(collater).__name__} takes a list of examples, but a BatchDataset gives "
                "padded batches. Leave it out, or give a function from a batch to the model's arguments."
            )
        return collater

    def _bare_model(self) -> Any:
        """Without wrappers and adapters, whose `forward` takes anything."""
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    def _selector(self) -> Selector:
        model = self._bare_model()
        parameters = frozenset(inspect.signature(model.forward).parameters)
        extractor = getattr(self.processing_class, "feature_extractor", self.processing_class)
        # Some checkpoints, such as wav2vec2-base, were trained with no mask and do worse with one.
        wants_mask = getattr(extractor, "return_attention_mask", True)
        return Selector(
            names=parameters | set(self.label_names) if self.args.remove_unused_columns else None,
            labels=list(self.label_names),
            main_input=getattr(model, "main_input_name", None),
            makes_mask=wants_mask and "attention_mask" in parameters,
        )

    def _loader(self, kind: type[L], dataset: BatchDataset) -> L:
        args = self.args
        options: dict[str, Any] = {}
        if args.dataloader_persistent_workers:  # Else the loader decides, since some streams need them.
            options["persistent_workers"] = True
        return kind(
            dataset,
            collate_fn=Enveloping(self._collater()),
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            in_order=args.dataloader_in_order,
            drop_last=args.dataloader_drop_last,
            # With the global generator, starting a pass would change the dropout of a resumed run.
            generator=torch.Generator().manual_seed(args.seed + args.process_index),
            **options,
        )

    def get_train_dataloader(self) -> Any:
        """An `sb.Loader` of `ModelInputs`, which Accelerate does not split again."""
        if not isinstance(self.train_dataset, BatchDataset):
            return super().get_train_dataloader()
        check_training(self, self.train_dataset)
        return self._loader(TrainLoader, self.train_dataset)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """As for training. `eval_dataset` may be the name of one in the Trainer's dict."""
        name = eval_dataset if isinstance(eval_dataset, str) else None
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if name is not None:
            dataset = self.eval_dataset[name]
        if not isinstance(dataset, BatchDataset):
            return super().get_eval_dataloader(eval_dataset)
        loader = self._eval_loaders.get(name)
        if loader is None or loader.dataset is not dataset:
            loader = self.get_test_dataloader(dataset)
        if loader.persistent_workers:
            self._eval_loaders[name] = loader
        return loader

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """As for training."""
        if not isinstance(test_dataset, BatchDataset):
            return super().get_test_dataloader(test_dataset)
        check_evaluation(self, test_dataset)
        return self._loader(InputsLoader, test_dataset)

    def num_examples(self, dataloader: Any) -> int:
        """The examples of an indexed corpus, where the Trainer would count its batches."""
        if isinstance(dataloader, InputsLoader) and isinstance(supply := dataloader.dataset._supply, IndexedSupply):
            return len(supply.corpus)
        return int(super().num_examples(dataloader))

    def train(self, resume_from_checkpoint: str | bool | None = None, *arguments: Any, **options: Any) -> Any:
        """As the Trainer's. A checkpoint goes on with the next batch, also on other ranks, workers or limits."""
        if not isinstance(self.train_dataset, BatchDataset):
            return super().train(resume_from_checkpoint, *arguments, **options)
        folder = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        checkpoint = Checkpoint(folder, may_restart=self.args.ignore_data_skip) if folder else None
        skipping = {"ignore_data_skip": True} if checkpoint else {}
        with _overridden(self, _checkpoint=checkpoint, _examples_trained=0), _overridden(self.args, **skipping):
            return super().train(resume_from_checkpoint, *arguments, **options)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """The Trainer's counters, which on resume are fitted to what the data has left."""
        counters = Counters(*super().set_initial_training_values(args, dataloader))
        if self._checkpoint is None:
            return counters
        if not isinstance(dataloader, TrainLoader):
            raise OptionError("Only TrainerMixin's own loader can be resumed. Do not replace get_train_dataloader.")
        return self._checkpoint.resume(dataloader, counters, args)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> tuple[list[Any], Any]:
        """The batches of one update, and their labels on all ranks, less those of repeated batches."""
        batches: list[Any] = []

        def counted() -> Iterator[Any]:
            for inputs in epoch_iterator:
                batches.append(inputs)
                yield _unlabelled(inputs) if _is_repeated(inputs) else inputs

        _, labels = super().get_batch_samples(counted(), num_batches, device)
        if self._examples_trained is None:
            return batches, labels
        own = [inputs for inputs in batches if isinstance(inputs, ModelInputs) and not inputs.repeated]
        self._examples_trained += sum(len(inputs.examples) for inputs in own)
        # An update of only repeated batches must not divide by 0.
        return batches, labels.clamp(min=1) if isinstance(labels, torch.Tensor) else labels

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        """A repeated batch is run, since the other ranks wait for its gradients, but these are 0."""
        weightless = {"compute_loss": _weightless(self.compute_loss)} if _is_repeated(inputs) else {}
        with _overridden(self, **weightless):
            return super().training_step(model, inputs, *arguments, **options)

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        """Corrects `train_samples_per_second`, for which the Trainer assumes batches of one size."""
        if self._examples_trained is not None and "train_samples_per_second" in logs:
            examples = sum(gather_object([self._examples_trained]))
            logs["train_samples_per_second"] = round(examples / max(logs["train_runtime"], 1e-4), 3)
        super().log(logs, *arguments, **options)

    def weigh_loss(self, loss: float, inputs: ModelInputs) -> tuple[float, float]:
        """A batch's loss as a sum, and how many things it sums over. `eval_loss` is the ratio of their totals.

        Those things are the labels other than -100, as the Trainer counts them. With CTC, or no `labels`, they are the
        examples. Override this if your loss is a mean over something else.
        """
        examples = len(inputs.examples)
        model = self._bare_model()
        if any(kind.__name__.endswith("ForCTC") for kind in type(model).__mro__):
            is_sum = getattr(model.config, "ctc_loss_reduction", "mean") == "sum"
            return loss if is_sum else loss * examples, examples
        # Only for such a model does the Trainer count, and only it knows whether the first label is scored.
        with _overridden(self, model_accepts_loss_kwargs=True):
            _, labels = super().get_batch_samples(iter([inputs]), 1, self.args.device)
        count = examples if labels is None else float(labels)
        return loss * count, count

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """The Trainer's loop prepares the model and calls the callbacks, and an `Evaluation` does the gathering."""
        arguments = (dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        if not isinstance(dataloader, InputsLoader):
            return super().evaluation_loop(*arguments)
        dataloader.set_epoch(0)  # Every evaluation draws the same.
        evaluation = Evaluation(self, dataloader.dataset, is_prediction=description == "Prediction")
        with (
            _overridden(self, prediction_step=evaluation.step),
            # Each of these would have the Trainer gather in a step that other ranks may not take.
            _overridden(self.args, average_tokens_across_devices=False, include_for_metrics=[]),
        ):
            own = super().evaluation_loop(*arguments)
        gathered, found = evaluation.finish()
        prefix = f"{metric_key_prefix}_"
        metrics = {prefix + name.removeprefix(prefix): value for name, value in found.items()}
        if (loss := evaluation.loss()) is not None:
            metrics[f"{prefix}loss"] = loss
        self._evaluated = Gathered(gathered.keys, gathered.starts, {})
        rows = gathered.rows
        return EvalLoopOutput(rows["predictions"], rows["label_ids"], metrics | own.metrics, evaluation.examples)

    def predict(self, test_dataset: Any, *arguments: Any, **options: Any) -> Any:
        """`Predictions`, with one row for each example, in stored order, on every rank."""
        output = super().predict(test_dataset, *arguments, **options)
        if not isinstance(test_dataset, BatchDataset) or self._evaluated is None:
            return output
        predictions = Predictions(*output)
        predictions.keys = self._evaluated.keys
        predictions.starts = self._evaluated.starts
        return predictions
