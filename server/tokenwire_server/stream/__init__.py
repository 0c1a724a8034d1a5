"""The stages after the backend: small, incremental, and free of gRPC and of engines."""
