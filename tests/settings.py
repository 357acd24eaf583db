"""Changing the process's settings for the length of a test."""

import contextlib

import rillflow as flow
from rillflow._core.modes import configure, settings


@contextlib.contextmanager
def configured(**changes):
    changes = {name: value for name, value in changes.items() if getattr(settings, name) != value}
    if not changes:  # `configure` would drop every cache.
        yield
        return
    before = {name: getattr(settings, name) for name in changes}
    configure(**changes)
    try:
        yield
    finally:
        configure(**before)


@contextlib.contextmanager
def threads(count):
    before = flow.get_num_threads()
    flow.set_num_threads(count)
    try:
        yield
    finally:
        flow.set_num_threads(before)
