"""Who holds which part of an engine's KV memory, and which prefixes stay cached.

`manager.py` decides what is shared and kept, with `prefixes.py` and `saved_states.py`. `memory.py`
carries that out, with `slots.py` and `layers.py`.
"""

from tokenwire_backends.runtime.kv_cache.manager import KvCacheManager, KvStoreFailed

__all__ = ["KvCacheManager", "KvStoreFailed"]
