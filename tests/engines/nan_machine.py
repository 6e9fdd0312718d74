"""NaNs for the state machine: in blocks, in prompts, and in the logits alone."""

from collections import Counter

import torch

from tests.engines.marking_model import rows_with_any
from tests.engines.nans import BAD_TOKEN

WRONG_TOKEN = 31
"""Sampled from a NaN, or after one. The marking model samples only smaller tokens."""
_NAN_BYTE = 0xFF
WANTED = {"damaged", "recovered", "failed"}


class WrongAnswerError(AssertionError):
    pass


def with_nans(machine_class, model_class):
    """Returns subclasses of a `Machine` and a `MarkingModel`."""
    machine = type("MachineWithNans", (_InjectsNans, machine_class), {})
    return machine, type("ModelWithNans", (_SpreadsNans, model_class), {})


class _SpreadsNans:
    """A request that reads a NaN writes NaNs, and its logits are NaN."""

    def __init__(self, *args):
        super().__init__(*args)
        self._reads_nan = False
        self._flagged, self._after_nan = set(), set()
        self.nans_by_request = Counter()

    @torch.inference_mode()
    def damage(self, block):
        for _, view in self._views:
            view[block] = _NAN_BYTE
        self._written[block] = self._read_cache([block])[0]

    def blocks_with_nan(self):
        return set(rows_with_any(self._read_cache().numpy() == _NAN_BYTE))

    def _admit(self, name, tables, computed):
        super()._admit(name, tables, computed)
        self._after_nan.discard(name)

    def _run(self, name, step, new_ids):
        end = self._rows[name].computed + step.num_scheduled_tokens[name]
        prompt = self._driver.scheduler.requests[name].prompt_token_ids
        reads_nan = BAD_TOKEN in prompt[:end] or self._reads_byte(name, _NAN_BYTE)
        self._reads_nan = reads_nan
        tokens = super()._run(name, step, new_ids)
        if reads_nan or self._random.random() < 0.005:
            self._flagged.add(name)
            self.nans_by_request[name.rpartition("-")[0]] += name not in self._after_nan
            self._after_nan.add(name)
        return [WRONG_TOKEN] * len(tokens) if name in self._after_nan else tokens

    def _next_mark(self):
        return _NAN_BYTE if self._reads_nan else super()._next_mark()

    def _output(self):
        output = super()._output()
        output.num_nans_in_logits = dict.fromkeys(self._flagged, 1)
        self._flagged.clear()
        return output


class _InjectsNans:
    def _moves(self):
        return super()._moves() | {self._damage: 25}

    def _damage(self):
        written = (self._driver.held | self._driver.cached) & self.model.dirty_blocks()
        if candidates := sorted(written - self.model._new_ids):
            self.model.damage(self._random.choice(candidates))
            self.counts["damaged"] += 1

    def _new_tokens(self):
        tokens = super()._new_tokens()
        if self._random.random() < 0.08:
            tokens[self._random.randrange(len(tokens))] = BAD_TOKEN
        return tokens

    def _on_finish(self, output):
        (answer,), has_bad_token = output.outputs, BAD_TOKEN in output.prompt_token_ids
        nans = self.model.nans_by_request.pop(output.request_id, 0)
        if WRONG_TOKEN in answer.token_ids:
            raise WrongAnswerError("a client got a token that was sampled from or after a NaN")
        if answer.finish_reason == "error":
            if nans < 2:
                raise WrongAnswerError("a request failed at its first NaN")
            self.counts["failed"] += 1
            del self._open[output.request_id]
        elif has_bad_token:
            raise WrongAnswerError("a request with a NaN in its prompt was answered")
        else:
            self.counts["recovered"] += bool(nans)
            super()._on_finish(output)
