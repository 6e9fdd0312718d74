"""A CPU worker whose cache really goes away in sleep: any access to it ends the process.

The memory that comes back holds NaN.
"""

import ctypes
import mmap

import torch

from kvscrub.harness.interpreter.worker import InterpreterWorker

_PROT_NONE = 0


class SleepingWorker(InterpreterWorker):
    def sleep(self, level=1):
        self._protect_cache(_PROT_NONE)

    def discard(self, tags):
        self._protect_cache(_PROT_NONE)

    def wake_up(self, tags=None):
        if tags is None or "kv_cache" in tags:
            self._protect_cache(mmap.PROT_READ | mmap.PROT_WRITE)
            with torch.inference_mode():
                for layer in self._layers():
                    layer.kv_cache.fill_(torch.nan)

    def shutdown(self):
        self.wake_up()
        super().shutdown()

    def _layers(self):
        return self.model_runner.compilation_config.static_forward_context.values()

    def _protect_cache(self, protection):
        for layer in self._layers():
            storage = layer.kv_cache.untyped_storage()
            # Whole pages only, since the others are shared with the heap.
            first = -(-storage.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
            size = (storage.data_ptr() + storage.nbytes() - first) // mmap.PAGESIZE * mmap.PAGESIZE
            arguments = ctypes.c_void_p(first), ctypes.c_size_t(size), protection
            assert ctypes.CDLL(None).mprotect(*arguments) == 0


class CountingWorker(InterpreterWorker):
    """Keeps its memory in sleep, and notes what it would have given up. It needs an `Inspector`."""

    def sleep(self, level=1):
        self._dirty_blocks = self.count_dirty_blocks()

    def wake_up(self, tags=None):
        pass

    def dirty_blocks_at_sleep(self):
        return self._dirty_blocks
