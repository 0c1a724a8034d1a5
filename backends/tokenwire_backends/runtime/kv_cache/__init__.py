"""Who holds which part of an engine's KV memory, and which prefixes stay cached."""

from tokenwire_backends.runtime.kv_cache.manager import KvCacheManager, KvStoreFailed

__all__ = ["KvCacheManager", "KvStoreFailed"]
