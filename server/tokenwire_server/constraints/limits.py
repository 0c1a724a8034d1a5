"""What a grammar may cost. A typical schema takes a few milliseconds to compile.

The manual's table of limits is generated from these lines and their comments.
"""

CALL_SECONDS = 0.4  # Seconds of CPU time to compile a grammar, compute a mask or check an answer.
TOKEN_SECONDS = 0.05  # Seconds of CPU time for a request's masks, on average over its tokens.
MEMORY_BYTES = 256 * 2**20  # Memory of one grammar.
