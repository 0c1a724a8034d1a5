"""A tenant: the callers that share a cache, a fair share of the server and a rate limit."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Tenant:
    """Who makes a call, and the operator's settings for that caller at the time."""

    # Calls with the same id share their slots and limits. It may be a token's hash, so it is never
    # shown.
    id: str = ""
    # Calls share cached work only if this is equal. It is never wider than `id`, and never shown.
    cache_key: str = ""
    name: str = ""  # The log, the spans and the metrics show this. It holds no secret.
    share: float = 1
    tokens_per_minute: int | None = None
    adapters: frozenset[str] | None = None  # `None` allows them all.


# A server that cannot tell its callers apart has this one tenant.
ANONYMOUS = Tenant()
