"""The service behind every protocol: it takes a request and yields chunks."""
