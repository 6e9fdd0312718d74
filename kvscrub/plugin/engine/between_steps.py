"""What kvscrub does in the calls that an engine takes between steps.

As in `scrubber.py`, each public method but `audit` wraps vLLM's method of the same name.
"""

from collections.abc import Callable
from math import inf

from kvscrub.plugin.compat.engine import (
    has_busy_loop,
)
from kvscrub.plugin.compat.protocols import (
    LoRARequest,
    Request,
)
from kvscrub.plugin.compat.weights import CALLS_THAT_ONLY_READ
from kvscrub.plugin.engine.audit import audit
from kvscrub.plugin.engine.ledger import tenant_of_request
from kvscrub.plugin.engine.scrubber import Scrubber
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.audit import Audit
from kvscrub.plugin.messages.forget import Tenant
from kvscrub.plugin.messages.ranks import ranks_in_step
from kvscrub.plugin.messages.rpc import is_kvscrub_call

_CALLS_THAT_CLEAR = {
    worker_calls.clear_all.method,
    worker_calls.clear_freed.method,
    worker_calls.forget.method,
}


class BetweenSteps:
    def __init__(self, scrubber: Scrubber) -> None:
        """Call this once the scrubber is enabled, or is known to stay disabled."""
        self._engine, self._ledger, self._idle = scrubber.engine, scrubber.ledger, scrubber.idle
        self._status, self._pauses = scrubber.status, scrubber.pauses
        self._resetter, self._forgetter = scrubber.resetter, scrubber.forgetter
        self._retention, self._offload = scrubber.retention, scrubber.offload
        self._checker, self._verifier = scrubber.checker, scrubber.verifier
        self._restarter, self._padding = scrubber.restarter, scrubber.padding
        self._keys, self._tenant_data = scrubber.keys, scrubber.tenant_data
        self._name_clashes = scrubber.name_clashes

    def audit(self, tenant: Tenant | None) -> Audit | str:
        answer = audit(self._engine, self._ledger, self._verifier, tenant)
        self._idle.clear_if_idle()
        return answer

    def add_request(self, original: Callable[[Request], None], request: Request) -> None:
        if self._ledger.is_kept:
            # A caller that owns the workers can put them to sleep while the engine is idle.
            can_sleep = self._engine.vllm_config.model_config.enable_sleep_mode
            if can_sleep and not self._engine.scheduler.has_unfinished_requests():
                self._reset_if_workers_slept()
            if self._retention and not has_busy_loop(self._engine):
                # No loop has woken this engine while it was idle, and the request must not hit.
                self._retention.evict_all_expired()
                self._idle.clear_if_idle()
            self._ledger.note_request(request)
            if not tenant_of_request(request):
                self._status.num_unsalted_requests += 1
            self._tenant_data.note_request(request)
            if self._name_clashes:
                self._name_clashes.note_request(request)
            # The hashes are complete now, and only then can they take the weights' key.
            if self._keys:
                self._keys.note_request(request)
            self._offload.note_use(request)
            self._restarter.failed.pop(request.request_id, None)
            if self._padding:
                self._padding.note_request(request)
        original(request)
        self._forgetter.note_request(request)
        self._status.is_stale = True

    def abort_requests(self, original: Callable[[list[str]], None], request_ids: list[str]) -> None:
        original(request_ids)
        self._idle.clear_if_idle()

    def set_pause_state(self, original: Callable[[object], None], pause_state: object) -> None:
        original(pause_state)
        self._pauses.note_new_state()
        self._status.is_stale = True
        self._idle.clear_if_idle()

    def resume_scheduler(self, original: Callable[[], None]) -> None:
        self._reset_if_workers_slept()
        self._mark_weights_stale()
        original()

    def add_lora(self, original: Callable[[LoRARequest], bool], lora_request: LoRARequest) -> bool:
        self._mark_weights_stale(lora_request.lora_int_id)
        return original(lora_request)

    def remove_lora(self, original: Callable[[int], bool], lora_id: int) -> bool:
        self._mark_weights_stale(lora_id)
        return original(lora_id)

    def reset_prefix_cache(
        self, original: Callable[..., bool], *args: object, **kwargs: object
    ) -> bool:
        """Sleep calls this in a pause, and gives up the memory next, so finish every clear here."""
        self._mark_weights_stale()
        has_succeeded = original(*args, **kwargs)
        if self._checker:
            self._checker.checks.send()
        self._idle.clear_if_idle()
        engine = self._engine
        is_at_rest = engine.is_scheduler_paused() and not engine.scheduler.has_unfinished_requests()
        if is_at_rest and self._ledger.due and not engine.model_executor.is_sleeping:
            self._idle.step_until_cleared()
        return has_succeeded

    def collective_rpc(
        self, original: Callable[..., object], /, method: object, *args: object, **kwargs: object
    ) -> object:
        self._status.is_stale = True
        if self._checker and self._may_change_blocks(method):
            self._checker.checks.send()
        if not (is_kvscrub_call(method) or method in CALLS_THAT_ONLY_READ):
            self._mark_weights_stale()
        answers = original(method, *args, **kwargs)
        if self._ledger.is_kept and not is_kvscrub_call(method):
            self._reset_if_workers_slept()
        return answers

    def wait_for_input(
        self,
        original: Callable[[bool, float | None], object],
        block: bool = True,
        timeout: float | None = None,
    ) -> object:
        """Wraps `input_queue.get`. After a timeout, the busy loop goes on to `post_step`."""
        if block and timeout is None:
            seconds = self._verifier.seconds_until_idle_round() if self._verifier else inf
            if self._retention:
                seconds = min(seconds, self._retention.seconds_until_due())
            timeout = max(seconds, 0) if seconds < inf else None
        return original(block, timeout)

    def _may_change_blocks(self, method: object) -> bool:
        """Whether the open check must be sent before this call to the workers.

        Under `external_launcher`, a user may call one rank alone, and all must send alike.
        """
        if is_kvscrub_call(method):
            return method in _CALLS_THAT_CLEAR
        return not ranks_in_step(self._engine.vllm_config)

    def _mark_weights_stale(self, adapter_id: int | None = None) -> None:
        if self._keys:
            self._keys.versions.mark_stale(adapter_id)

    def _reset_if_workers_slept(self) -> None:
        if self._resetter.have_workers_slept():
            self._mark_weights_stale()
            if self._checker:
                self._checker.note_lost_cache()
            self._resetter.reset_after_sleep()
