"""SIGTERM and SIGINT stop a run immediately if it has no unsaved progress, and otherwise between two iterations."""

import multiprocessing
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from dgod_d2.engine.distributed.ddp import all_reduce_max


class TrainingInterrupted(KeyboardInterrupt):
    """Raised when a signal stops the run. The attribute `signal` identifies it."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal = signal.Signals(signal_number)

    def __str__(self) -> str:
        return f"Stopped by {self.signal.name}"


class AllRanksInterrupted(TrainingInterrupted):
    """Raised on all ranks at the same point, so that they can save a checkpoint before they exit."""


@dataclass
class _SignalState:
    has_handlers: bool = False
    is_deferring: bool = False
    received: list[int] = field(default_factory=list)


_state = _SignalState()


@contextmanager
def handle_signals(*, deferring: bool = False) -> Iterator[None]:
    """
    Within this context, SIGINT and SIGTERM raise `TrainingInterrupted`. Contexts may be nested.

    Args:
        deferring: only record a signal, for `get_received_signal`, until `stop_deferring_signals` is called.
    """
    with ExitStack() as cleanup:
        cleanup.callback(setattr, _state, "is_deferring", _state.is_deferring)
        _state.is_deferring |= deferring
        if not _state.has_handlers and threading.current_thread() is threading.main_thread():
            _state.has_handlers = True
            cleanup.callback(setattr, _state, "has_handlers", False)
            cleanup.callback(_state.received.clear)
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                _set_handler(cleanup, signal_number, partial(_handle_signal, cleanup))
        yield


def get_received_signal() -> int:
    """Return the number of the first signal that this process received, or 0 if there was none."""
    return _state.received[0] if _state.received else 0


def fetch_next_batch[Batch](batches: Iterator[Batch]) -> Batch:
    """
    Return the next batch or, if any rank received a signal, raise `AllRanksInterrupted` for the caller to save.
    Signals are deferred from here until `stop_deferring_signals`. Every rank must call this.
    """
    # A signal interrupts the wait, since one sent to the process group also terminates the loader's workers.
    with suppress(TrainingInterrupted):
        stop_deferring_signals()
        batch = next(batches)
        _state.is_deferring = True
    raise_if_any_rank_signaled()
    return batch


def raise_if_any_rank_signaled() -> None:
    """Raise `AllRanksInterrupted` if any rank received a signal. Every rank must call this."""
    if signal_number := all_reduce_max(get_received_signal()):
        _state.is_deferring = True
        raise AllRanksInterrupted(get_received_signal() or signal_number)


def stop_deferring_signals() -> None:
    """Let a pending or future signal stop this rank immediately. Call it when there is no unsaved progress."""
    _state.is_deferring = False
    if _state.received:
        raise TrainingInterrupted(get_received_signal())


def _handle_signal(cleanup: ExitStack, signal_number: int, _: Any) -> None:
    # Only a second SIGINT aborts: launchers and schedulers repeat SIGTERM, which must not interrupt a save.
    if signal_number == signal.SIGINT and signal_number in _state.received:
        raise KeyboardInterrupt
    _state.received.append(signal_number)
    if len(_state.received) > 1:
        return
    if hasattr(signal, "SIGCHLD"):  # torch's handler would raise within the iteration if a worker has exited
        _set_handler(cleanup, signal.SIGCHLD, lambda *_: None)
        cleanup.callback(multiprocessing.active_children)  # reaps the workers before that handler is restored
    if not _state.is_deferring:
        raise TrainingInterrupted(signal_number)


def _set_handler(cleanup: ExitStack, signal_number: int, handler: Callable[[int, Any], None]) -> None:
    cleanup.callback(signal.signal, signal_number, signal.signal(signal_number, handler) or signal.SIG_DFL)
