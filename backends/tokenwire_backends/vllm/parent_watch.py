"""Make vLLM's processes end with the server, however it ends. Left alone, they keep the GPU."""

import multiprocessing
import os
import threading

_SWITCH = "TOKENWIRE_VLLM_PARENT_WATCH"


def enable() -> None:
    """Call it in the server, before the engine starts."""
    os.environ[_SWITCH] = "1"


def hold() -> None:
    """vLLM calls this in each of its processes, as a plugin; it is idle outside Tokenwire."""
    parent = multiprocessing.parent_process()
    if parent and os.environ.get(_SWITCH):

        def exit_with_parent() -> None:
            parent.join()
            os._exit(1)

        threading.Thread(target=exit_with_parent, name="parent-watch", daemon=True).start()
