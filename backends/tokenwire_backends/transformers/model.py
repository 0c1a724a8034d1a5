"""A model on torch, whose logits stay on its device until the host's sampler asks for them."""

from abc import abstractmethod
from collections.abc import Sequence

import torch

from tokenwire_backends.runtime.host_sampling import LogitsModel
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sampler import Logits
from tokenwire_backends.runtime.sizing import Sizes
from tokenwire_backends.transformers.device import fatal_device_errors


class TorchModel(LogitsModel):
    bytes_per_slot = 0  # This is the size of a recurrent state.

    @property
    @abstractmethod
    def bytes_per_token(self) -> int:
        """Return the size of one token's KV, which is known once a batch has run."""

    @abstractmethod
    def resize(self, sizes: Sizes) -> None:
        """Take these sizes, and drop all that the cache holds."""

    @abstractmethod
    def logits(self, segments: Sequence[Segment]) -> torch.Tensor:
        """Return the logits of `forward` as a float32 tensor. Call this in inference mode."""

    @torch.inference_mode()
    def forward(self, segments: Sequence[Segment]) -> Logits:
        with fatal_device_errors():
            logits: Logits = self.logits(segments).cpu().numpy()
        return logits
