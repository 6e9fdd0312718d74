"""Random requests, aborts, evictions, resets and faults on a real engine with too few blocks."""

import random

import kvscrub
from kvscrub.bench.hooks import step_until_idle
from tests.engines.marking_model import MarkingModel, StaleByteError, WorkerFaultError
from tests.engines.releases import ALIGNED_STATE, RELEASE

ENGINE = {
    "enable_prefix_caching": True,
    "enable_chunked_prefill": True,
    "max_model_len": 160,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 6,
    "scheduling_policy": "priority",
    "num_gpu_blocks_override": 24,
}
STOP_TOKEN = 10
_MOST_STEPS_TO_DRAIN = 2000


def engine_for(host, name, speculates=False, asynchronous=False):
    options = host.engine_defaults | ENGINE | {"async_scheduling": asynchronous}
    if name == "mamba2_hybrid":
        options |= ALIGNED_STATE | ({"prefix_match_unit": 8} if RELEASE >= (0, 26) else {})
        options["num_gpu_blocks_override"] = 16
    else:
        # Older releases refuse chunks that are smaller than a hybrid's blocks.
        options["long_prefill_token_threshold"] = 24
    if speculates:
        drafter = host.model("narrow_eagle")
        options["num_gpu_blocks_override"] += 8
        options["speculative_config"] = {
            "method": "eagle",
            "model": drafter,
            "num_speculative_tokens": 2,
        }
    return host.model(name), options


class Machine:
    can_lose_steps = True

    def __init__(self, driver, seed, make_model=MarkingModel):
        self._driver, self._random = driver, random.Random(seed)
        self._front_end = driver.llm.llm_engine
        self._is_freeing = driver.status["mode"] == "free"
        self._open, self._texts = {}, [[]]
        self.model = make_model(driver, self._random)
        self.counts = self.model.counts

    def run_until(self, steps, wanted=()):
        """Go on for longer while one of the `wanted` counts is zero, as some block sizes need."""
        moves = self._moves()
        while self.counts["steps"] < (steps if all(map(self.counts.get, wanted)) else 5 * steps):
            (move,) = self._random.choices(list(moves), list(moves.values()))
            move()
            self.model.check_live_blocks()
            if self._is_freeing and not self._driver.scheduler.has_unfinished_requests():
                self._check_nothing_remains()

    def _moves(self):
        """Each with its weight."""
        return {
            self._step: 700,
            self._arrive: 150,
            self._abort: 20,
            self._drain: 3,
            self._evict: 10,
            self._drop_hashes: 3,
            self._reset: 5,
            self._lose_step: 6 * self.can_lose_steps,
        }

    def _step(self):
        if self._open:
            self._step_even_if_idle()

    def _step_even_if_idle(self):
        for output in self._front_end.step():
            if output.finished:
                self._on_finish(output)

    def _on_finish(self, output):
        text = self._open.pop(output.request_id) + list(output.outputs[0].token_ids)
        self._texts = [*self._texts[-3:], text[:100]]

    def _arrive(self):
        """Most prompts go on from some part of a recent conversation."""
        if len(self._open) < 8:
            text = self._random.choice(self._texts)
            prompt = text[: self._random.choice([0, len(text), self._random.randint(0, len(text))])]
            prompt += self._new_tokens()
            self.counts["requests"] += 1
            name = str(self.counts["requests"])
            self._open[name] = prompt
            tokens, salt = self._random.randint(1, 28), self._salt()
            priority = self._random.choice([0, 0, 1])
            self._driver.add(name, prompt, tokens, priority, salt, stop_token_ids=[STOP_TOKEN])

    def _salt(self):
        return None

    def _new_tokens(self):
        return self._random.choices(range(30, 999), k=self._random.choice([1, 2, 9, 30]))

    def _abort(self):
        if self._open:
            name = self._random.choice(list(self._open))
            self._driver.abort(name)
            del self._open[name]
            self.counts["aborts"] += 1

    def _drain(self):
        for _ in range(_MOST_STEPS_TO_DRAIN):
            if self._open:
                self._step()
        assert not self._open, "the engine does not finish its requests"

    def _evict(self):
        """As vLLM does when a connector's load has failed."""
        if cached := sorted(self._driver.cached):
            self._driver.scheduler.kv_cache_manager.evict_blocks({self._random.choice(cached)})

    def _drop_hashes(self):
        self._driver.llm.reset_prefix_cache()

    def _reset(self):
        kvscrub.reset(self._driver.llm)
        self.counts["resets"] += 1
        if left := self.model.dirty_blocks():
            raise StaleByteError(f"a reset left data in blocks {sorted(left)}")

    def _lose_step(self):
        self.counts["lost_steps"] += self._fail_during(self._step)

    def _fail_during(self, action):
        """Return whether it took a step, which fails. Recover as vLLM's fault tolerance does."""
        self.model.fails_next_step = True
        try:
            action()
        except WorkerFaultError:
            scheduler, core = self._driver.scheduler, self._driver.core
            scheduler.kv_cache_manager.evict_blocks(self._driver.held)
            self._front_end.abort_request(list(self._open))
            self._open.clear()
            if core.batch_queue:
                core.batch_queue.clear()
            step_until_idle(self._driver.llm)
            return True
        self.model.fails_next_step = False
        return False

    def _check_nothing_remains(self):
        if left := self.model.dirty_blocks() - self._driver.cached - self._driver.held:
            raise StaleByteError(f"an idle engine keeps data in free blocks {sorted(left)}")
