"""The benchmark's baseline is a release, which must still start beside today's code."""

import pytest

from benchmarks.engines import released_command
from tests.support.servers import ServerProcess
from tools.artifacts import gguf_model


@pytest.mark.usefixtures("release")
def test_the_baseline_serves(engines, reference):
    engines.require("llama-cpp")
    with ServerProcess(gguf_model("f32"), command=released_command()) as server:
        answer = server.client.complete("Once upon a time", temperature=0, max_tokens=4)
    reference.assert_greedy("Once upon a time", answer.token_ids, 4)
