import base64
import json
import socket
import subprocess
import sys
from importlib import metadata

import pytest
from prometheus_client import generate_latest

from kvscrub.commands.cli import main
from kvscrub.plugin.frontend.metrics import Exporter
from kvscrub.plugin.messages.status import status_when_off

ROUTE, METRICS = "/v1/kvscrub/status", "/metrics"
OFF = status_when_off(1) | {"settings": {"mode": "off", "strict": "off"}}
PROTECTED = status_when_off(0) | {"mode": "free", "protected": True, "backend": "cuda"}
PROTECTED |= {"settings": {"mode": "free", "strict": "off"}}
STOCK_METRICS = '# TYPE vllm:num_requests_running gauge\nvllm:num_requests_running{engine="0"} 0\n'
COUNTERS = """\
kvscrub_blocks_cleared_total{cause="allocate",engine="0",rank="0"} 1000.0
kvscrub_blocks_cleared_total{cause="free",engine="0",rank="0"} 500.0
kvscrub_blocks_cleared_created{cause="free",engine="0",rank="0"} 1.7e+09
kvscrub_bytes_cleared_total{cause="free",engine="0",rank="0"} 3e+06
kvscrub_nan_requests_total{outcome="recovered"} 1.0
kvscrub_blocks_verified_total{when="hit"} 9.0
"""


def gauges(*values):
    return STOCK_METRICS + "".join(
        f'kvscrub_protected{{engine="{engine}",rank="0"}} {value}\n'
        for engine, value in enumerate(values)
    )


@pytest.fixture
def status(server, capsys):
    def run(*flags, url=server.address):
        return main(["status", url, *flags]), "".join(capsys.readouterr())

    return run


def test_it_reports_the_routes_answer(server, status):
    busy = PROTECTED | {"blocks_cleared": 1500, "bytes_cleared": 3000000}
    busy |= {"details": {"graph_guard": "on"}, "pauses": [{"holder": "reset", "seconds": 2.54}]}
    busy |= {"verify": "on", "verified_blocks": {"hit": 90, "load": 0, "scrub": 7}}
    busy |= {"corrupt_blocks": {"hit": 1, "load": 0}, "unverified_loads": 3}
    workers = [busy, OFF | {"limits": ["a second pool"], "nan_requests": {"recovered": 2}}]
    server.answers[ROUTE] = {"workers": workers}
    assert status() == (
        1,
        f"Server    http://{server.address}\n"
        "Source    routes\n"
        "Worker    rank 0: protected, mode free, back end cuda, verify on, "
        "1,500 blocks cleared, 3,000,000 bytes cleared\n"
        "            graph_guard: on\n"
        "            paused by reset for 2.5 s\n"
        "            blocks verified: 90 hit, 7 scrub\n"
        "            CORRUPT blocks found: 1 hit\n"
        "            loads that could not be verified: 3\n"
        "            settings that differ: mode=free\n"
        "Worker    rank 1: NOT protected, mode off, verify off, "
        "0 blocks cleared, 0 bytes cleared\n"
        "            limit: a second pool\n"
        "            requests that met a NaN: 2 recovered\n"
        "            settings that differ: mode=off\n"
        "Settings  strict=off\n"
        "Result    NOT protected: only 1 of 2 workers report protection\n",
    )
    entry = {
        "url": f"http://{server.address}",
        "address": None,
        "ok": False,
        "error": None,
        "attempts": 1,
        "source": "routes",
        "routes_not_used_because": None,
        "protected": False,
        "workers": workers,
    }
    assert json.loads(status("--json")[1]) == entry | {"servers": [entry]}


@pytest.mark.parametrize(
    ("workers", "expected"), [([PROTECTED] * 2, 0), ([OFF, PROTECTED], 1), ([], 1)]
)
def test_the_routes_answer_decides(server, status, workers, expected):
    server.answers = {ROUTE: {"workers": workers}, METRICS: gauges(expected)}
    assert status()[0] == status("--json")[0] == expected


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (404, "HTTP 404"),
        (401, "VLLM_API_KEY"),
        (403, "VLLM_API_KEY"),
        (500, "HTTP 500"),
        ("<html>", "not JSON"),
    ],
)
def test_it_reads_the_metrics_if_the_route_fails(server, status, answer, reason):
    server.answers = {ROUTE: answer, METRICS: gauges(1.0, 1.0) + COUNTERS}
    code, text = status()
    assert code == 0
    assert "Source    metrics" in text
    assert reason in text
    assert "engine 0, rank 0: protected, 1,500 blocks cleared, 3,000,000 bytes cleared" in text
    report = json.loads(status("--json")[1])
    assert (report["source"], report["protected"]) == ("metrics", True)
    assert report["workers"][1] == {"engine": 1, "rank": 0, "protected": True}


@pytest.mark.parametrize("path", [ROUTE, METRICS])
@pytest.mark.parametrize("warnings", [["kvscrub is not tested with this."], []])
def test_it_says_when_the_release_is_untested(server, status, path, warnings):
    workers, exporter = [PROTECTED | {"untested": warnings}], Exporter()
    exporter.export({0: workers})
    server.answers[path] = {"workers": workers} if path == ROUTE else generate_latest().decode()
    exporter.export({})
    code, text = status()
    assert code == 0
    assert ("untested: kvscrub is not tested with this" in text) == bool(warnings)
    assert text.endswith("protected, on an UNTESTED release\n" if warnings else "protected\n")


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        (gauges(1, 0), "1 of 2 workers"),
        (gauges("NaN"), "0 of 1 workers"),
        (gauges(0) + gauges(1), "0 of 1 workers"),
        (STOCK_METRICS, "no sign of kvscrub"),
        (COUNTERS, "rank 0: protection not reported"),
    ],
)
def test_metrics_that_do_not_show_protection(server, status, metrics, expected):
    server.answers[METRICS] = metrics
    code, text = status()
    assert code == 1
    assert expected in text


@pytest.mark.parametrize(
    "answer",
    [
        "<html>Sign in</html>",
        pytest.param("[" * 5000, id="nested"),
        [],
        {"workers": {}},
        {"workers": [None]},
        {"workers": [{"rank": 0}]},
        {"workers": [PROTECTED | {"protected": "false"}]},
        {"workers": [PROTECTED | {"limits": 1}]},
        {"workers": [PROTECTED | {"pauses": [{"holder": "reset"}]}]},
        "kvscrub_protected 1\n",
        COUNTERS.replace("500.0", "+Inf"),
    ],
)
def test_a_wrong_answer_is_an_error(server, status, answer):
    server.answers = {ROUTE: answer, METRICS: answer}
    code, text = status()
    assert code == 1
    assert f"{ROUTE}: the answer is not " in text
    assert f"{METRICS}: the answer is not vLLM's metrics" in text


def endless(handler):
    handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
    while not handler.server.stopped.is_set():
        handler.wfile.write(b"#" * 2**20)


def cut_short(handler):
    handler.reply(200, gauges(1), **{"content-length": len(gauges(1, 0))})


def not_http(handler):
    handler.wfile.write(b"\x1b[2JSSH-2.0\r\n")


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (404, "HTTP 404"),
        (endless, "larger than 32 MiB"),
        (cut_short, "not complete, valid HTTP"),
        (not_http, "not complete, valid HTTP"),
    ],
)
def test_a_failed_transfer_is_an_error(server, status, answer, reason):
    server.answers[METRICS] = answer
    code, text = status()
    assert code == 1
    assert reason in text.partition(METRICS)[2]


def silent(handler):
    handler.server.stopped.wait()


def never_ending_header(handler):
    handler.wfile.write(b"HTTP/1.0 200 OK\r\nName: ")
    while not handler.server.stopped.wait(0.005):
        handler.wfile.write(b"x")


@pytest.mark.parametrize("answer", [silent, never_ending_header])
def test_it_gives_up_on_a_server_that_hangs(server, status, answer):
    server.answers = {ROUTE: answer, METRICS: answer}
    code, text = status("--timeout", "1")
    assert (code, "FAILED: no complete answer in 0.5 s" in text) == (1, True)


def test_a_closed_port_is_an_error(status):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        code, text = status(url=f"127.0.0.1:{not_listening.getsockname()[1]}")
    assert code == 1
    assert "Connection refused" in text


def test_a_proxy_that_is_not_http_is_an_error(server, status, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", f"socks5://{server.address}")
    code, text = status()
    assert code == 2
    assert "socks5" in text


def test_the_key_goes_only_to_the_route_and_follows_no_redirect(server, status, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", " s3cret\n")
    server.answers = {f"/llama{ROUTE}": 307, f"/llama{METRICS}": 302}
    code, text = status(url=f"{server.address}/llama/v1/")
    assert server.asked == [(f"/llama{ROUTE}", "Bearer s3cret"), (f"/llama{METRICS}", None)]
    assert code == 1
    assert "redirect" in text


def test_a_password_is_sent_as_basic_authentication_and_not_printed(server, status):
    code, text = status(url=f"me:s3cret%2F@{server.address}")
    basic = "Basic " + base64.b64encode(b"me:s3cret/").decode()
    assert server.asked == [(ROUTE, basic), (METRICS, basic)]
    assert code == 1
    assert "s3cret" not in text


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_the_servers_text_has_no_control_character_or_secret(server, status, monkeypatch, flags):
    monkeypatch.setenv("VLLM_API_KEY", "s3cret-key")
    text = "\x1b[2J\r\nResult\x07\x7f\x9b\u202e\ud800 s3cret-key s3cret-password"
    worker = {"mode": text, "limits": [text], "pauses": [{"holder": text, "seconds": 1}]}
    server.answers[ROUTE] = {"workers": [PROTECTED | worker | {"details": {"\x1b": text}}]}
    code, printed = status(*flags, url=f"me:s3cret-password@{server.address}")
    # The document has a single server's entry twice.
    assert (code, printed.count("[2J")) == (0, 8 if flags else 4)
    assert printed.replace("\n", "").isprintable()
    assert "\nResult\\" not in printed
    assert "s3cret" not in printed


def test_a_key_that_cannot_be_a_header_is_not_printed(server, status, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "s3cret\nkey")
    code, text = status()
    assert (code, server.asked) == (2, [])
    assert "VLLM_API_KEY" in text
    assert "s3cret" not in text


def test_a_key_given_as_a_flag_is_not_printed(status, capsys):
    with pytest.raises(SystemExit, match="2"):
        status("--api-key", "s3cret")
    error = capsys.readouterr().err
    assert "VLLM_API_KEY" in error
    assert "s3cret" not in error


def test_it_needs_neither_torch_nor_vllm(server):
    server.answers[METRICS] = gauges(1)
    program = "import sys; sys.modules.update(torch=None, vllm=None); import kvscrub.__main__"
    printed = subprocess.check_output([sys.executable, "-c", program, "status", server.address])
    assert printed.endswith(b"Result    every worker is protected\n")


@pytest.mark.parametrize(("counters", "is_off"), [(COUNTERS, False), ("", True)])
def test_metrics_with_no_nan_counter_show_that_recovery_is_off(server, status, counters, is_off):
    server.answers = {METRICS: gauges(1) + counters}
    assert ("nan_recovery: off" in status()[1]) == is_off


def test_many_servers_share_one_table_that_shows_where_they_differ(
    start_server, closed_address, kvscrub
):
    settings = {"mode": "free", "strict": "on"}
    routes = start_server({ROUTE: {"workers": [PROTECTED | {"settings": settings}] * 2}}).address
    info = 'kvscrub_info{mode="allocate",strict="on"} 1\n'
    metrics = start_server({METRICS: gauges(1) + info}).address
    stock = start_server({METRICS: STOCK_METRICS}).address
    code, text, _ = kvscrub("status", routes, metrics, stock, closed_address)
    assert code == 1
    assert [" ".join(line.split()) for line in text.splitlines()] == [
        "Server Outcome Protected workers Source",
        f"http://{routes} protected 2 of 2 routes",
        "settings that differ: mode=free",
        f"http://{metrics} protected 1 of 1 metrics",
        "settings that differ: mode=allocate",
        f"http://{stock} NOT protected 0 of 0 metrics",
        "NOT protected: the metrics show no sign of kvscrub",
        f"http://{closed_address} FAILED",
        "Connection refused",
        "",
        "Settings strict=on",
        "Result NOT protected: only 2 of 4 servers report protection",
    ]
    for urls, is_protected in [([routes, metrics], True), ([routes, closed_address], False)]:
        code, text, _ = kvscrub("status", "--json", *urls)
        assert (code == 0, json.loads(text)["protected"]) == (is_protected, is_protected)


def test_a_server_that_is_scaling_is_asked_again(server, status):
    def refuse_once(handler):
        server.answers[ROUTE] = {"workers": [PROTECTED]}
        handler.reply(503)

    server.answers = {ROUTE: refuse_once, METRICS: 503}
    assert status()[0] == 0


def test_the_settings_come_from_the_metrics_too(server, status):
    exporter = Exporter()
    exporter.export({0: [PROTECTED], 1: [OFF]})
    server.answers[METRICS] = generate_latest().decode()
    exporter.export({})
    text = status()[1]
    assert f"protected, kvscrub {metadata.version('kvscrub')}" in text
    assert "Settings  mode=free or off\n          strict=off\n" in text


@pytest.mark.parametrize(("mode", "expected"), [("off", 0), ("'false'", 0), ("free", 1), ("", 1)])
def test_a_probe_passes_after_a_rollback(server, status, monkeypatch, mode, expected):
    monkeypatch.setenv("KVSCRUB_MODE", mode)
    assert status("--ready")[0] == 1, "the server must still answer"
    server.answers[METRICS] = STOCK_METRICS
    code, text = status("--ready")
    assert (code, "NOT protected" in text, status()[0]) == (expected, True, 1)
