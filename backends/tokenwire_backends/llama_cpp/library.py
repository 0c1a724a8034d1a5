"""llama.cpp's shared library and its log."""

import ctypes
import logging
from collections import deque
from typing import Any

import llama_cpp

log = logging.getLogger(__name__)

# The package annotates its ctypes functions too loosely to check calls against.
api: Any = llama_cpp
# Calls through this handle keep the GIL. Releasing it for a microsecond's work, several times a
# token, would let the event loop take it while the engine stands idle.
_api_with_gil = ctypes.PyDLL(api.llama_cpp._lib._name)

_LOG_ERROR = 4  # The package has no name for this value of `ggml_log_level`.

# A failed call returns only a null pointer or a code; the cause is in the log.
_recent_errors: deque[str] = deque(maxlen=16)


def bind(name: str, result: Any = None, *arguments: Any) -> Any:
    """Return a function that keeps the GIL, with the package's own signature if it has one."""
    function, declared = getattr(_api_with_gil, name), getattr(api, name, None)
    function.restype = declared.restype if declared else result
    function.argtypes = declared.argtypes if declared else arguments
    return function


def forget_errors() -> None:
    _recent_errors.clear()


def take_error() -> str:
    """Return the first error logged since the last call. Later errors only pass it on."""
    cause = _recent_errors[0] if _recent_errors else "no reason given"
    forget_errors()
    return cause.rpartition("error loading model: ")[2].splitlines()[0]


def _on_log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").strip()
    if level == _LOG_ERROR and line:
        _recent_errors.append(line)
    log.debug("%s", line)


operator_name = bind("ggml_op_desc", ctypes.c_char_p, ctypes.c_void_p)
log_callback = api.llama_log_callback(_on_log)
api.llama_log_set(log_callback, None)
api.llama_backend_init()
