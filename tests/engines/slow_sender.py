"""A KV connector that keeps a finished request's blocks, as a prefill node's does, on demand."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)


class SlowSender(KVConnectorBase_V1):
    is_stalled = False
    can_reset = True
    # Shared by the scheduler's instance and the worker's, which are in one process.
    _sending = set()  # noqa: RUF012

    def request_finished(self, request, block_ids):
        if self.is_stalled:
            self._sending.add(request.request_id)
        return self.is_stalled, None

    def get_finished(self, finished_req_ids):
        sent = set() if self.is_stalled else set(self._sending)
        self._sending.difference_update(sent)
        return sent, None

    def reset_cache(self):
        return self.can_reset

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def _move_nothing(self, *args, **kwargs):
        pass

    update_state_after_alloc = start_load_kv = wait_for_layer_load = _move_nothing
    save_kv_layer = wait_for_save = _move_nothing


class HybridSender(SlowSender, SupportsHMA):
    def request_finished_all_groups(self, request, block_ids):
        return self.request_finished(request, block_ids)
