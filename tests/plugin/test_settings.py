import os
from math import inf

import pytest

from kvscrub import KVScrubError
from kvscrub.plugin.settings import DraftGroups, Mode, OnNan, Settings, describe_misspelt_names

ATTENTION = "KVSCRUB_ASCEND_ATTENTION"
AUTO = {ATTENTION: "auto"}


@pytest.fixture
def read(monkeypatch):
    def read(**variables):
        for name in [name for name in os.environ if name.startswith("KVSCRUB_")]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(f"KVSCRUB_{name}", value)
        return Settings.from_environment()

    return read


@pytest.mark.parametrize(
    ("variables", "settings"),
    [
        ({}, Settings(Mode.ALLOCATE, None, AUTO)),
        ({"MODE": "", "BACKEND": "  "}, Settings(Mode.ALLOCATE, None, AUTO)),
        ({"MODE": " Allocate\r", "BACKEND": "TORCH "}, Settings(Mode.ALLOCATE, "torch", AUTO)),
        ({"ASCEND_ATTENTION": " Needed "}, Settings(Mode.ALLOCATE, None, {ATTENTION: "needed"})),
        ({"DRAFT_GROUPS": "On\t"}, Settings(Mode.ALLOCATE, None, AUTO, DraftGroups.ON)),
        ({"ON_NAN": " Recover\n"}, Settings(Mode.ALLOCATE, None, AUTO, is_on_nan_set=True)),
        ({"ON_NAN": " "}, Settings(Mode.ALLOCATE, None, AUTO, on_nan=OnNan.RECOVER)),
        ({"STRICT": " Yes\r"}, Settings(Mode.ALLOCATE, None, AUTO, strict=True)),
        (
            {"STRICT": "1", "MODE": "off"},
            Settings(Mode.OFF, on_nan=OnNan.OFF, strict=True, verify=False),
        ),
        ({"VERIFY": " ", "SCRUB_PERIOD": ""}, Settings(Mode.ALLOCATE, None, AUTO)),
        ({"VERIFY": " On\r"}, Settings(Mode.ALLOCATE, None, AUTO, verify=True)),
        ({"VERIFY": "FALSE"}, Settings(Mode.ALLOCATE, None, AUTO, verify=False)),
        ({"STRICT": "False"}, Settings(Mode.ALLOCATE, None, AUTO)),
        (
            {"MODE": "OFF", "BACKEND": "misspelt"},
            Settings(Mode.OFF, None, on_nan=OnNan.OFF, verify=False),
        ),
    ],
)
def test_case_spaces_and_empty_values_do_not_matter(read, variables, settings):
    assert read(**variables) == settings


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"MODE": "0"}, "KVSCRUB_MODE='0' is not valid; use one of allocate, free, off"),
        ({"ON_NAN": "on"}, "KVSCRUB_ON_NAN='on' is not valid; use one of off, recover, abort"),
        ({"ON_UPDATE": "off"}, "KVSCRUB_ON_UPDATE='off' is not valid; use one of invalidate, keep"),
        ({"STRICT": "always"}, "KVSCRUB_STRICT='always' is not valid; use one of on, 1, true, yes"),
        ({"VERIFY": "background"}, "KVSCRUB_VERIFY='background' is not valid; use one of on, 1"),
        ({"DRAFT_GROUPS": "1"}, "KVSCRUB_DRAFT_GROUPS='1' is not valid; use one of auto, on, off"),
        (
            {"BACKEND": "triton"},
            "KVSCRUB_BACKEND='triton' is not valid; "
            "use one of ascend, ascend-310p, cuda, rocm, torch",
        ),
        (
            {"ASCEND_ATTENTION": "on"},
            f"{ATTENTION}='on' is not valid; use one of auto, all, needed",
        ),
    ],
)
def test_any_other_value_lists_the_valid_ones(read, variables, message):
    with pytest.raises(KVScrubError, match=message):
        read(**variables)


@pytest.mark.parametrize(
    ("typed", "seconds"),
    {
        " ": None,
        "300": 300,
        "90s": 90,
        " 5M\r\n": 300,
        "1.5 h": 5400,
        ".5": 0.5,
        "500ms": 0.5,
        "1h30m": 5400,
        "2 Minutes 5 s": 125,
        "365d": 31_536_000,
    }.items(),
)
def test_a_retention_is_a_time(read, typed, seconds):
    assert read(RETENTION=typed).retention_seconds == seconds


@pytest.mark.parametrize(
    "typed",
    ["0", "0s", "-5", "-5m", "m", "5x", "1,5h", "1h30", "5 5m", "1e3", "nan", "inf", "off", "366d"],
)
def test_any_other_retention_is_refused(read, typed):
    with pytest.raises(KVScrubError, match=rf"KVSCRUB_RETENTION='{typed}' is not valid.* 90s, 5m"):
        read(RETENTION=typed)


@pytest.mark.parametrize(
    ("typed", "seconds"),
    {"60": 60, " 10 Min\r\n": 600, "1h30m": 5400, "off": inf, " OFF\n": inf, "0": inf}.items(),
)
def test_a_scrub_period_is_a_time_or_off(read, typed, seconds):
    assert read(SCRUB_PERIOD=typed).scrub_seconds == seconds


@pytest.mark.parametrize("typed", ["on", "0s", "-1", "1,5h", "inf", "never", "366d"])
def test_any_other_scrub_period_is_refused(read, typed):
    with pytest.raises(KVScrubError, match=rf"SCRUB_PERIOD='{typed}' is not valid.* 7d, or off"):
        read(SCRUB_PERIOD=typed)


@pytest.mark.parametrize(
    ("typed", "names"),
    [("", ()), (" , ", ()), ("a.B", ("a.B",)), (" a.b.Cd ,\n e.F,\r", ("a.b.Cd", "e.F"))],
)
def test_connectors_are_dotted_names_that_keep_their_case(read, typed, names):
    assert read(ORDERED_CONNECTORS=typed).ordered_connectors == names


@pytest.mark.parametrize(
    "typed", ["MyConnector", "a.B c.D", "a.B;c.D", "a:B", "a..B", "'a.B'", "*"]
)
def test_anything_else_among_the_connectors_is_refused_with_an_example(read, typed):
    with pytest.raises(KVScrubError, match=r"ORDERED_CONNECTORS has .* such as my_package\."):
        read(ORDERED_CONNECTORS=f"fine.Connector,{typed}")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("KVSCRUB_MOD", "KVSCRUB_MODE"),
        ("kvscrub_strict", "KVSCRUB_STRICT"),
        ("KV_SCRUB_ON_NAN", "KVSCRUB_ON_NAN"),
        ("KVSCRUB_ADMINKEY", "KVSCRUB_ADMIN_KEY"),
        ("KVSCRUB_PERIOD", "KVSCRUB_SCRUB_PERIOD"),
        ("KVSCRUB_VERIFIY", "KVSCRUB_VERIFY"),
        ("KVSCRUB_MODE ", "KVSCRUB_MODE"),
        ("KVSCRUB_ATTENTION", ATTENTION),
    ],
)
def test_a_misspelt_name_is_given_with_the_nearest_one_and_no_value(
    read, monkeypatch, typed, meant
):
    read(MODE="free", ADMIN_KEY="secret", ASCEND_ATTENTION="all")
    monkeypatch.setenv(typed, "secret")
    assert describe_misspelt_names() == [f"{typed!r} is not a setting (the nearest is {meant})"]


@pytest.mark.parametrize("service", ["", "CANARY_"])
def test_the_variables_of_a_kubernetes_service_are_not_misspelt(read, service):
    ports = ["PORT", "PORT_80_TCP", "PORT_80_TCP_ADDR", "PORT_53_UDP_PROTO", "PORT_80_TCP_PORT"]
    names = ["SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP_API", *ports]
    read(**{service + name: "80" for name in names})
    assert describe_misspelt_names() == []
