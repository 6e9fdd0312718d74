import json
import os

import pytest

from kvscrub.commands.cli import main

FAULTS = [
    ("VLLM_PLUGINS", "another", "vLLM does not load the plugin"),
    ("KVSCRUB_BACKEND", "ascend-310p", "no back end can serve this machine"),
    ("KVSCRUB_MOED", "free", "a setting's name is misspelt"),
]


@pytest.fixture(autouse=True)
def _default_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("KVSCRUB", "VLLM_PLUGINS")):
            monkeypatch.delenv(name)
    # So that the result is the same on a machine with an accelerator.
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: None)


@pytest.fixture
def info(capsys):
    def run():
        status, text = main(["info"]), capsys.readouterr().out
        assert main(["info", "--json"]) == status
        return status, text, json.loads(capsys.readouterr().out)

    return run


def test_strict_passes_where_the_plugin_would_run(monkeypatch, info):
    monkeypatch.setenv("KVSCRUB_STRICT", " Yes ")
    status, text, report = info()
    assert (status, report["strict"], report["problems"]) == (0, True, [])
    assert text.endswith("Strict    on\n")


@pytest.mark.parametrize(("name", "value", "problem"), FAULTS)
def test_a_problem_fails_only_under_strict(monkeypatch, info, name, value, problem):
    monkeypatch.setenv(name, value)
    status, text, report = info()
    assert (status, report["strict"], report["problems"]) == (0, False, [problem])
    assert text.endswith("Strict    off\n")

    monkeypatch.setenv("KVSCRUB_STRICT", "on")
    status, text, report = info()
    assert (status, report["strict"], report["problems"]) == (1, True, [problem])
    assert text.endswith(f"Strict    on, and fails: {problem}\n")


def test_a_rollback_passes_under_strict_and_claims_nothing(monkeypatch, info):
    for name, value in {"STRICT": "true", "MODE": "false", "RETENTION": "5m"}.items():
        monkeypatch.setenv(f"KVSCRUB_{name}", value)
    status, _, report = info()
    assert (status, report["strict"], report["problems"]) == (0, False, ["the mode is off"])
    assert set(report["settings"].values()) == {"off", "none", "keep"}


def test_it_prints_every_setting_as_it_would_be_in_force(monkeypatch, info):
    monkeypatch.setenv("KVSCRUB_RETENTION", '"5m"')
    monkeypatch.setenv("VLLM_RAISE_ON_LOGIT_NANS", "1")
    _, text, report = info()
    assert report["settings"] == {
        "mode": "allocate",
        "strict": "off",
        "backend": "torch",
        "on_nan": "off",
        "verify": "background",
        "scrub_period": "auto",
        "on_update": "invalidate",
        "retention": "300s",
        "ordered_connectors": "none",
        "draft_groups": "auto",
        "ascend_attention": "auto",
    }
    assert all(f"Setting   {name}={value}\n" in text for name, value in report["settings"].items())
    assert "Setting   KVSCRUB_ADMIN_KEY is not set\n" in text


@pytest.mark.parametrize("strict", ["on", "off"])
def test_it_names_each_misspelt_setting_and_prints_no_key(monkeypatch, info, strict):
    monkeypatch.setenv("KVSCRUB_STRICT", strict)
    for name in ("KVSCRUB_ADMIN_KEY", "KVSCRUB_ADMINKEY", "KVSCRUB_MOED"):
        monkeypatch.setenv(name, "s3cret")
    _, text, report = info()
    assert report["misspelt_names"] == [
        "'KVSCRUB_ADMINKEY' is not a setting (the nearest is KVSCRUB_ADMIN_KEY)",
        "'KVSCRUB_MOED' is not a setting (the nearest is KVSCRUB_MODE)",
    ]
    assert all(f"Misspelt  {line}\n" in text for line in report["misspelt_names"])
    assert "KVSCRUB_ADMIN_KEY is set" in text
    assert "s3cret" not in text + str(report)


@pytest.mark.parametrize(
    ("version", "is_untested"),
    [
        ("0.22.1", True),
        ("0.23.0", False),
        ("0.36.1+cpu", False),
        ("0.36.1rc1.dev7+g1a2b3c", True),
        ("0.37.0", True),
    ],
)
def test_it_says_whether_the_release_is_tested(monkeypatch, tmp_path, info, version, is_untested):
    (installed := tmp_path / f"vllm-{version}.dist-info").mkdir()
    (installed / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("KVSCRUB_STRICT", "on")
    status, text, report = info()
    assert (status, len(report["untested"])) == (0, is_untested)
    line = f"Untested  kvscrub is tested with vLLM 0.23 to 0.36, and this is {version}."
    assert (line in text) == is_untested


@pytest.mark.parametrize(
    ("variables", "on_nan", "row"),
    [
        ({}, "recover", "recover"),
        ({"KVSCRUB_ON_NAN": "abort"}, "abort", "abort"),
        ({"KVSCRUB_ON_NAN": "off"}, "off", "off, because KVSCRUB_ON_NAN is off"),
        ({"KVSCRUB_MODE": "off"}, "off", "off, because the mode is off"),
        ({"VLLM_PLUGINS": "another"}, "off", "off, because vLLM does not load the plugin"),
        (
            {"VLLM_RAISE_ON_LOGIT_NANS": "1"},
            "off",
            "off, because VLLM_RAISE_ON_LOGIT_NANS asks vLLM to stop at a NaN",
        ),
    ],
)
def test_it_says_what_happens_to_a_nan(monkeypatch, info, variables, on_nan, row):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    _, text, report = info()
    assert report["on_nan"] == on_nan
    assert f"On NaN    {row}\n" in text


@pytest.mark.parametrize(
    ("variables", "verify", "explanation"),
    [
        ({}, "background", "in the background; the torch back end checks hits"),
        ({"KVSCRUB_SCRUB_PERIOD": "5m"}, "background", "in the background every 300 s;"),
        ({"KVSCRUB_SCRUB_PERIOD": "off"}, "off", "KVSCRUB_SCRUB_PERIOD is off, and the torch"),
        ({"KVSCRUB_VERIFY": "on"}, "on", "at hits, loads and finishes, and in the background"),
        (
            {"KVSCRUB_VERIFY": "on", "KVSCRUB_SCRUB_PERIOD": "off"},
            "on",
            "at hits, loads and finishes, but not",
        ),
        ({"KVSCRUB_VERIFY": "off"}, "off", "KVSCRUB_VERIFY is off"),
        ({"KVSCRUB_MODE": "off"}, "off", "the mode is off"),
        ({"VLLM_PLUGINS": "another"}, "off", "vLLM does not load the plugin"),
    ],
)
def test_it_says_when_blocks_are_verified(monkeypatch, info, variables, verify, explanation):
    for name, value in {"KVSCRUB_BACKEND": "torch", **variables}.items():
        monkeypatch.setenv(name, value)
    _, text, report = info()
    assert report["verify"] == verify
    assert f"Verify    {verify}: {explanation}" in text
