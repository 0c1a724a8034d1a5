"""The ways in which a call's arguments are written. Callers get a JSON object from each."""
