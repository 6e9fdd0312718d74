"""vLLM's real routes on loopback, in the process of the test that holds their `AsyncLLM`."""

import asyncio
import socket
from contextlib import asynccontextmanager
from importlib import import_module

import openai
import uvicorn

from tests.engines.releases import RELEASE


def _parse_flags(model, flags):
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    package = "common" if RELEASE >= (0, 33) else "launchers" if RELEASE >= (0, 30) else "openai"
    cli_args = import_module(f"vllm.entrypoints.{package}.cli_args")
    return cli_args.make_arg_parser(FlexibleArgumentParser()).parse_args(["--model", model, *flags])


@asynccontextmanager
async def client_of(llm, flags=()):
    """Yields an OpenAI client."""
    from vllm.entrypoints.openai.api_server import build_app, init_app_state

    args, tasks = _parse_flags(llm.model_config.model, flags), await llm.get_supported_tasks()
    app = build_app(args, tasks, llm.model_config)
    await init_app_state(llm, app.state, args, tasks)
    server = app.state.server = uvicorn.Server(
        uvicorn.Config(app, lifespan="off", access_log=False)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        serving = asyncio.create_task(server.serve([listener]))
        try:
            async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
                yield client
        finally:
            server.should_exit = server.force_exit = True
            await serving
