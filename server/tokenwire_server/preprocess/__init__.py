"""Preprocessing turns a request into jobs for the backend. `pipeline.py` shows the steps."""
