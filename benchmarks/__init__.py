"""Benchmarks of Tokenwire and its baselines, in alternating runs on one machine: `make bench`."""
