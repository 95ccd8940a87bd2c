"""One node's side of the protocol. It has no threads and never sleeps, so it can be simulated."""

import logging
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from resil.launch._rendezvous import messages
from resil.launch._rendezvous.leader import Chair
from resil.launch._rendezvous.messages import Card, Charter, InvalidMessageError, Member, Order
from resil.launch._rendezvous.store import Board, StoreError
from resil.launch._spec.options import LaunchOptions

_log = logging.getLogger("resil.launch")

Roster = tuple[Member, ...]


class Delegate:
    """Any call may raise StoreError; `tick` then catches up.

    The node may run workers until `lease_until`. The others take it for lost only later. Once a
    lease has run out, it stays so, and the node must come back under a new name.
    """

    def __init__(
        self,
        board: Board,
        options: LaunchOptions,
        card: Card,
        clock: Callable[[], float],
        on_order: Callable[[Order, Roster], None],
    ) -> None:
        assert options.rendezvous
        self._board = board
        self._options = options
        self._lease_s = options.rendezvous.lease_s
        self._clock = clock
        self._on_order = on_order
        self._card = card
        self._posted: tuple[str, Card] | None = None
        self._roster_in = 0
        self._former_name: str | None = None
        self.order: Order
        self.roster: Roster = ()
        self.chair: Chair | None = None
        self.lease_until: float | None = None  # None before this name's first beat
        self.contact_at = clock()

    @property
    def node(self) -> str:
        return self._card.node

    def enter(self, charter: Charter, may_begin: bool = True) -> None:
        """Join the job that the store holds, or begin one. Raises UsageError if we do not match."""
        self.lease_until = None
        self._beat()
        while not hasattr(self, "order"):
            first = Order(number=self._board.newest() + 1, chair=self.node, charter=charter)
            if first.number == 1:
                if not may_begin:
                    raise StoreError("its host has not begun this job")
                self._publish(first)
                continue
            text = self._read(first.number - 1)
            try:
                order = messages.decode(text, Order)
            except InvalidMessageError:
                messages.check_shape(text, charter.shape)  # another release may have written it
                raise
            if order.phase == "end":
                self._publish(first)
            elif order.charter.shape != charter.shape and self._is_abandoned(order):
                self._publish(replace(first, round=order.round + 1))  # a spare may be following
            else:
                messages.check_shape(text, charter.shape)
                self._adopt(order)
        self._post()

    def say(self, card: Card) -> None:
        earlier, self._card = self._card, card
        if card.node != earlier.node:
            self._former_name, self.lease_until, self.chair = earlier.node, None, None
            self.tick()
        elif not self._lapsed():
            self._post()

    def follow(self, text: str) -> None:
        order = messages.decode(text, Order)
        if order.number > self.order.number and self.order.phase != "end":
            if order.charter != self.order.charter:
                messages.check_shape(text, self.order.charter.shape)
            self._adopt(order)
            self._post()

    def hear(self, inbox: str, texts: Iterable[str]) -> None:
        if self.chair and self.chair.node == inbox:
            for text in texts:
                try:
                    self.chair.hear(messages.decode(text, Card))
                except InvalidMessageError as error:
                    _log.warning("ignored: %s", error)

    def preside(self) -> None:
        while self.chair and not self._lapsed() and (order := self.chair.propose(self._clock())):
            if not self._publish(order):
                return  # we have lost the chair, and will read to whom

    def tick(self) -> None:
        """Call once in each heartbeat's interval."""
        if self._former_name:
            self._board.leave(self._former_name)
            self._former_name = None
        if self._lapsed():
            return
        self._beat()
        self._post()
        if self.chair:
            self.chair.lose(self._board.silent(self.chair.watched()))
        elif self.order.phase != "end" and self._board.silent([self.order.chair]):
            changes = {"roster": (), "say": "", "diagnosis": None}
            number = self.order.number + 1
            self._publish(replace(self.order, number=number, chair=self._card.node, **changes))
            self._post()

    def ping(self) -> None:
        self._board.newest()

    def leave(self) -> None:
        self._board.leave(self._card.node)

    def still_here(self) -> set[str]:
        """The other nodes that have yet to read how the job ended."""
        others = set(self.order.present) - {self._card.node}
        return others - set(self._board.silent(others))

    def _lapsed(self) -> bool:
        return self.lease_until is not None and self._clock() >= self.lease_until

    def _beat(self) -> None:
        sent_at = self._clock()
        self._board.beat(self._card.node)
        self.contact_at = self._clock()
        if not self._lapsed():
            self.lease_until = sent_at + self._lease_s

    def _post(self) -> None:
        state = self.order.chair, self._card
        if state != self._posted and self.order.phase != "end" and self.lease_until is not None:
            self._board.post(self.order.chair, self._card.node, messages.encode(self._card))
            self._posted = state

    def _publish(self, order: Order) -> bool:
        if published := self._board.publish(order.number, messages.encode(order)):
            self._adopt(order)
        return published

    def _read(self, number: int) -> str:
        if (text := self._board.read(number)) is None:
            raise StoreError(f"order {number} is missing from the store")
        return text

    def _roster_of(self, order: Order) -> Roster:
        if order.roster_in == self._roster_in:
            return self.roster
        if order.roster_in in (0, order.number):
            return order.roster
        return messages.decode(self._read(order.roster_in), Order).roster

    def _is_abandoned(self, order: Order) -> bool:
        nodes = {order.chair, *(member.node for member in self._roster_of(order))}
        return len(self._board.silent(nodes)) == len(nodes)

    def _adopt(self, order: Order) -> None:
        self.roster, self._roster_in = self._roster_of(order), order.roster_in
        self.order = order
        if order.chair != self._card.node:
            self.chair = None
        else:
            self.chair = self.chair or Chair(order.chair, self._options)
            self.chair.hear(self._card)
            self.chair.adopt(order, self.roster, self._clock())
        self._on_order(order, self.roster)
