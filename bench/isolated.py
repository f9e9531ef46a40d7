"""Calls a function in a process of its own, since oneDNN aborts on some graphs."""

import multiprocessing
import sys
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


def isolated(function: Callable[[], Result], name: str) -> Result | None:
    """None if the function raises or the process dies. `name` starts its complaint."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def work() -> None:
        sys.tracebacklimit = 0
        sender.send(function())

    child = multiprocessing.get_context("fork").Process(target=work, name=name)
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return None
    finally:
        child.join()
