"""The server's part in a round: sending the model down, and aggregating what comes back."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from torch import Tensor

from gradwire.comm.collectives import PerWorker
from gradwire.comm.group import Group
from gradwire.comm.host import Host
from gradwire.layout import Layout
from gradwire.rounds.accounting import Course
from gradwire.rounds.diagnostics import diagnose
from gradwire.rounds.settings import Settings
from gradwire.task.flat import FlatModel
from gradwire.timer import now
from gradwire.timing.record import Kind

T = TypeVar("T")


class Server:
    """Every process holds one. `group` has no workers, only the server's state, streams and log."""

    def __init__(self, host: Host, settings: Settings) -> None:
        self._host, self._settings = host, settings
        self.group, self.course = Group(host, {}), Course()

    def invite(self, workers: list[int], model: FlatModel) -> None:
        """Send the model to the workers that have not had it in this round."""
        course, downlink = self.course, self._settings.downlink
        new = [worker for worker in workers if worker not in course.invited]
        course.invited.update(new)
        if not new or self._settings.algorithm.decentralised:
            return
        with self._host.ledger.simulating():
            if downlink and downlink.of == "model":
                course.received = self._send_down(model.weights, model.layout, new)
            else:
                self.announce("model", "", new, model.weights.nbytes)

    def aggregate(self, group: Group, update: PerWorker[Tensor], layout: Layout) -> Tensor:
        """The aggregator's estimate of the mean update, with any attack, diagnostics and downlink."""
        settings, aggregator, downlink = self._settings, self._settings.aggregator, self._settings.downlink

        def aggregate(sent: PerWorker[Tensor]) -> Tensor:
            return self._charged(lambda: aggregator.aggregate(group.scope("aggregator"), sent, layout))

        with self._host.ledger.simulating():
            if settings.attack:
                update = settings.attack.corrupt(group.scope("attack"), update)
            diagnosed = settings.diagnostics and group.ids
            result = diagnose(group, update, layout, aggregate) if diagnosed else aggregate(update)
            if not isinstance(result, Tensor) or result.shape != (layout.size,):
                got = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
                raise TypeError(
                    f"{aggregator.plugin_name()} must return a vector of {layout.size} entries, not {got}"
                )
            if downlink and downlink.of == "update":
                return self._send_down(result, layout, group.ids)
            return result

    def announce(self, kind: Kind, label: str, workers: Iterable[int], nbytes: int) -> None:
        """Count a message as sent to each of these workers, once for all the processes."""
        self._host.ledger.announce(kind, label, () if self._host.transport.rank else workers, nbytes)

    def _send_down(self, vector: Tensor, layout: Layout, workers: Iterable[int]) -> Tensor:
        downlink, scope = self._settings.downlink, self.group.scope("downlink")
        assert downlink
        received, nbytes = self._charged(lambda: downlink.compress(scope, vector, layout))
        self.announce("downlink", "", workers, nbytes)
        return received

    def _charged(self, work: Callable[[], T]) -> T:
        """Charge a call to the server's aggregation, less the time that it spends simulating workers."""
        start = now() - self._host.ledger.simulating_seconds
        result = work()
        seconds = now() - self._host.ledger.simulating_seconds - start
        self.course.aggregate_seconds += seconds
        self._host.timer.add("aggregate", seconds)
        return result
