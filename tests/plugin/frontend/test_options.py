"""What the routes refuse before they reach an engine. `test_routes.py` uses a real server."""

import asyncio
import json

import pytest
from fastapi import FastAPI
from httpx import ASGITransport, AsyncClient

from kvscrub.plugin.frontend.options import ForgetOptions
from kvscrub.plugin.frontend.routes import Routes

MIB, CHUNK = 2**20, 2**16
ADMIN_ROUTES = [("GET", "audit"), ("POST", "audit"), ("POST", "forget"), ("POST", "reset")]
each_admin_route = pytest.mark.parametrize("route", ADMIN_ROUTES, ids=" ".join)


@pytest.fixture(autouse=True)
def admin_key(monkeypatch):
    monkeypatch.setenv("KVSCRUB_ADMIN_KEY", "key")


def app_without_engine():
    Routes().attach_router(app := FastAPI())
    app.state.kvscrub_engine = None
    return app


def send(route, body, key="key", is_chunked=False):
    """The status, the text, and how many bytes of the body the server has read."""
    bytes_read = 0

    async def chunks():
        nonlocal bytes_read
        for start in range(0, len(body), CHUNK):
            bytes_read = min(start + CHUNK, len(body))
            yield body[start:bytes_read]

    async def request():
        headers = {"X-Kvscrub-Key": key} | (
            {} if is_chunked else {"Content-Length": str(len(body))}
        )
        transport, (method, name) = ASGITransport(app_without_engine()), route
        async with AsyncClient(transport=transport, base_url="http://test/v1/kvscrub") as client:
            return await client.request(method, name, content=chunks(), headers=headers)

    answer = asyncio.run(request())
    return answer.status_code, answer.text, bytes_read


@each_admin_route
@pytest.mark.parametrize("setting", [None, "", " \n"])
def test_a_route_is_closed_without_the_setting(monkeypatch, route, setting):
    monkeypatch.delenv("KVSCRUB_ADMIN_KEY")
    if setting is not None:
        monkeypatch.setenv("KVSCRUB_ADMIN_KEY", setting)
    for key in ("", "key"):
        status, text, bytes_read = send(route, b"{}", key)
        assert (status, "KVSCRUB_ADMIN_KEY is not set" in text, bytes_read) == (403, True, 0)


@each_admin_route
def test_a_wrong_key_is_refused_before_the_body_is_read(route):
    status, text, bytes_read = send(route, b" " * 2 * MIB, "another")
    assert (status, "X-Kvscrub-Key" in text, bytes_read) == (403, True, 0)


@each_admin_route
@pytest.mark.parametrize(("is_chunked", "expected"), [(False, 0), (True, MIB + CHUNK)])
def test_a_large_body_is_not_read_to_its_end(route, is_chunked, expected):
    status, text, bytes_read = send(route, b" " * 2 * MIB, is_chunked=is_chunked)
    assert (status, "1 MiB" in text, bytes_read) == (413, True, expected)


@pytest.mark.parametrize("is_chunked", [False, True])
def test_the_limit_is_exact(is_chunked):
    body = b'{"cache_salt": "tenant"}'.ljust(MIB)
    assert "has no engine" in send(("POST", "forget"), body, is_chunked=is_chunked)[1]
    assert send(("POST", "forget"), body + b" ", is_chunked=is_chunked)[0] == 413


def test_unknown_keys_never_reach_pydantic(monkeypatch):
    """It would make an error for each one, on the event loop."""
    monkeypatch.setattr(ForgetOptions, "model_validate", lambda options: pytest.fail("validated"))
    body = json.dumps({f"tenant{i}": 0 for i in range(50_000)}).encode()
    status, text, _ = send(("POST", "forget"), body)
    assert (status, "tenant" in text) == (400, False)


def test_the_schema_has_the_options_the_key_and_the_errors():
    document = app_without_engine().openapi()
    ((scheme_name, scheme),) = document["components"]["securitySchemes"].items()
    assert (scheme["in"], scheme["name"]) == ("header", "X-Kvscrub-Key")
    options = {}
    for method, name in ADMIN_ROUTES:
        operation = document["paths"][f"/v1/kvscrub/{name}"][method.lower()]
        assert operation["security"] == [{scheme_name: []}]
        assert operation["responses"].keys() == {"200", "400", "401", "403", "409", "413"}
        if body := operation.get("requestBody"):
            schema = body["content"]["application/json"]["schema"]
            options[name] = body["required"], list(schema["properties"])
    assert options == {
        "audit": (True, ["cache_salt"]),
        "forget": (True, ["cache_salt", "abort", "reason"]),
        "reset": (False, ["abort"]),
    }
    assert "503" in document["paths"]["/kvscrub/health"]["get"]["responses"]
