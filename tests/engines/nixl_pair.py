"""A prefill engine and a decode engine, joined by the real NIXL library over loopback."""

import multiprocessing
import os
import socket
import threading
import time
import traceback
from contextlib import contextmanager, suppress

import torch

from tests.engines.driver import Driver, driving
from tests.engines.releases import layouts_from_the_environment

_PATIENCE_SECONDS = 120
ENVIRONMENT = {
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": "lo",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    # NIXL moves a convolution's state only in this layout.
    "VLLM_SSM_CONV_STATE_LAYOUT": "DS",
}


@contextmanager
def pair(model, options, connector, with_checksums=()):
    """Both are forked: vLLM has one connector in a process, and NIXL must stay out of the host.

    `with_checksums` lists the roles that have vLLM's own `enable_kv_checksum`.
    """
    settings = model, options, connector, with_checksums
    with (
        reserved_port() as prefill_port,
        reserved_port() as decode_port,
        _forked(*settings, "kv_producer", prefill_port) as prefill,
        _forked(*settings, "kv_consumer", decode_port) as decode,
    ):
        prefill.receive()
        decode.receive()
        yield Pair(prefill, decode)


class Pair:
    """Does a router's work."""

    def __init__(self, prefill, decode):
        self.prefill, self.decode = prefill, decode

    def compute(self, name, prompt, salt=None):
        """Leave a prompt's blocks on the prefill side. Returns what tells the peer their place."""
        # From 0.36, a push pairs the two requests by an id that the router gives to both.
        transfer_id = {"transfer_id": f"transfer of {name}"}
        asking = {"kv_transfer_params": {"do_remote_decode": True} | transfer_id}
        self.prefill.run(Driver.add, name, prompt, 1, salt=salt, extra_args=asking)
        self.prefill.run(Driver.finish)
        place = self.prefill.run(output_of, name).kv_transfer_params
        # With this, the decode side would report its peer's hits in place of what it has loaded.
        place.pop("remote_prefill_cached_tokens", None)
        return place | transfer_id

    def transfer(self, name, prompt, place):
        """Leave the request running on the decode side, with its first token out."""
        self.decode.run(
            Driver.add, name, prompt, logprobs=0, extra_args={"kv_transfer_params": place}
        )
        self.step_until(lambda: self.decode.run(Driver.tokens, name))

    def step_until(self, condition):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not condition():
            assert time.monotonic() < deadline, "the pair does not get there"
            self.prefill.run(Driver.step)
            self.decode.run(Driver.step)


def output_of(driver, name):
    return driver.outputs[name]


class Side:
    def __init__(self, pipe):
        self._pipe = pipe

    def run(self, function, *args, **kwargs):
        """Call a module-level function with this side's `Driver`."""
        self._pipe.send((function, args, kwargs))
        return self.receive()

    def receive(self):
        assert self._pipe.poll(_PATIENCE_SECONDS), "the engine does not answer"
        result, failure = self._pipe.recv()
        assert not failure, failure
        return result


@contextmanager
def _forked(*settings):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, *settings))
    process.start()
    theirs.close()
    try:
        yield Side(ours)
    finally:
        process.kill()
        process.join()
        ours.close()


def _serve(pipe, model, options, connector, with_checksums, role, port):
    os.environ.update(ENVIRONMENT, VLLM_NIXL_SIDE_CHANNEL_PORT=str(port))
    # On a CPU, the connector would pin both engines to one core, even one that they may not use.
    os.sched_setaffinity = lambda process, cores: None
    transfer = {
        "kv_connector": connector,
        "kv_role": role,
        "kv_buffer_device": "cpu",
        "kv_load_failure_policy": "fail",
        # No lease may run out, however busy the machine is.
        "kv_connector_extra_config": {"kv_lease_duration": 600, "num_threads": 0},
    }
    try:
        if role in with_checksums:
            transfer["enable_kv_checksum"] = True
            _allow_vllms_checksums_on_the_cpu()
        with (
            layouts_from_the_environment(),
            driving(model, options | {"kv_transfer_config": transfer}) as driver,
        ):
            _favour_python_threads()
            driver.checker.poison()
            pipe.send((None, None))
            while True:
                function, args, kwargs = pipe.recv()
                pipe.send((function(driver, *args, **kwargs), None))
    except Exception:
        pipe.send((None, traceback.format_exc()))


def _allow_vllms_checksums_on_the_cpu():
    """Their kernel runs under the interpreter. Only the streams for their copy are missing."""
    from vllm.distributed.kv_transfer.kv_checksum import checksum

    checksum.kv_checksum_platform_supported = lambda: True
    torch.accelerator.current_stream = lambda *args: None
    torch.Tensor.record_stream = lambda tensor, stream: None


def _favour_python_threads():
    """NIXL's progress thread spins, and would take a whole core for each engine."""
    threads = {int(thread) for thread in os.listdir("/proc/self/task")}
    for thread in threads - {thread.native_id for thread in threading.enumerate()}:
        with suppress(ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, thread, 19)


@contextmanager
def reserved_port():
    """UCX and Gloo could take a port that is merely free. vLLM can still listen on this one."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
