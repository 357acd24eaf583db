"""The ids that hooks are kept under."""

import itertools
import pickle

from rillflow import nn
from rillflow._core.hooks import RemovableHandle


def test_a_new_hook_leaves_those_from_another_process(monkeypatch):
    monkeypatch.setattr(RemovableHandle, "_ids", itertools.count())
    stored = pickle.dumps(nn.utils.spectral_norm(nn.Linear(2, 2)))
    monkeypatch.setattr(RemovableHandle, "_ids", itertools.count())
    layer = pickle.loads(stored)
    (old,) = layer._forward_pre_hooks.values()
    with layer.register_forward_pre_hook(print):
        assert list(layer._forward_pre_hooks.values()) == [old, print]
    assert list(layer._forward_pre_hooks.values()) == [old]
