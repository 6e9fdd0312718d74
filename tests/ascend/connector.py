"""A connector that claims most of each prompt, and shows a test the moment when its load starts."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)


@dataclass
class _Loads(KVConnectorMetadata):
    tables: dict


class WatchedLoads(KVConnectorBase_V1, SupportsHMA):
    # These tests change the runner, which disables kvscrub if the connector's own package does it.
    __module__ = "another_package"

    on_load = None
    """Called with the load's block ids, by cache group."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._tables, self._loaded = {}, set()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return request.num_tokens - 1 - num_computed_tokens, True

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            self._tables[request.request_id] = blocks.get_block_ids()

    def build_connector_meta(self, scheduler_output):
        tables, self._tables = self._tables, {}
        return _Loads(tables)

    def start_load_kv(self, forward_context, **kwargs):
        for request_id, tables in self._get_connector_metadata().tables.items():
            type(self).on_load(tables)
            self._loaded.add(request_id)

    def get_finished(self, finished_req_ids):
        loaded, self._loaded = self._loaded, set()
        return None, loaded

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def _store_nothing(self, *args, **kwargs):
        pass

    wait_for_layer_load = save_kv_layer = wait_for_save = _store_nothing
