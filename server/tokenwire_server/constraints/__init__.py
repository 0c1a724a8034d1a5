"""Constrain answers to grammars, with llguidance.

A caller's grammar can make llguidance run for minutes with the GIL held, fill the memory or
overflow the stack. So each grammar has a worker process, which the server can pause and kill.
A JSON Schema can do the same to a validator, so that runs there too.
"""
