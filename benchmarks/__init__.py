"""Tokenwire beside its baselines, in alternating runs on one machine: `make bench`."""
