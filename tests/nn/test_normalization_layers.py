"""What the table of samples does not show of the normalisation layers."""

import copy
import pickle

import pytest

import rillflow as flow
from rillflow import nn
from rillflow.nn.modules.normalization import LocalResponseNorm


@pytest.mark.parametrize("training", [True, False])
def test_a_fused_batch_norm_keeps_its_addend_and_relu_when_synchronised(training):
    fused, (x, addend) = nn.FusedBatchNorm2d(3).train(training), flow.randn(2, 4, 3, 2, 2)
    synced = copy.deepcopy(fused)
    for _ in range(2):  # Converting again changes nothing.
        synced = nn.SyncBatchNorm.convert_sync_batchnorm(synced)
        assert isinstance(synced, nn.SyncBatchNorm)
        flow.testing.assert_close(synced(x), fused(x))
        flow.testing.assert_close(synced(x, addend), fused(x, addend))


def test_pickles_may_name_local_response_norm_among_the_poolings():
    assert pickle.loads(b"crillflow.nn.modules.pooling\nLocalResponseNorm\n.") is LocalResponseNorm
