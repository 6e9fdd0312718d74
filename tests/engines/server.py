"""A real `vllm serve` on loopback."""

import http.client
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import pytest

from tests.engines.host import process_group
from tests.engines.scenarios import ANSWER_TOKENS

PATIENCE_SECONDS = 300
_VLLM_SERVE = (sys.executable, "-m", "vllm.entrypoints.cli.main", "serve")


@contextmanager
def serving(model, options, environment, scratch, program=_VLLM_SERVE):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    flags = {"skip_tokenizer_init": True} | options | {"host": "127.0.0.1", "port": port}
    command = [*program, model]
    for name, value in flags.items():
        if value is not False:
            command += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    log = scratch / "server.log"
    with (
        log.open("wb") as output,
        process_group(command, env=environment, stdout=output, stderr=subprocess.STDOUT) as process,
    ):
        key = options.get("api_key") or environment.get("VLLM_API_KEY")
        server = Server(process, port, key, log)
        server.admin_key = environment.get("KVSCRUB_ADMIN_KEY", "").strip()
        server.wait_until(server.is_listening)
        yield server


class Server:
    admin_key = ""

    def __init__(self, process, port, key, log):
        self._process, self._port, self._key, self._log = process, port, key, log

    @property
    def url(self):
        return f"http://127.0.0.1:{self._port}"

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def call(self, method, path, body=None, *, with_key=True, content_type="application/json"):
        """Returns the status and the text."""
        headers = {"Content-Type": content_type}
        if with_key and self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        if self.admin_key:
            headers["X-Kvscrub-Key"] = self.admin_key.encode()
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE_SECONDS)
        with closing(connection):
            text = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method, path, text, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def json(self, *args, **kwargs):
        status, text = self.call(*args, **kwargs)
        assert status == 200, text
        return json.loads(text)

    def complete(self, prompt, tokens=ANSWER_TOKENS):
        return self.choice(prompt, tokens)["token_ids"]

    def choice(self, prompt, tokens, **options):
        greedy = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True}
        body = {"prompt": prompt, "return_token_ids": True} | greedy | options
        return self.json("POST", "/v1/completions", body)["choices"][0]

    def run_status_command(self, key=""):
        """The exit status of `kvscrub status`, and the source that it used."""
        command = [sys.executable, "-m", "kvscrub", "status", "--json", self.url]
        done = subprocess.run(
            command, env=os.environ | {"VLLM_API_KEY": key}, stdout=subprocess.PIPE
        )
        return done.returncode, json.loads(done.stdout)["source"]

    def run_admin_command(self, command, *flags, salt=""):
        """This server's entry in the document of `kvscrub audit`, `reset` or `forget`."""
        keys = {"VLLM_API_KEY": self._key or "", "KVSCRUB_ADMIN_KEY": self.admin_key}
        line = [sys.executable, "-m", "kvscrub", command, "--json", self.url, *flags]
        output = subprocess.check_output(line, env=os.environ | keys, input=salt.encode())
        return json.loads(output)["servers"][0]

    def is_listening(self):
        # Until the server has bound the port, something else can be listening there.
        if "Application startup complete" not in self.log:
            return False
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self._port)) == 0

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            if condition():
                return
            time.sleep(0.1)
        pytest.fail(f"the server did not get there:\n{self.log[-6000:]}")
