"""Import the operator's own code from a `module:object` reference."""

import os
import pkgutil
import sys
from typing import Any

from tokenwire_backends.errors import LoadError, first_line


def import_reference(reference: str) -> Any:
    module, colon, name = reference.partition(":")
    if not (module and colon and name) or module.endswith(".py") or "/" in module:
        raise LoadError(f"{reference} is not of the form module:name, such as my_loops:generate")
    # The working directory is importable, as with `python -m`. It goes last, so that a stray file
    # cannot shadow an installed package.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(reference)
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        hint = "check the name, and run from its folder or set PYTHONPATH"
        raise LoadError(f"cannot import {reference} ({cause}); {hint}") from error
