"""The device plans rows that verification may never reach, so their errors must wait for it."""

from unittest import mock

import pytest
import torch

from tests.support.batch_loops import sequence
from tokenwire_backends.errors import ConstraintFailed
from tokenwire_backends.runtime.runner import Sampled, Scheduled, Segment
from tokenwire_backends.transformers.gpu.runner import DeviceSamplingRunner

DRAFT, TOO_SLOW = 3, ConstraintFailed("too slow")


@pytest.mark.parametrize(("likeliest", "expected"), [(DRAFT, TOO_SLOW), (4, Sampled([4]))])
def test_a_mask_that_fails_after_a_draft_token_matters_only_if_that_token_is_sampled(
    device, likeliest, expected
):
    constraint = mock.Mock()
    constraint.copy().forced.return_value = None
    constraint.copy().allowed_bits.side_effect = [b"\xff" * 4, TOO_SLOW]
    batch = [
        Scheduled(
            sequence([1], 9, constraint=constraint), Segment(0, 0, [1, DRAFT], 2, draft_tokens=1)
        ),
        Scheduled(sequence([1], 9), Segment(1, 0, [1], 1)),
    ]
    logits = torch.eye(32, device=device)[[likeliest, 5, 6]]
    assert DeviceSamplingRunner(mock.Mock()).sample(logits, batch) == [expected, Sampled([6])]
