"""Keeps the loader's position in the Trainer's checkpoints, and the Trainer's counters in step with it."""

import logging
import math
from pathlib import Path
from typing import Any, NamedTuple

from transformers import TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import has_length

from streambatch.errors import OptionError
from streambatch.toolkits.transformers.inputs import InputsLoader

log = logging.getLogger("streambatch")


class TrainLoader(InputsLoader):
    """The Trainer derives its epoch from its step, which is wrong once the length of an epoch has changed."""

    epochs_ahead = 0  # How far the true epoch is ahead of the Trainer's.
    _chosen = 0

    def set_epoch(self, epoch: int) -> None:
        """Takes an epoch as the Trainer counts them."""
        self._chosen = epoch
        super().set_epoch(epoch + self.epochs_ahead)

    def leave_epoch(self) -> None:
        """Skips what is left of the epoch that the Trainer chose last."""
        self.set_epoch(self._chosen + 1)


class StreambatchPosition(TrainerCallback):  # type: ignore[misc]
    """Notes the position in the Trainer's state, so both are saved in one file.

    It holds nothing, since `restore_callback_states_from_checkpoint` makes each callback anew.
    """

    def _note(self, state: Any, loader: object) -> None:
        if isinstance(loader, TrainLoader):
            state.stateful_callbacks[type(self).__name__] = {"loader": loader.state_dict()}

    def _correct_epoch(self, state: Any, loader: object) -> None:
        if isinstance(loader, TrainLoader):
            position = state.stateful_callbacks[type(self).__name__]["loader"]
            state.epoch = position["epoch"] + (position["step"] / len(loader) if has_length(loader) else 0)

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: object, **_: Any) -> None:
        self._note(state, train_dataloader)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, train_dataloader: object, **_: Any) -> None:
        """Before this, the loader is ahead of the weights. Some callbacks save as early as `on_step_end`."""
        self._note(state, train_dataloader)

    def on_step_end(self, args: Any, state: Any, control: Any, train_dataloader: object, **_: Any) -> None:
        self._correct_epoch(state, train_dataloader)

    def on_epoch_end(self, args: Any, state: Any, control: Any, train_dataloader: object, **_: Any) -> None:
        """A callback may have cut the epoch short, and a stream shows only now that it has ended."""
        is_over = control.should_epoch_stop or not control.should_training_stop
        if is_over and isinstance(train_dataloader, TrainLoader):
            train_dataloader.leave_epoch()
            self._note(state, train_dataloader)
            self._correct_epoch(state, train_dataloader)


class Counters(NamedTuple):
    """What `Trainer.set_initial_training_values` gives."""

    epochs: int
    updates_per_epoch: int
    examples: int
    samples: float
    batch_size: int
    steps_in_epoch: int
    max_steps: int


class Checkpoint:
    """What a Trainer's checkpoint says about the data. With `may_restart`, its position need not be usable."""

    def __init__(self, folder: str, *, may_restart: bool) -> None:
        self._folder = folder
        self._may_restart = may_restart
        self._state = TrainerState.load_from_json(str(Path(folder, TRAINER_STATE_NAME)))

    def _position(self) -> dict[str, Any]:
        saved = self._state.stateful_callbacks.get(StreambatchPosition.__name__)
        if saved is None:
            raise OptionError("It has no position in the data, since TrainerMixin did not write it.")
        return dict(saved["loader"])

    def _load_into(self, loader: TrainLoader) -> None:
        try:
            position = self._position()
            loader.load_state_dict(position)
        except OptionError as error:
            epoch = int(self._state.epoch or 0)
            if not self._may_restart:
                raise OptionError(
                    f"The data cannot go on from {self._folder}. {error} "
                    f"In the Trainer, ignore_data_skip=True starts epoch {epoch} afresh."
                ) from error
            log.warning("Epoch %d starts afresh, as the data cannot go on from %s. %s", epoch, self._folder, error)
            loader.set_epoch(epoch)
            return
        if has_length(loader) and position["step"] >= len(loader):  # An empty pass would end the training.
            loader.set_epoch(position["epoch"] + 1)

    def resume(self, loader: TrainLoader, fresh: Counters, args: Any) -> Counters:
        """Moves the loader here, and gives counters under which the Trainer runs just what is left.

        The Trainer must skip no batch. It then begins each epoch at step 0, and ends it when the loader does.
        """
        self._load_into(loader)
        done = self._state.global_step
        accumulation = args.gradient_accumulation_steps
        usual = fresh.updates_per_epoch
        if not has_length(loader):
            loader.epochs_ahead = loader.epoch - done // usual
            return fresh if done < fresh.max_steps else fresh._replace(epochs=0)
        first = math.ceil((len(loader) - loader.state_dict()["step"]) / accumulation)
        max_steps = fresh.max_steps
        if args.max_steps <= 0:  # Earlier epochs may have had other lengths.
            max_steps += done + first - (loader.epoch + 1) * usual
        most = max(usual, first)
        trainers_epoch = done // most
        loader.epochs_ahead = loader.epoch - trainers_epoch
        left = max_steps - done
        epochs_left = 1 + math.ceil(max(left - first, 0) / usual) if left > 0 else 0
        return fresh._replace(
            epochs=trainers_epoch + epochs_left,
            updates_per_epoch=most,
            steps_in_epoch=most * accumulation,
            max_steps=max(max_steps, done),
        )
