"""Keeps the garbage collector off what a process has imported."""

import gc

_freeze = gc.freeze


def collect_less_often():
    """By default the collector takes a tenth of the time that vLLM needs for its import."""
    gc.set_threshold(50_000)


def freeze_survivors():
    """Call it between engines.

    vLLM collects ten times to start and stop an engine, which takes seconds while torch and vLLM
    are in reach. Its own freeze comes too late for that, and its thaw would undo this one.
    """
    gc.freeze = gc.unfreeze = lambda: None
    gc.collect()
    _freeze()
