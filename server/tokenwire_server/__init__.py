"""The Tokenwire server: the service, its APIs, and each stage between a request and a backend."""
