"""Which epochs of a dataset have been served, and what reading left out of them.

A Loader has a position of its own. Any other reader, such as a plain DataLoader, only iterates over the dataset, in
workers that start at different times and end with the pass. The ledger tells those their epoch.
"""

import logging
from collections import Counter

from torch.utils.data import get_worker_info

from streambatch.loading.book import Book, Choice, Crew, Ticket
from streambatch.loading.config import Config
from streambatch.loading.shared import Shared
from streambatch.loading.supply import Worker

log = logging.getLogger("streambatch")

_KEPT_PASSES = 64


class Ledger:
    def __init__(self, config: Config) -> None:
        self._epochs_differ = config.epochs_differ
        self._alone = config.budget.world_size == 1
        self._book = Shared(Book())
        self._turns = 0  # The passes that this copy has begun in a worker.
        self.choice = Choice()

    def moves_on(self, *, chosen: bool) -> bool:
        """Whether each pass is a new epoch. Several ranks could disagree on that, since they leave loops apart."""
        return self._epochs_differ and self._alone and not chosen

    @property
    def epoch(self) -> int:
        return self._book.get().epoch

    def upcoming(self) -> tuple[int, bool]:
        """The epoch of the next pass, and whether that would repeat it."""
        return self._upcoming(self._book.get())

    def _upcoming(self, book: Book) -> tuple[int, bool]:
        if book.served and self.moves_on(chosen=book.choice > 0):
            return book.epoch + 1, False
        return book.epoch, book.served

    def choose(self, epoch: int) -> None:
        with self._book.edit() as book:
            book.choice += 1
            book.epoch = epoch
            book.served = False
            book.latest_is_look = True
            self.choice = Choice(book.choice, epoch)

    def issue(self, epoch: int, workers: int, *, repeats: bool) -> Ticket:
        """For a reader that knows its epoch."""
        with self._book.edit() as book:
            return book.issue(epoch, workers, book.choice, repeats=repeats)

    def begin(self, worker: Worker) -> Ticket:
        """The first worker of a pass settles its epoch, so the others get the same however late they come."""
        info = get_worker_info()
        turn = self._turns
        if info:
            self._turns += 1
        with self._book.edit() as book:
            if info is None:
                epoch, repeats = self._upcoming(book)
                return book.issue(epoch, 0, book.choice, repeats=repeats)
            seed = info.seed - info.id
            crew = book.crew_lacking(worker.number, seed, turn)
            if crew is None:
                crew = Crew(seed, turn, self._crew_ticket(book, worker, turn))
                book.crews = [*book.crews, crew][-_KEPT_PASSES:]
            crew.arrived.add(worker.number)
            return crew.ticket

    def _crew_ticket(self, book: Book, worker: Worker, turn: int) -> Ticket:
        if turn == 0 and self.choice.number != book.choice:  # That epoch was chosen after this worker was started.
            return book.issue(self.choice.epoch, worker.count, self.choice.number, repeats=False)
        epoch, repeats = self._upcoming(book)
        return book.issue(epoch, worker.count, book.choice, repeats=repeats)

    def went_on(self, ticket: Ticket) -> None:
        """The pass is more than a look."""
        with self._book.edit() as book:
            book.latest = ticket
            book.latest_is_look = False
            if ticket.choice == book.choice and ticket.epoch >= book.epoch:
                book.epoch = ticket.epoch
                book.served = True
            warns = ticket.repeats and self._epochs_differ and not book.warned
            if warns:
                book.warned = True
        if warns:
            log.warning(
                "Epoch %d is being served again, with the same batches. Call set_epoch before each pass.", ticket.epoch
            )

    def finished(self, ticket: Ticket) -> None:
        """The next pass is the next epoch."""
        with self._book.edit() as book:
            if ticket.choice == book.choice and ticket.epoch >= book.epoch:
                book.epoch = ticket.epoch + 1
                book.served = False

    def ended(self, ticket: Ticket, worker: Worker) -> None:
        """One worker has served its last batch."""
        with self._book.edit() as book:
            for crew in book.crews:
                if crew.ticket.number == ticket.number:
                    crew.ended.add(worker.number)
                    if len(crew.ended) < worker.count:
                        return
        self.went_on(ticket)
        if self.moves_on(chosen=ticket.choice > 0):
            self.finished(ticket)

    def resumed(self, ticket: Ticket) -> None:
        """A pass goes on from a saved state, so the next one follows that."""
        with self._book.edit() as book:
            book.latest = ticket
            if not book.choice:
                book.epoch = ticket.epoch
                book.served = True

    def report(self, ticket: Ticket, counts: Counter[str]) -> None:
        if not +counts:
            return
        with self._book.edit() as book:
            book.counts[ticket.number] = book.counts.pop(ticket.number, Counter()) + counts
            if len(book.counts) > _KEPT_PASSES:
                del book.counts[next(iter(book.counts))]

    def latest(self) -> Ticket | None:
        """The latest pass. A look counts only until there is another."""
        return self._book.get().latest

    def counts(self, ticket: Ticket) -> Counter[str]:
        return self._book.get().counts.get(ticket.number, Counter())
