"""The routes and the counters, over real HTTP on loopback."""

import json
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from typing import get_args
from unittest.mock import ANY

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvscrub.plugin.messages.checksums import When
from tests import public_keys
from tests.engines import inspector, scenarios
from tests.engines.processes import FORKED
from tests.engines.releases import RELEASE
from tests.engines.server import serving

pytestmark = pytest.mark.skipif(RELEASE < (0, 26), reason="this release has no endpoint plugins")

PROMPT = scenarios.random_prompt(1, 17)
ROUTES = [
    ("GET", "/v1/kvscrub/status"),
    ("GET", "/v1/kvscrub/audit"),
    ("POST", "/v1/kvscrub/reset"),
    ("POST", "/v1/kvscrub/audit"),
    ("POST", "/v1/kvscrub/forget"),
]
STATUS, AUDIT, RESET, AUDIT_OF_SALT, FORGET = ROUTES
SALT = "sésame of a tenant"
ADMIN_KEY = "Clé d'admin"


def with_plugins(environment, *names):
    return environment | FORKED | {"VLLM_PLUGINS": ",".join([*names, "kvscrub_interpreter"])}


def cleared(server, cause):
    (worker,) = server.json(*STATUS)["workers"]
    return worker["cleared_by_cause"][cause]["blocks"]


def series(server, name):
    """The labels and the value of each."""
    families = text_string_to_metric_families(server.call("GET", "/metrics", with_key=False)[1])
    return [(s.labels, s.value) for family in families for s in family.samples if s.name == name]


def counters(server):
    _, text = server.call("GET", "/metrics", with_key=False)
    return {
        (sample.name, *sorted(sample.labels.items())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name.startswith("kvscrub_") and family.type == "counter"
    }


def check_that_the_key_is_needed(server):
    assert [server.call(*route, with_key=False)[0] for route in ROUTES] == [401] * len(ROUTES)


def check_that_all_but_status_need_the_admin_key(server):
    for server.admin_key in ("", "secret", ADMIN_KEY.lower(), ADMIN_KEY[:-1]):
        answers = [server.call(*route) for route in ROUTES]
        assert [status for status, _ in answers] == [200, 403, 403, 403, 403]
        assert "d'admin" not in str(answers)
    # A client may have read the same env file as the server, with or without its quotes.
    for server.admin_key in (f'"{ADMIN_KEY}"', ADMIN_KEY):
        assert server.call(*AUDIT)[0] == 200
    assert cleared(server, "reset") == 0


def health(server):
    status, text = server.call("GET", "/kvscrub/health", with_key=False)
    assert json.loads(text) == {"protected": status == 200}
    return status


def check_that_health_follows_the_worker(server, flag):
    def rpc(method, *args):
        server.json("POST", "/collective_rpc", {"method": method, "args": args})

    def is_reported_as(status, gauge):
        line = f'kvscrub_protected{{engine="0",rank="0"}} {gauge}'
        return health(server) == status and line in server.call("GET", "/metrics")[1]

    assert is_reported_as(200, 1)
    assert server.json("GET", "/kvscrub/ready", with_key=False) == {
        "ready": True,
        "protected": True,
    }
    assert server.run_status_command("secret") == (0, "routes")
    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(rpc, "block_while_file_exists", str(flag))
        server.wait_until(flag.exists)
        assert is_reported_as(200, 1), "neither waits for the engine"
        flag.unlink()
        blocked.result()

    rpc("stop_clearing")
    server.complete(PROMPT)
    server.wait_until(lambda: is_reported_as(503, 0))
    assert server.call("GET", "/kvscrub/ready", with_key=False)[0] == 503
    assert server.run_status_command("secret") == (1, "routes")
    assert server.run_status_command() == (1, "metrics")


def check_that_bad_options_reset_nothing(server):
    method, path = RESET
    for query, body in [
        ("?abort=maybe", None),
        ("?abrot=true", None),
        ("?abort=true", {"abort": False}),
        ("", "abort"),
        ("", "[true]"),
    ]:
        status, text = server.call(method, path + query, body)
        assert (status, "abort" in text or "twice" in text) == (400, True)
    assert cleared(server, "reset") == 0


def check_that_a_large_body_is_refused(server):
    piece = b" " * 2**20
    # An iterator is sent in chunks, with no Content-Length.
    for body in (piece * 30, iter([piece] * 30)):
        status, text = server.call(*RESET, body)
        assert (status, "larger than 1 MiB" in text) == (413, True)
    assert cleared(server, "reset") == 0


def check_that_the_open_routes_do_not_show(server, request_id):
    seen = [server.call("GET", path)[1] for path in (STATUS[1], "/kvscrub/health", "/metrics")]
    assert request_id not in "".join(seen)


def check_that_a_salt_is_forgotten_and_never_repeated(server):
    method, path = FORGET
    for query, body in [
        ("", None),
        ("", SALT.encode()),
        ("", json.dumps(SALT)),
        ("", {SALT: True}),
        ("", {"cache_salt": ""}),
        ("", {"cache_salt": [SALT]}),
        ("", {"cache_salt": 5}),
        ("", {"cache_salt": SALT, "reason": SALT * 20}),
        ("", {"cache_salt": SALT, "abort": SALT}),
        ("", '{"cache_salt": "one", "cache_salt": "another"}'),
        ("?cache_salt=in-a-url", None),
    ]:
        status, text = server.call(method, path + query, body)
        assert (status, "tenant" in text) == (400, False)
    assert server.call("GET", f"{AUDIT[1]}?cache_salt=in-a-url")[0] == 400

    body, before = {"cache_salt": SALT}, cleared(server, "allocate")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.choice, PROMPT, 45, request_id="private-id", **body)
        server.wait_until(lambda: cleared(server, "allocate") > before)
        status, text = server.call(*FORGET, body)
        check_that_the_open_routes_do_not_show(server, "private-id")
        assert (status, "1 request with that salt is unfinished" in text) == (409, True)
        assert server.json(*AUDIT_OF_SALT, body)["held_blocks"]
        receipt = server.json(*FORGET, body | {"abort": True, "reason": "ticket 7"})
        assert running.result()["finish_reason"] == "abort"
    public_keys.assert_has_keys(receipt, public_keys.RECEIPT)
    assert receipt["reason"] == "ticket 7"
    assert (receipt["aborted_requests"], receipt["blocks"]) == (1, cleared(server, "forget"))
    assert server.json(*AUDIT_OF_SALT, body) == public_keys.EMPTY_AUDIT
    assert json.dumps(receipt)[1:].partition(",")[0] in server.log
    assert "of a tenant" not in server.log + server.call("GET", "/metrics")[1]


def check_that_the_commands_use_the_routes(server):
    server.choice(PROMPT, 1, cache_salt=SALT)
    audit = server.run_admin_command("audit", "--salt-file=-", salt=SALT)["audit"]
    receipt = server.run_admin_command("forget", "--reason=ticket 8", salt=SALT)["receipt"]
    assert (audit["cached_blocks"], receipt["salt_seen"], receipt["reason"]) == (
        1,
        True,
        "ticket 8",
    )
    assert server.json(*AUDIT_OF_SALT, {"cache_salt": SALT})["cached_blocks"] == 0
    assert server.run_admin_command("reset")["report"]["connectors_not_reset"] == []


def reset_during(server, tokens, *reset, **options):
    before = cleared(server, "allocate")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.choice, PROMPT, tokens)
        server.wait_until(lambda: cleared(server, "allocate") > before)
        server.json(*reset, **options)
        return running.result()


def check_the_counters(server):
    (worker,) = server.json(*STATUS)["workers"]
    expected = {
        (f"kvscrub_{unit}_cleared_total", ("cause", cause), ("engine", "0"), ("rank", "0")): value
        for cause, count in worker["cleared_by_cause"].items()
        for unit, value in count.items()
    }
    assert len(expected) == 14
    assert sum(map(bool, expected.values())) == 8
    expected |= {("kvscrub_nan_requests_total", ("outcome", o)): 0 for o in worker["nan_requests"]}
    expected |= {("kvscrub_corrupt_blocks_total", ("when", when)): 0 for when in get_args(When)}
    expected[("kvscrub_unverified_loads_total",)] = 0
    assert worker["unsalted_requests"] == 3, "a fourth had a salt"
    expected[("kvscrub_unsalted_requests_total",)] = 3
    verified = worker["verified_blocks"]
    assert verified["finish"]
    expected |= {("kvscrub_blocks_verified_total", ("when", w)): n for w, n in verified.items()}
    server.wait_until(lambda: counters(server) == expected)


def check_the_gauges(server):
    (worker,) = server.json(*STATUS)["workers"]
    settings = worker["settings"]
    in_force = {"mode": "free", "backend": "cuda", "verify": "on", "scrub_period": "off"}
    assert settings.items() >= in_force.items()
    assert series(server, "kvscrub_info") == [
        (settings | {"version": metadata.version("kvscrub")}, 1)
    ]

    assert worker["cached_blocks"]
    cached = [({"engine": "0"}, worker["cached_blocks"])]
    server.wait_until(lambda: series(server, "kvscrub_cached_blocks") == cached)
    age = worker["oldest_cached_seconds"]
    server.wait_until(lambda: series(server, "kvscrub_oldest_cached_seconds")[0][1] > age)
    assert series(server, "kvscrub_retention_seconds") == []


def test_the_routes_of_a_protected_server(cpu_host, cpu_environment, tmp_path):
    """One test, because a server is slow to start."""
    environment = with_plugins(cpu_environment, "kvscrub", "kvscrub_routes") | {
        "KVSCRUB_MODE": "free",
        "KVSCRUB_ADMIN_KEY": f' "{ADMIN_KEY}"\r\n',
        "VLLM_SERVER_DEV_MODE": "1",
        "PROMETHEUS_MULTIPROC_DIR": str(tmp_path),
        # The background check would keep the counters moving.
        "KVSCRUB_SCRUB_PERIOD": "off",
    }
    options = cpu_host.engine_defaults | {
        "api_key": "secret",
        "worker_extension_cls": inspector.NAME,
    }
    with serving(cpu_host.model("dense"), options, environment, tmp_path) as server:
        assert "kvscrub's routes" not in server.log
        assert "are closed" not in server.log
        check_that_the_key_is_needed(server)
        check_that_all_but_status_need_the_admin_key(server)
        check_that_bad_options_reset_nothing(server)
        check_that_a_large_body_is_refused(server)
        assert "requestBody" in server.json("GET", "/openapi.json")["paths"][FORGET[1]]["post"]

        recomputed = reset_during(server, 12, *RESET)["token_ids"]
        assert [recomputed] == cpu_host.transformers_answers("dense", [PROMPT], 12)
        # As `curl -d` sends it.
        form = {"content_type": "application/x-www-form-urlencoded"}
        assert reset_during(server, 45, *RESET, {"abort": True}, **form)["finish_reason"] == "abort"
        assert server.complete(PROMPT) == recomputed[:3]

        cached = {"cached_blocks": 1, "oldest_cached_seconds": ANY, "verified_blocks": 1}
        assert server.json(*AUDIT) == public_keys.EMPTY_AUDIT | cached
        check_that_a_salt_is_forgotten_and_never_repeated(server)
        check_the_counters(server)
        check_the_gauges(server)

        server.call("POST", "/sleep?level=1")
        for route in (AUDIT, RESET):
            status, text = server.call(*route)
            assert status == 409
            assert "the cache is asleep" in json.loads(text)["error"]["message"]
        server.call("POST", "/wake_up")
        assert server.complete(PROMPT) == recomputed[:3]

        check_that_the_commands_use_the_routes(server)
        check_that_health_follows_the_worker(server, tmp_path / "blocked")
        assert "d'admin" not in server.log


@pytest.mark.slow
@pytest.mark.skipif(RELEASE < (0, 35), reason="slow, and the same in every release")
def test_routes_without_the_plugin_or_a_key_say_so(cpu_host, cpu_environment, tmp_path):
    environment = with_plugins(cpu_environment, "kvscrub_routes")
    options = cpu_host.engine_defaults | {"api_key": ""}
    with serving(cpu_host.model("dense"), options, environment, tmp_path) as server:
        assert health(server) == server.call("GET", "/kvscrub/ready")[0] == 503
        assert "kvscrub's routes are on, but it is NOT protecting" in server.log
        assert "are closed, because KVSCRUB_ADMIN_KEY is not set" in server.log
        (worker,) = server.json(*STATUS)["workers"]
        assert (worker["mode"], worker["protected"]) == ("off", False)
        for route in (AUDIT, RESET, AUDIT_OF_SALT, FORGET):
            status, text = server.call(*route)
            assert (status, "KVSCRUB_ADMIN_KEY is not set" in text) == (403, True)
