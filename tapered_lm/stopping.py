"""Being asked to stop: Ctrl-C, SIGTERM, a closed terminal and a closed pipe all mean the same."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

_thread = threading.local()


def request_stop(number: int = signal.SIGTERM, _frame: object = None) -> None:
    """Raise KeyboardInterrupt, or only take note if the work has asked to pick its own moment."""
    noted = getattr(_thread, "noted", None)
    if noted is None or (number == signal.SIGINT and number in noted):
        raise KeyboardInterrupt
    if not noted:
        with contextlib.suppress(OSError):  # not print(), which this may have interrupted
            os.write(2, b"\nstopping after this step; Ctrl-C again leaves without saving\n")
    noted.append(number)


@contextlib.contextmanager
def stop_requests(defer: bool = False) -> Iterator[list[int]]:
    """Send the signals to request_stop. With `defer`, they gather in the list that this yields."""
    kinds = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        kinds.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        kinds = []
    noted: list[int] = []
    outer, _thread.noted = getattr(_thread, "noted", None), noted if defer else None
    handlers = [signal.signal(kind, request_stop) for kind in kinds]
    try:
        yield noted
    finally:
        _thread.noted = outer
        for kind, handler in zip(kinds, handlers, strict=True):
            signal.signal(kind, handler)
