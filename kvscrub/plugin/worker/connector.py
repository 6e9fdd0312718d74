"""Orders a worker's clears with its KV connector: stores end, the clear runs, then loads start."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from kvscrub.integration.attributes import MissingHookError
from kvscrub.plugin.compat.load_streams import streams_that_must_wait
from kvscrub.plugin.compat.protocols import KVConnector, SchedulerOutput
from kvscrub.plugin.patching import replaced


class TransferOrder:
    def __init__(self, connector: KVConnector, device: torch.device) -> None:
        self.connector = connector
        self.details: dict[str, str] = {}
        try:
            streams = streams_that_must_wait(connector)
        except MissingHookError as error:
            # The wait on the host needs no private name, so protection is still full.
            streams = None
            self.details["connector_wait"] = (
                f"loads wait for the clear on the host, because this release has no {error.hook}"
            )
        self.waits_on_host = streams is None or device.type != "cuda"
        self._load_streams = streams if streams and not self.waits_on_host else []
        self.delays_loads = self.waits_on_host or bool(self._load_streams)
        self._host_must_wait = False
        # Unlike `torch.cuda.Event`, a `torch.Event` finds the current stream without Python code.
        self._cleared: torch.Event = (
            torch.get_device_module(device).Event() if self.waits_on_host else torch.Event(device)
        )

    def flush_stores(self, scheduler_output: SchedulerOutput) -> AbstractContextManager[None]:
        """Call `handle_preemptions`, which waits for the stores from the blocks that are reused.

        The V2 runner calls it only after its clear until 0.35, and vLLM's CPU runner still does.
        A second call could store cleared blocks, so in the returned context it does nothing.
        """
        if (metadata := scheduler_output.kv_connector_metadata) is None:
            return nullcontext()
        self.connector.handle_preemptions(metadata)
        return replaced(self.connector, "handle_preemptions", lambda kv_connector_metadata: None)

    def make_loads_wait(self) -> None:
        """Make the next loads wait for the clear that has just been queued.

        A load runs on another stream, a thread or a NIC, and would overtake that clear. The wait
        is for an event, so that it leaves out the forward pass queued behind it.
        """
        if self.delays_loads:
            self._cleared.record()
            for stream in self._load_streams:
                self._cleared.wait(stream)
            self._host_must_wait = self.waits_on_host

    def start_load_kv(self, start: Callable[..., object], *args: object, **kw: object) -> object:
        if self._host_must_wait:
            self._cleared.synchronize()
            self._host_must_wait = False
        return start(*args, **kw)
