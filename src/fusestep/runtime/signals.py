"""Holds signals back for a while."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGALRM", "SIGXCPU", "SIGPWR", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


def with_signals_deferred(work: Callable[[], None]) -> None:
    """Runs `work`, and only then the Python handlers of Ctrl-C and other signals that stop jobs."""
    if threading.current_thread() is not threading.main_thread():  # handlers run only there
        work()
        return
    handlers = {number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}
    arrived: dict[int, Any] = {}

    def restore_and_deliver() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        while arrived:
            number, frame = arrived.popitem()
            handlers[number](number, frame)

    # Unlike `finally`, this also restores them if the exception comes while they are being restored.
    try:
        for number in handlers:
            signal.signal(number, arrived.__setitem__)
        work()
        restore_and_deliver()
    except BaseException:
        restore_and_deliver()
        raise
