"""Turn a pooling model's raw outputs into what a caller gets."""

from collections.abc import Sequence

import numpy as np

from tokenwire_backends.pooling import PoolingInfo, Vectors
from tokenwire_server.core.types import EmbedRequest, Rank, RerankRequest

_LEAST_NORM = 1e-12  # A vector of zeros stays as it is.


def embeddings(outputs: Sequence[Vectors], request: EmbedRequest, pooling: PoolingInfo) -> Vectors:
    """A model's own width is cut after its own normalizing, as in sentence-transformers.

    So a vector of a model with a saved `truncate_dim` has a length of 1 only on request.
    """
    width = request.dimensions or pooling.dimensions
    vectors = np.array(outputs, np.float32)
    if request.dimensions or request.normalize:
        vectors = vectors[:, :width]
    if pooling.normalizes if request.normalize is None else request.normalize:
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _LEAST_NORM)
    return vectors[:, :width]


def ranks(outputs: Sequence[Vectors], request: RerankRequest, pooling: PoolingInfo) -> list[Rank]:
    """The logits give the order, since a sigmoid rounds all large ones to 1."""
    scores = logits = np.concatenate(outputs, dtype=np.float64)
    if pooling.sigmoid and not request.raw_scores:
        scores = np.exp(-np.logaddexp(0, -logits))
    best = np.argsort(-logits, kind="stable")[: request.top_n]
    return list(map(Rank, best.tolist(), scores[best].tolist()))
