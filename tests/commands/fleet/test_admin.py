"""What audit, reset and forget send, retry and print."""

import json

import pytest

from tests.commands.fleet.answers import AUDIT, FORGET, FORGETS, RECEIPT, RESET
from tests.public_keys import EMPTY_AUDIT


def refusal(status, message):
    return lambda handler: handler.reply(status, json.dumps({"error": {"message": message}}))


def in_turn(*answers):
    remaining = iter(answers)
    return lambda handler: handler.answer(next(remaining))


def words(output):
    return [" ".join(line.split()) for line in output.splitlines()]


def test_the_table_has_every_receipt_and_every_failure(start_server, closed_address, kvscrub):
    done = start_server(FORGETS).address
    partly = start_server({FORGET: RECEIPT | {"not_reached": ["a store"]}}).address
    status, output, _ = kvscrub("forget", done, closed_address, partly)
    assert status == 1
    assert words(output) == [
        "Server Outcome Host Salt seen Blocks Bytes Offloaded Files Aborted",
        f"http://{done} erased pod yes 1,200 4,096 2 1 0",
        f"http://{closed_address} FAILED",
        "Connection refused",
        f"http://{partly} INCOMPLETE pod yes 1,200 4,096 2 1 0",
        "not erased: a store",
        "",
        "Salt its SHA-256 starts with 5e884898",
        "Result erased on 1 of 3 servers; on 1, data may REMAIN in the places above, until you "
        "erase those; 1 FAILED and may still have the data, so call again",
    ]


def test_the_document_has_every_receipt_and_every_failure(start_server, closed_address, kvscrub):
    urls = [f"http://{start_server(FORGETS).address}", f"http://{closed_address}"]
    status, output, errors = kvscrub("forget", "--json", *urls)
    common = {"address": None, "attempts": 1}
    assert json.loads(output) == {
        "ok": False,
        "servers": [
            common | {"url": urls[0], "ok": True, "error": None, "receipt": RECEIPT},
            common | {"url": urls[1], "ok": False, "error": "Connection refused", "receipt": None},
        ],
    }
    assert (status, errors) == (1, f"kvscrub: {urls[1]}: Connection refused\n")


@pytest.mark.parametrize("command", ["forget", "reset"])
def test_a_store_that_was_not_reached_fails_unless_it_is_allowed(server, kvscrub, command):
    server.answers = {
        FORGET: RECEIPT | {"not_reached": ["LMCache"]},
        RESET: {"workers": [], "connectors_not_reset": ["LMCache"]},
    }
    for flags, expected in [([], 1), (["--allow-unreached"], 0)]:
        status, output, _ = kvscrub(command, server.address, *flags)
        assert (status, "not erased: LMCache" in output) == (expected, True)


@pytest.mark.parametrize(("other", "warns"), [(False, True), (True, False), (None, False)])
def test_it_warns_if_no_server_has_seen_the_salt(start_server, kvscrub, other, warns):
    servers = [start_server({FORGET: RECEIPT | {"salt_seen": seen}}) for seen in (False, other)]
    status, output, _ = kvscrub("forget", *(each.address for each in servers))
    assert (status, "check the salt" in output) == (0, warns)


def test_a_refusal_is_retried(server, kvscrub):
    server.answers[FORGET] = in_turn(refusal(409, "a request is unfinished"), 503, RECEIPT)
    status, output, errors = kvscrub("forget", "--json", server.address)
    assert (status, json.loads(output)["servers"][0]["attempts"]) == (0, 3)
    assert "HTTP 409, a request is unfinished; retrying for up to 60 s" in errors


def test_a_refusal_that_outlasts_the_deadline_fails(server, kvscrub):
    server.answers[RESET] = refusal(409, "the cache is asleep")
    status, output, _ = kvscrub("reset", server.address, "--timeout", "1")
    assert (status, "HTTP 409, the cache is asleep" in output) == (1, True)


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (401, "VLLM_API_KEY is not set"),
        (refusal(403, "wrong admin key"), "HTTP 403, wrong admin key"),
        (404, "routes are not on"),
        (500, "HTTP 500"),
        ("<html>", "not JSON"),
        ({"status": "ok"}, "not kvscrub's receipt"),
        (RECEIPT | {"not_reached": None}, "not kvscrub's receipt"),
    ],
)
def test_any_other_failure_is_final(server, kvscrub, answer, reason):
    server.answers[FORGET] = answer
    status, output, _ = kvscrub("forget", server.address)
    assert (status, reason in output, len(server.asked)) == (1, True, 1)


def test_no_redirect_is_followed(server, start_server, kvscrub):
    other = start_server(FORGETS)
    location = f"http://{other.address}{FORGET}"
    server.answers[FORGET] = lambda handler: handler.reply(307, location=location)
    status, output, _ = kvscrub("forget", server.address)
    assert (status, "redirect" in output, other.asked) == (1, True, [])


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_servers_text_has_no_secret_or_control_character(start_server, kvscrub, flags):
    text = "\x1b[2J\nsalt-of-acme key-of-admins"
    answers = [RECEIPT | {"host": text, "not_reached": [text]}]
    answers.append(in_turn(refusal(409, text), refusal(400, text)))
    urls = [start_server({FORGET: answer}).address for answer in answers]
    printed = "".join(kvscrub("forget", *urls, *flags)[1:])
    assert printed.count("[2J") >= 5
    assert printed.replace("\n", "").isprintable()
    assert "-of-" not in printed


def test_an_audit_shows_damage_and_counts_each_block_once(server, kvscrub):
    finding = {"engine": 0, "rank": 0, "layers": ["layers.3"], "blocks": [4, 5], "requests": []}
    server.answers[AUDIT] = EMPTY_AUDIT | {"non_finite": [finding, finding | {"rank": 1}]}
    status, output, _ = kvscrub("audit", server.address)
    assert (status, server.received[0][1]) == (0, None)
    assert words(output)[1:3] == [
        f"http://{server.address} DAMAGED 0 0 0 0 2 0",
        "engine 0, rank 0: NaN or infinity in 2 blocks, first in layers.3",
    ]
    assert output.endswith("the whole cache on 1 of 1 server, and found DAMAGE on 1\n")
