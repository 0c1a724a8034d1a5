"""Test and measure on a GPU: the parts of a run, a kit for an offline host, and its rehearsal."""
