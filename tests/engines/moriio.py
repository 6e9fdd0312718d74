"""vLLM's real MoRIIO connector on the CPU. Only its worker, which needs RDMA, is replaced."""

import sys
from unittest import mock

import msgspec

from tests.engines.offloading import connector_config

MODULE = "vllm.distributed.kv_transfer.kv_connector.v1.moriio.moriio_connector"


def moriio_producer(**extra):
    ports = {"http_port": 0, "handshake_port": 0, "notify_port": 0}
    config = connector_config("MoRIIOConnector", read_mode=True, **ports, **extra)
    return config | {"kv_role": "kv_producer"}


def without_a_peer(patches):
    """Returns the worker. A lease runs out unless its request is put in `read_by_peer`."""
    from vllm.distributed.kv_transfer.kv_connector.v1 import base

    # The module imports this package, which vLLM does not install, for its messages to peers.
    patches.setitem(sys.modules, "msgpack", msgspec.msgpack)
    worker = mock.Mock(tp_rank=0)
    worker.read_by_peer = set()
    worker.get_transfer_results = lambda: base.KVConnectorTransferResults(set(worker.read_by_peer))
    worker.get_block_ids_with_load_errors.return_value = set()
    worker.build_connector_worker_meta.return_value = None
    worker.get_kv_connector_stats.return_value = None
    patches.setattr(f"{MODULE}.MoRIIOConnectorWorker", lambda *args, **kwargs: worker)
    return worker
