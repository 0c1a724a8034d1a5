"""Parse the request fields that hold JSON as a string."""

import json
import math
from typing import Any

from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason, invalid


def parse_object(field: str, text: str) -> dict[str, Any]:
    limits.check_size(field, text.encode(), limits.JSON_BYTES, "bytes")
    try:
        value = json.loads(text.removeprefix("\ufeff"), parse_float=_finite, parse_constant=_finite)
        _check_depth(field, value)
        # An escape can spell a lone surrogate, on whose absence the special-token guard relies.
        json.dumps(value, ensure_ascii=False).encode()
    except RecursionError as error:
        raise _too_deep(field) from error
    except UnicodeError as error:
        raise invalid(field, "holds an escape for half a character") from error
    except ValueError as error:
        raise invalid(field, f"is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise invalid(field, "must be a JSON object")
    return value


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _check_depth(field: str, value: object) -> None:
    level = [value]
    for _ in range(limits.JSON_DEPTH + 1):
        if not (nests := [each for each in level if isinstance(each, dict | list)]):
            return
        level = [v for nest in nests for v in (nest.values() if isinstance(nest, dict) else nest)]
    raise _too_deep(field)


def _too_deep(field: str) -> CallError:
    message = f"is nested more than {limits.JSON_DEPTH} deep"
    return CallError(Reason.LIMIT_EXCEEDED, message, field=field, limit=limits.JSON_DEPTH)
