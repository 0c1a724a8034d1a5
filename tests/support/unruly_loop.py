"""A yield loop that does to its process what a native engine might."""

import ctypes
import logging
import os
import signal
import time
import warnings

from tests.support.loops import freezes_the_interpreter

FLOOD_LINES = 4000


def print_natively(data):
    """Write to standard error from C, with the GIL held."""
    ctypes.PyDLL(None).write(2, data, len(data))


def obey(prompt):
    match prompt.split(" ", 1):
        case ["flood"]:
            print_natively((b"flood" * 200 + b"\n") * FLOOD_LINES)
        case ["quote", text]:
            logging.getLogger("library").warning("logged %s", text)
            warnings.warn(f"warned {text}", stacklevel=1)
            print(f"printed {text}", flush=True)
            print_natively(b"native \xff " + text.encode() + b"\n")
        case ["crash"]:
            print_natively(b"last words")
            os.kill(os.getpid(), signal.SIGKILL)
        case ["pause"]:
            time.sleep(0.6)  # By now the watchdog waits for an answer.
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(0.1)
        case ["hang"]:
            time.sleep(3600)
        case ["freeze"]:
            yield from freezes_the_interpreter(prompt)
    yield "done"
