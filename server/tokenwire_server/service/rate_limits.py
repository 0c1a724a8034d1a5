"""Each tenant's limit on tokens a minute, as a token bucket that holds one minute's worth."""

from time import monotonic

from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.core.tenants import Tenant

_MINUTE = 60


class RateLimits:
    """An answer is never cut, so a tenant can overdraw its bucket. It then waits the longer."""

    def __init__(self) -> None:
        # Only the tenants that the operator has limited are here, with what they had used and when.
        self._used: dict[str, tuple[float, float]] = {}

    def check(self, tenant: Tenant, tokens: int) -> None:
        """Raise unless the tenant has this many tokens left."""
        if not (limit := tenant.tokens_per_minute):
            return
        if tokens > limit:
            message = f"this call has {tokens} input tokens; the limit is {limit} a minute"
            raise CallError(Reason.RATE_LIMITED, f"{message}, so send less", limit=limit)
        if (excess := self._used_now(tenant.id, limit) + tokens - limit) > 0:
            wait_ms = int(excess / limit * _MINUTE * 1000) + 1
            message = f"the limit is {limit} tokens a minute; try again in {wait_ms / 1000:.1f} s"
            raise CallError(Reason.RATE_LIMITED, message, limit=limit, retry_ms=wait_ms)

    def is_overdrawn(self, tenant: Tenant) -> bool:
        limit = tenant.tokens_per_minute
        return limit is not None and self._used_now(tenant.id, limit) > limit

    def take(self, tenant: Tenant, tokens: int) -> None:
        self.check(tenant, tokens)
        self.spend(tenant, tokens)

    def spend(self, tenant: Tenant, tokens: int) -> None:
        if limit := tenant.tokens_per_minute:
            self._used[tenant.id] = self._used_now(tenant.id, limit) + tokens, monotonic()

    def _used_now(self, tenant_id: str, limit: int) -> float:
        used, since = self._used.get(tenant_id, (0, 0))
        return max(used - (monotonic() - since) * limit / _MINUTE, 0)
