"""Typed calls over vLLM's RPC, which itself takes a method's name as a string.

A call is declared once, as a function with no body. mypy then checks both its handler and its
callers against that declaration.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Concatenate, Generic, ParamSpec, TypeVar, cast

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.engine import can_queue_calls
from kvscrub.plugin.compat.protocols import EngineCore, Executor, WorkerGroup, WorkerWrapperBase

P = ParamSpec("P")
R = TypeVar("R")

_PREFIX = "kvscrub_"


class _Call(Generic[P, R]):
    def __init__(self, declaration: Callable[P, R]) -> None:
        """Only positional arguments are sent, so end the declaration's parameters with `/`."""
        self.method = _PREFIX + declaration.__name__


class EngineCall(_Call[P, R]):
    """Runs on the engine core's own thread, between steps. Its values must fit msgpack."""

    def add_handler(self, engine: EngineCore, handler: Callable[P, R | Future[R]]) -> None:
        """If the handler returns a future, vLLM answers the caller when that completes."""
        setattr(engine, self.method, handler)


class WorkerCall(_Call[P, R]):
    """Runs on every worker, behind the steps that are in flight. Its values are pickled."""

    def add_handler(
        self,
        wrapper_class: type[WorkerWrapperBase],
        handler: Callable[Concatenate[WorkerWrapperBase, P], R],
    ) -> None:
        setattr(wrapper_class, self.method, handler)


def call_workers(
    workers: WorkerGroup, call: WorkerCall[P, R], /, *args: P.args, **kwargs: P.kwargs
) -> list[R]:
    """Make the call on every worker, and return their answers in the order of their ranks."""
    return cast("list[R]", workers.collective_rpc(call.method, args=args))


def start_call(
    executor: Executor, call: WorkerCall[P, R], /, *args: P.args, **kwargs: P.kwargs
) -> Future[list[R]]:
    """Queue the call behind the steps in flight. Wait for it only if the executor cannot queue."""
    answers: Future[list[R]]
    if can_queue_calls(executor):
        answers = require(executor, "collective_rpc")(call.method, args=args, non_block=True)
    else:
        answers = Future()
        answers.set_result(call_workers(executor, call, *args, **kwargs))
    return answers


def is_kvscrub_call(method: object) -> bool:
    """`method` is what `collective_rpc` was given: a name or a function."""
    return isinstance(method, str) and method.startswith(_PREFIX)
