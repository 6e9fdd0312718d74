"""The keys that programs read in kvscrub's results. A release may add keys, and may drop none."""

CLEARED = {"blocks": int, "bytes": int}
_BY_OCCASION = dict.fromkeys(["hit", "load", "scrub", "finish"], int)
SETTINGS = dict.fromkeys(
    [
        *("mode", "strict", "backend", "on_nan", "verify", "scrub_period", "on_update"),
        *("retention", "ordered_connectors", "draft_groups"),
    ],
    str,
)
WORKER_STATUS = {
    "rank": int,
    "mode": str,
    "protected": bool,
    "limits": list,
    "untested": list,
    "backend": str | None,
    "details": dict,
    "bytes_per_block": int,
    "blocks_cleared": int,
    "bytes_cleared": int,
    "cleared_by_cause": dict.fromkeys(
        ["allocate", "free", "reset", "nan", "corrupt", "forget", "retention"], CLEARED
    ),
    "on_nan": str,
    "nan_requests": {"recovered": int, "failed": int, "aborted": int, "cancelled": int},
    "verify": str,
    "verified_blocks": _BY_OCCASION,
    "corrupt_blocks": _BY_OCCASION,
    "unverified_loads": int,
    "pauses": list,
    "retention_seconds": float | None,
    "cached_blocks": int | None,
    "oldest_cached_seconds": float | None,
    "unsalted_requests": int | None,
    "settings": SETTINGS,
}
RECEIPT = CLEARED | {
    "salt_digest": str,
    "aborted_requests": int,
    "offloaded_blocks": int,
    "files": int,
    "not_reached": list,
    "salt_seen": bool | None,
    "reason": str | None,
    "host": str,
    "engines": [{"engine": int, "host": str, "pid": int, "started_at": str}],
    "model": str,
    "version": str,
    "vllm_version": str,
    "finished_at": str,
    "seconds": float,
}

_FINDING = {"engine": int, "rank": int, "layers": [str], "blocks": [int], "requests": list}
AUDIT = {
    "free_with_data": [_FINDING],
    "non_finite": [_FINDING],
    "corrupt": list,
    "verified_blocks": int,
    "null_block": list,
    "unread_layers": list,
    "cached_blocks": int,
    "oldest_cached_seconds": float | None,
    "held_blocks": int,
}
EMPTY_AUDIT = {key: [] for key in AUDIT} | {
    "verified_blocks": 0,
    "cached_blocks": 0,
    "oldest_cached_seconds": None,
    "held_blocks": 0,
}

_DISTRIBUTIONS = ("python", "kvscrub", "vllm", "torch", "triton", "vllm-ascend", "torch-npu")
_MACHINE = {"platform": str, "device": str, "versions": dict.fromkeys(_DISTRIBUTIONS, str | None)}
INFO = _MACHINE | {
    "untested": list,
    "mode": str,
    "plugin_not_loaded_because": str | None,
    "backend": str | None,
    "reason": str,
    "on_nan": str,
    "nan_recovery_off_because": str | None,
    "verify": str,
    "checksums": str,
    "strict": bool,
    "settings": SETTINGS,
    "has_admin_key": bool,
    "misspelt_names": list,
    "problems": list,
    "vendor": str | None,
    "vendors": [{"name": str, "package": str, "device_type": str, "is_present": bool | None}],
    "vendor_faults": list,
    "vllm_plugins": {"value": str}
    | dict.fromkeys(["opt_in", "with_routes", "dropped", "unknown"], list),
}

CONFORMANCE = {"device": str, "backends": [str], "passed": int, "skipped": int, "failures": list}
_PART = {"outcome": str, "exit_status": int | None, "seconds": int, "log": list}
REPORT = _MACHINE | {
    "started": str,
    "parts": {"info": _PART | {"result": INFO}, "conformance": _PART | {"result": CONFORMANCE}},
}

_RESIDUE = {"nonzero_bytes": int, "used_bytes": int}
_OUTCOME = {"stale_bytes": int, "received_bytes": int, "changed_answers": int, "answers": int}
_FEATURES = (
    *("forget", "reset", "audit", "free_mode", "retention"),
    *("recovery", "hidden_nan", "failed_request"),
)
_CHECK_COLUMN = {
    "model": str,
    "left_in_free_blocks": _RESIDUE,
    "left_in_cached_blocks": _RESIDUE,
    "earlier_traffic": _OUTCOME,
    "poison": _OUTCOME,
    "crash_under_poison": str | None,
    "nan_request": _OUTCOME,
    "foreign_prefix": str | None,
    "late_write": str | None,
    "nan_in_prefix": str | None,
    "crash_under_nan": str | None,
    "crash_after_nan": str | None,
    "features": {key: {"outcome": str, "detail": str} for key in _FEATURES},
    "not_measured": dict,
    "noise": float,
    # A check that is off has no counts.
    "workers": [
        WORKER_STATUS | dict.fromkeys(["nan_requests", "verified_blocks", "corrupt_blocks"], dict)
    ],
}
CHECK = {
    "clean": bool,
    "vllm": str,
    "untested": list,
    "device": str,
    "ignored_flags": list,
    "stock": _CHECK_COLUMN,
    "kvscrub": _CHECK_COLUMN,
}

_FIGURE = {"median": float, "spread": float}
BENCH_TIMING = {
    "calls": int,
    "host_us": _FIGURE,
    "device_us": dict | None,
    "done_us": _FIGURE,
    "gb_per_s": _FIGURE,
}
BENCH = _MACHINE | {
    "backend": str,
    "contests": [{"work": str, "case": str, "bytes": int, "timings": dict, "not_run": dict}],
}
_THROUGHPUT = {
    "load": {"requests": int, "prompt_tokens": int, "answer_tokens": int},
    "passes": int,
    "stock_tokens_per_s": _FIGURE,
    "kvscrub_tokens_per_s": _FIGURE,
    "share_of_stock": float,
    "share_interval": [float],
}
_LOADS = dict.fromkeys(["one user", "decode", "prefill", "hits"], _THROUGHPUT)
BENCH_END_TO_END = _MACHINE | {
    "mode": str,
    "interpreted": bool,
    "models": [{"model": str, "settings": dict, "loads": _LOADS}],
}


def assert_has_keys(value, shape, path="result"):
    """`shape` is a type, a dict of shapes, or a list with the shape of every item."""
    if isinstance(shape, dict):
        for key, inner in shape.items():
            assert key in value, f"{path} has lost {key!r}"
            assert_has_keys(value[key], inner, f"{path}[{key!r}]")
    elif isinstance(shape, list):
        assert value, f"{path} is empty, so its items cannot be checked"
        for item in value:
            assert_has_keys(item, shape[0], f"{path}[...]")
    else:
        assert isinstance(value, shape), f"{path} is {value!r}"
