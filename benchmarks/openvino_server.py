"""Serve OpenVINO GenAI's continuous batching over a bare socket, in OpenVINO's own environment.

A connection sends one line of JSON and gets a line of token ids for each step. `null` is a health
check, which gets nothing. The arguments are the model's folder, a host, a port and the threads.
"""

import itertools
import json
import select
import socket
import sys
from typing import Any

import numpy as np
import openvino
import openvino_genai

# This holds the longest workload that OpenVINO takes part in.
_CACHE_TOKENS, _BLOCK_TOKENS = 8192, 32


def load(folder: str, threads: int) -> Any:
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.num_kv_blocks = _CACHE_TOKENS // _BLOCK_TOKENS
    scheduler.enable_prefix_caching = True
    # Without hyper-threading it would use fewer threads than asked where two share a core.
    properties = {"INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
    return openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)


def submit(pipeline: Any, number: int, request: dict[str, Any]) -> Any:
    """Add a request to the pipeline, and return its handle."""
    prompt = openvino.Tensor(np.array([request["prompt"]], np.int64))
    # Greedy decoding favours OpenVINO, whose sampler makes a batched step measurably slower.
    config = openvino_genai.GenerationConfig(max_new_tokens=request["tokens"], ignore_eos=True)
    return pipeline.add_request(number, prompt, config)


def serve(pipeline: Any, listener: socket.socket) -> None:
    handles: dict[socket.socket, Any] = {}
    numbers = itertools.count()
    while True:
        while not handles or select.select([listener], [], [], 0)[0]:
            connection, _ = listener.accept()
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with connection.makefile() as lines:
                request = json.loads(lines.readline())
            if request:
                handles[connection] = submit(pipeline, next(numbers), request)
            else:
                connection.close()
        pipeline.step()
        for connection, handle in list(handles.items()):
            while handle.can_read():
                for output in handle.read().values():
                    connection.sendall(f"{output.generated_ids}\n".encode())
            if handle.get_status() != openvino_genai.GenerationStatus.RUNNING:
                del handles[connection]
                connection.close()


if __name__ == "__main__":
    folder, host, port, threads = sys.argv[1:]
    serve(load(folder, int(threads)), socket.create_server((host, int(port))))
