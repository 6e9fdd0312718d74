"""Runs `kvscrub check URL`."""

import argparse
import asyncio
import json
import sys
import tempfile

from tqdm import tqdm

from kvscrub.commands.client.address import parse_address
from kvscrub.commands.client.http import API_KEY, Client, RequestError, read_api_key
from kvscrub.commands.live_check.experiment import Experiment
from kvscrub.commands.live_check.plan import Plan
from kvscrub.commands.live_check.report import describe_load, describe_result
from kvscrub.commands.live_check.result import Document, judge
from kvscrub.commands.live_check.script import script_for
from kvscrub.commands.live_check.server import Server, find_model
from kvscrub.commands.live_check.trials import BYSTANDER_TOKENS

_EXIT_STATUS = {"planned": 0, "clean": 0, "faulty": 1, "stopped": 1, "inconclusive": 2}
_LOGGED_PROGRESS_SECONDS = 30


def run_live_check(options: argparse.Namespace) -> int:
    result = asyncio.run(check(options))
    if options.json:
        print(json.dumps(result))
    elif "hits" in result:
        print(describe_result(result))
        if result["findings"]:
            _save_script(result)
    elif result["error"]:
        print(f"kvscrub: {result['url']}: {result['error']}", file=sys.stderr)
    return _EXIT_STATUS[result["verdict"]]


async def check(options: argparse.Namespace) -> Document:
    address = parse_address(options.url)
    async with Client(address, read_api_key()) as client:
        try:
            plan = Plan.of(options, await find_model(client, options.model))
        except RequestError as error:
            return {"url": address.url, "verdict": "stopped", "error": _explain(error)}
        stated = {"url": address.url, "model": plan.model, "seed": plan.seed, "load": _load(plan)}
        print(describe_load(stated), file=sys.stderr)
        if options.dry_run:
            return stated | {"verdict": "planned", "error": None}

        interval = 0.1 if sys.stderr.isatty() else _LOGGED_PROGRESS_SECONDS
        with tqdm(total=plan.usual_requests, unit="request", mininterval=interval) as progress:
            server = Server(client, plan.model, plan.concurrency, progress)
            experiment, stopped_by = Experiment(server, plan), None
            try:
                await experiment.run()
                progress.total = progress.n
            except RequestError as error:
                stopped_by = _explain(error)
    sent = {"requests": server.num_requests, "prompt_tokens": server.num_prompt_tokens}
    return stated | {"sent": sent} | judge(experiment, stopped_by)


def _load(plan: Plan) -> Document:
    return {
        "usual_requests": plan.usual_requests,
        "most_requests": plan.most_requests,
        "concurrency": plan.concurrency,
        "most_prompt_tokens": plan.longest,
        "most_answer_tokens": BYSTANDER_TOKENS,
    }


def _explain(error: RequestError) -> str:
    text = f"{error}: {error.detail!a}" if error.detail else str(error)
    if error.http_status == 401:
        return f"{text}; put the server's API key in {API_KEY}"
    if error.http_status == 400 and "context length" in error.detail:
        return f"{text}; lower --max-prompt-tokens"
    return text


def _save_script(result: Document) -> None:
    # A pod's working directory is often read-only.
    try:
        with tempfile.NamedTemporaryFile(
            "w", prefix="kvscrub-findings-", suffix=".sh", delete=False
        ) as file:
            file.write(script_for(result))
    except OSError as error:
        print(f"\nThe requests could not be saved ({error.strerror}). --json prints them.")
    else:
        print(f"\nTo send the findings' requests again: sh {file.name}")
