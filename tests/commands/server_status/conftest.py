import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.headers["Authorization"]))
        answer = self.server.answers.get(self.path, 404)
        with contextlib.suppress(ConnectionError):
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


@pytest.fixture
def server(monkeypatch):
    """Each path in its `answers` has a status code, a text, JSON, or a function of the handler."""
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answers, server.asked, server.stopped = {}, [], threading.Event()
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.002]).start()
        yield server
        server.stopped.set()
        server.shutdown()
