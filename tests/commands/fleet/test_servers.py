"""Which servers the URLs stand for. Every address here is on loopback."""

import json
import ssl
import subprocess
import sys
import threading

import pytest

from tests.commands.fleet.answers import FORGET, FORGETS, RECEIPT

V4 = ["127.0.0.1", "127.0.0.2"]


@pytest.fixture
def pods(start_server):
    def start(*ips, **options):
        first = start_server(FORGETS, ips[0], **options)
        return [first, *(start_server(FORGETS, ip, first.server_port, **options) for ip in ips[1:])]

    return start


@pytest.fixture
def forget(kvscrub, names):
    """Returns the exit status, and each server's address and error."""

    def run(*urls):
        status, output, _ = kvscrub("forget", "--json", *urls)
        return status, [(each["address"], each["error"]) for each in json.loads(output)["servers"]]

    return run


def test_every_address_of_a_name_is_called_under_that_name(pods, names, forget):
    names["vllm.test"] = ips = [*V4, "::1"]
    servers = pods(*ips)
    url = f"vllm.test:{servers[0].server_port}"
    assert forget(url) == (0, [(ip, None) for ip in ips])
    assert [[headers["Host"] for headers, _ in each.received] for each in servers] == [[url]] * 3


def test_a_pod_that_is_down_is_named(pods, names, kvscrub):
    names["vllm.test"] = V4
    url = f"http://vllm.test:{pods(V4[0])[0].server_port}"
    status, output, _ = kvscrub("forget", url)
    assert status == 1
    assert f"{url} (127.0.0.2)    FAILED\n  Connection refused\n" in output
    assert "erased on 1 of 2 servers; 1 FAILED" in output


@pytest.mark.parametrize("listening", [["127.0.0.1"], ["::1"], ["127.0.0.1", "::1"]])
def test_localhost_is_one_server_whichever_family_listens(pods, names, forget, listening):
    names["localhost"] = ["::1", "127.0.0.1"]
    servers = pods(*listening)
    assert forget(f"localhost:{servers[0].server_port}") == (0, [(None, None)])
    assert sum(len(each.asked) for each in servers) == 1


def test_dual_stack_pods_are_called_in_one_family(pods, names, forget):
    # Loopback has one IPv6 address, but a mapped one leads there too.
    names["vllm.test"] = [*V4, "::1", "::ffff:127.0.0.3"]
    assert forget(f"vllm.test:{pods(*V4)[0].server_port}") == (0, [(ip, None) for ip in V4])
    status, called = forget(f"vllm.test:{pods('::1')[0].server_port}")
    assert (status, len(called), called[0]) == (1, 2, ("::1", None))


def test_a_server_that_is_named_twice_is_called_once(pods, names, forget):
    names["vllm.test"] = V4
    servers = pods(*V4)
    port = servers[0].server_port
    urls = [f"127.0.0.2:{port}", f"vllm.test:{port}", f"HTTP://VLLM.test:{port}/v1/"]
    assert forget(*urls) == (0, [(ip, None) for ip in V4])
    assert [len(each.asked) for each in servers] == [1, 1]


def test_two_names_or_prefixes_at_one_address_are_two_servers(server, names, forget):
    names["a.test"] = names["b.test"] = ["127.0.0.1"]
    server.answers = FORGETS | {f"/other{FORGET}": RECEIPT}
    port = server.server_port
    assert forget(f"a.test:{port}", f"b.test:{port}", f"b.test:{port}/other")[0] == 0
    assert len(server.asked) == 3


def test_a_name_that_does_not_resolve_fails_alone(start_server, forget):
    status, (first, second) = forget("typo.test:8000", start_server(FORGETS).address)
    assert (status, second) == (1, (None, None))
    assert first[1].startswith("cannot resolve typo.test: ")


@pytest.mark.parametrize("typed", ["{},{}", "{}/v1, {}/v1,", "{}\r\n{}\r\n", "{} --abort {}"])
def test_lists_as_people_type_them(start_server, forget, typed):
    line = typed.format(*(start_server(FORGETS).address for _ in range(2)))
    assert forget(*(line.split() if "--" in line else [line])) == (0, [(None, None)] * 2)


def test_all_are_called_at_once(start_server, forget):
    together = threading.Barrier(20, timeout=30)

    def answer(handler):
        together.wait()
        handler.answer(RECEIPT)

    assert forget(*(start_server({FORGET: answer}).address for _ in range(20)))[0] == 0


def test_nothing_is_sent_past_the_limit_or_with_a_bad_url(server, names, kvscrub):
    names["vllm.test"] = [f"127.0.{1 + n // 250}.{1 + n % 250}" for n in range(1000)]
    status, _, errors = kvscrub("forget", server.address, f"vllm.test:{server.server_port}")
    assert (status, "1,001 servers, and one call takes at most 1,000" in errors) == (2, True)
    status, _, errors = kvscrub("forget", server.address, "8000")
    assert (status, "URL 2 of 2" in errors, server.asked) == (2, True, [])


def test_a_proxy_is_asked_for_each_address_unless_the_name_is_exempt(
    pods, server, names, kvscrub, monkeypatch
):
    names["vllm.test"] = V4
    port = pods(*V4)[0].server_port
    server.answers = {f"http://{host}:{port}{FORGET}": RECEIPT for host in [*V4, "far.test"]}
    monkeypatch.setenv("http_proxy", server.address)
    monkeypatch.setenv("no_proxy", "vllm.test")
    assert (kvscrub("forget", f"vllm.test:{port}")[0], server.asked) == (0, [])
    monkeypatch.setenv("no_proxy", "other.test")
    assert (kvscrub("forget", f"vllm.test:{port}")[0], len(server.asked)) == (0, 2)
    status, output, _ = kvscrub("forget", f"far.test:{port}")
    assert (status, "through a proxy, which reaches only one" in output) == (0, True)


def test_a_certificate_is_checked_against_the_name(pods, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    flags = ["-addext", "subjectAltName=DNS:vllm.test", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *flags], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    port = pods(*V4, tls=tls)[0].server_port
    # aiohttp reads the trusted certificates when it is imported, so this needs a new process.
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    program = (
        "import socket; real = socket.getaddrinfo; socket.getaddrinfo = lambda _, *rest: "
        f"[record for ip in {V4} for record in real(ip, *rest)]; import kvscrub.__main__"
    )
    urls = [f"https://{name}.test:{port}" for name in ("vllm", "other")]
    command = [sys.executable, "-c", program, "forget", "--json", *urls]
    done = subprocess.run(command, input=b"salt", capture_output=True)
    errors = [each["error"] for each in json.loads(done.stdout)["servers"]]
    assert errors[:2] == [None, None]
    assert ["certificate is not trusted" in error for error in errors[2:]] == [True, True]
