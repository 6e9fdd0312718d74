"""Two versions of one model's weights, the ways to put one into an engine, and a judge for each."""

import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.engines import models
from tests.examples.support import ROUNDING, gap_to

OLD, NEW = "dense", "retrained_dense"
_TOLERANCE = 10 * ROUNDING if models.INTERPRETED else 0.1
KEEP = {"KVSCRUB_ON_UPDATE": "keep"}


class Checkpoints:
    def __init__(self, model):
        self._parent = str(Path(model).parent)

    def folder(self, name):
        return models.folder_of(name, self._parent)

    def tensors(self, name):
        return list(load_file(Path(self.folder(name), "model.safetensors")).items())

    def is_answer_of(self, name, output):
        return gap_to(models.build(name, self._parent)[1], output) < _TOLERANCE


def step_until(driver, condition):
    """A transfer in another thread can outlast any number of empty steps."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the engine does not get there"
        driver.step()


def ask(driver, prompt, salt=None):
    name = f"asked {len(driver.outputs)}"
    driver.add(name, prompt, 2, salt=salt, logprobs=0)
    step_until(driver, lambda: name in driver.outputs and driver.outputs[name].finished)
    return driver.outputs[name]


def load(driver, tensors):
    """As a trainer in the engine's process does, with no call of the engine."""
    with torch.no_grad():
        driver.worker.get_model().load_weights(tensors)


@torch.inference_mode()
def write_in_place(model, tensors):
    """This passes none of the methods that kvscrub watches."""
    type(model).load_weights(model, tensors)
