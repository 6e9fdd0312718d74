"""Small HTTP servers on loopback, for the answers that no real vLLM gives on demand."""

import contextlib
import io
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kvscrub.commands.cli import main


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.asked.append((self.path, self.headers["Authorization"]))
        self.server.received.append((self.headers, json.loads(body or "null")))
        with contextlib.suppress(ConnectionError):
            self.answer(self.server.answers.get(self.path, 404))

    do_POST = do_GET

    def answer(self, answer):
        if callable(answer):
            answer(self)
        elif isinstance(answer, int):
            self.reply(answer, location="/elsewhere")
        else:
            self.reply(200, answer if isinstance(answer, str) else json.dumps(answer))

    def reply(self, code, text="", **headers):
        self.send_response_only(code)
        for name, value in ({"content-length": len(text.encode())} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())


class IPv6Server(ThreadingHTTPServer):
    address_family = socket.AF_INET6


@pytest.fixture
def start_server(monkeypatch):
    """Each path in `answers` has a status code, a text, JSON, or a function of the handler."""
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.setenv("KVSCRUB_ADMIN_KEY", "key-of-admins")
    monkeypatch.setenv("no_proxy", "*")
    with contextlib.ExitStack() as stack:

        def start(answers=(), ip="127.0.0.1", port=0, tls=None):
            try:
                server = (IPv6Server if ":" in ip else ThreadingHTTPServer)((ip, port), Handler)
            except OSError:
                if ip == "::1":
                    pytest.skip("this machine has no IPv6")
                raise
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            server.answers, server.stopped = dict(answers), threading.Event()
            server.asked, server.received = [], []
            server.address = f"{f'[{ip}]' if ':' in ip else ip}:{server.server_port}"
            threading.Thread(target=stack.enter_context(server).serve_forever, args=[0.002]).start()
            stack.callback(server.shutdown)
            stack.callback(server.stopped.set)
            return server

        yield start


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def closed_address():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{not_listening.getsockname()[1]}"


@pytest.fixture
def names(monkeypatch):
    """Stands in for DNS: each name in this dict has those addresses, and no other name exists."""
    names, getaddrinfo = {}, socket.getaddrinfo

    def look_up(host, port, family=0, type=0, proto=0, flags=0):
        return [
            record
            for ip in names.get(host, [host])
            for record in getaddrinfo(ip, port, family, type, proto, socket.AI_NUMERICHOST)
        ]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return names


@pytest.fixture
def kvscrub(monkeypatch, capsys):
    """Runs the command, and returns its exit status, its output and its errors."""

    def run(*arguments, stdin=b"salt-of-acme\n"):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run
