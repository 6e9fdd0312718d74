from typing import get_args

import pytest

from kvscrub.commands.check.findings import Feature, is_clean
from kvscrub.commands.check.report import render


def findings(protected=True, limits=(), crash=None, untested=(), nan=(), **traffic):
    outcome = {"stale_bytes": 0, "received_bytes": 8192, "changed_answers": 0, "answers": 6}
    worker = {"protected": protected, "limits": list(limits), "backend": "cuda"}
    worker["untested"], worker["details"] = list(untested), {}
    worker["on_nan"] = dict(nan).get("on_nan", "off")
    worker["verify"] = dict(nan).get("verify", "off")
    return {
        "left_in_free_blocks": {"nonzero_bytes": 7, "used_bytes": 4096},
        "left_in_cached_blocks": {"nonzero_bytes": 9, "used_bytes": 1024},
        "earlier_traffic": outcome | traffic,
        "poison": None if crash else outcome,
        "crash_under_poison": crash,
        "nan_request": None if crash else outcome,
        "foreign_prefix": "right",
        "late_write": "error",
        "nan_in_prefix": None if crash else "NaN",
        "crash_under_nan": None,
        "crash_after_nan": None,
        "features": {key: {"outcome": "off", "detail": "it is off"} for key in get_args(Feature)},
        "not_measured": {},
        "noise": 0,
        "workers": [worker, worker],
    } | dict(nan)


def with_trial(name, outcome, detail):
    column = findings()
    column["features"][name] = {"outcome": outcome, "detail": detail}
    return column


NAN_SPREADS = {"stale_bytes": 0, "received_bytes": 8192, "changed_answers": 3, "answers": 6}
NAN_CRASHES = {"nan_request": None, "nan_in_prefix": None, "crash_under_nan": "an assert"}


def rows_of(stock, kvscrub):
    return [" ".join(line.split()) for line in render("A model", stock, kvscrub).splitlines()]


def test_the_rows_for_a_nan():
    stock = findings(nan={"nan_request": NAN_SPREADS})
    rows = rows_of(stock, findings(nan={"on_nan": "recover", "nan_in_prefix": "right"}))
    assert "after a request that turned to NaN 3 of 6 0 of 6" in rows
    assert "which NaN recovery repairs NaN right" in rows
    assert rows[-1] == "kvscrub: clean, with the cuda back end."


FOREIGN_BYTES_USED = {"foreign_prefix": "wrong", "late_write": "wrong"}


def test_the_rows_for_another_prompts_bytes():
    rows = rows_of(findings(nan=FOREIGN_BYTES_USED), findings(nan={"verify": "on"}))
    assert "in a cached prefix wrong right" in rows
    assert "written late, while the request runs wrong error" in rows
    assert " ".join(rows).endswith("with no error. kvscrub: clean, with the cuda back end.")


@pytest.mark.parametrize(
    ("verify", "note"), [("background", "only in the background"), ("off", "are off, because")]
)
def test_a_wrong_answer_is_shown_and_explained_where_hits_are_not_verified(verify, note):
    column = findings(nan=FOREIGN_BYTES_USED | {"verify": verify})
    column["workers"][0]["details"]["checksums"] = "off, because KVSCRUB_VERIFY is off"
    text = " ".join(rows_of(findings(), column))
    assert note in text
    assert text.endswith("back end. Another prompt's bytes gave a wrong answer, with no error.")
    assert is_clean(column)


def test_it_says_why_recovery_is_off():
    column = findings()
    column["workers"][0]["details"]["nan_recovery"] = "off, because the NPU saturates"
    assert "NaN recovery is off, because the NPU saturates." in rows_of(findings(), column)


def test_a_crash_from_a_requests_own_nan_is_shown_but_zeroing_promises_nothing_there():
    not_measured = findings(nan={"nan_request": None, "nan_in_prefix": None})
    rows = rows_of(not_measured, findings(nan=NAN_CRASHES))
    assert "after a request that turned to NaN not measured engine crashed" in rows
    assert "which NaN recovery repairs not measured engine crashed" in rows
    assert "clean, with the cuda back end. Then a request's own NaN brought" in " ".join(rows)
    assert is_clean(findings(nan=NAN_CRASHES))


def test_the_table_sets_stock_beside_kvscrub_and_exposure_apart_from_answers():
    rows = rows_of(findings(stale_bytes=1234), findings())
    assert "left by earlier requests 1,234 of 8,192 0 of 8,192" in rows
    assert "after earlier traffic 0 of 6 0 of 6" in rows
    assert "in free blocks, which KVSCRUB_MODE=free clears 7 of 4,096 7 of 4,096" in rows
    assert "in blocks that the prefix cache keeps 9 of 1,024 9 of 1,024" in rows
    assert rows[-2:] == [
        "Stock: requests received stale bytes, though none of these answers changed.",
        "kvscrub: clean, with the cuda back end.",
    ]


def test_each_feature_has_a_row():
    for name in get_args(Feature):
        rows = rows_of(findings(), with_trial(name, "failed", "it broke"))
        assert sum(row.endswith(" off FAILED") for row in rows) == 1
        assert sum(row.endswith(" off off") for row in rows) == len(get_args(Feature)) - 1


def test_a_row_that_measured_nothing_says_why_and_limits_the_verdict():
    column = with_trial("recovery", "not measured", "prefix caching is off")
    column["left_in_cached_blocks"] = {"nonzero_bytes": 0, "used_bytes": 0}
    column["not_measured"] = dict.fromkeys(
        ["left_in_cached_blocks", "recovery"], "prefix caching is off"
    )
    text = " ".join(rows_of(findings(received_bytes=0), column))
    assert " 0 of 0 " not in text
    assert "left by earlier requests not measured 0 of 8,192" in text
    assert "the prefix cache keeps 9 of 1,024 not measured" in text
    assert (
        "Not measured, because prefix caching is off: the bytes in cached blocks, recovery from a "
        "NaN."
    ) in text
    assert text.endswith("kvscrub: clean in the rows that were measured, with the cuda back end.")


def test_an_untested_release_is_named_once_and_is_not_a_failure():
    column = findings(untested=["This is vLLM 9."])
    assert rows_of(findings(), column).count("Untested: This is vLLM 9.") == 1
    assert is_clean(column)
    assert "Untested" not in render("A model", findings(), findings())


@pytest.mark.parametrize("flag", ["--port", "--kv-transfer-config"])
def test_it_names_the_ignored_flags_and_a_connector_that_was_left_out(flag):
    text = render("A model", findings(), findings(), ["--host", flag])
    assert f"Ignored: --host, {flag}." in text
    assert ("without the KV connector" in text) == (flag != "--port")


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        (findings(stale_bytes=1), "received stale bytes"),
        (findings(changed_answers=1), "blocks were zero, yet answers changed"),
        (with_trial("forget", "failed", "a hit remained"), "of forget failed: a hit remained"),
        (findings(nan={"nan_request": NAN_SPREADS}), "yet answers changed"),
        (findings(nan={"on_nan": "recover"}), "KVSCRUB_ON_NAN=recover did not handle a NaN"),
        (findings(nan={"on_nan": "recover", "nan_in_prefix": "error"}), "did not handle"),
        (findings(nan={"on_nan": "abort", **NAN_CRASHES}), "abort did not handle a NaN. Then"),
        (findings(nan={"crash_after_nan": "an assert"}), "that followed a NaN brought the engine"),
        (findings(nan={"verify": "on", "foreign_prefix": "error"}), "Checksums did not handle"),
        (findings(nan={"verify": "on", "late_write": "wrong"}), "Checksums did not handle"),
        (findings(received_bytes=0), "nothing is proved"),
        (findings(crash="an assert"), "brought the engine down (an assert)"),
        (findings(protected=False), "did not load the plugin"),
        (
            findings(protected=False, limits=["of a connector"]),
            "does not protect this engine, because of a connector",
        ),
    ],
)
def test_anything_short_of_proof_is_not_clean(column, cause):
    assert not is_clean(column)
    verdict = " ".join(render("A model", findings(), column).split()).partition("kvscrub: ")[2]
    assert verdict.startswith("NOT CLEAN")
    assert cause in verdict
