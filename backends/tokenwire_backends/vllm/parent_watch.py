"""Make vLLM's processes end with the server, however it ends. Left alone, they keep the GPU."""

import multiprocessing
import os
import threading

_SWITCH = "TOKENWIRE_VLLM_PARENT_WATCH"


def enable() -> None:
    """Turn the parent watch on. Call this in the server, before the engine starts."""
    os.environ[_SWITCH] = "1"


def hold() -> None:
    """Make this process exit with its parent, if Tokenwire started it.

    vLLM calls this in each of its processes, as a plugin.
    """
    parent = multiprocessing.parent_process()
    if parent and os.environ.get(_SWITCH):

        def exit_with_parent() -> None:
            parent.join()
            os._exit(1)

        threading.Thread(target=exit_with_parent, name="parent-watch", daemon=True).start()
