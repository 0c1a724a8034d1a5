"""Each protocol that the server speaks is a package here, which translates for the service."""
