"""A KV connector that claims a prompt's first block, and whose load ends on demand."""

from tests.engines.slow_sender import SlowSender


class SlowLoader(SlowSender):
    # Shared by the scheduler's instance and the worker's, which are in one process.
    _loading = set()  # noqa: RUF012
    is_load_stalled = True

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        self._loading.add(request.request_id)
        return 16, True

    def get_finished(self, finished_req_ids):
        loaded = set() if self.is_load_stalled else set(self._loading)
        self._loading.difference_update(loaded)
        return None, loaded
