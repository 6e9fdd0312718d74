import os
from math import inf

import pytest

from kvscrub import KVScrubError
from kvscrub.ascend.integration.settings import SETTINGS as ASCEND_SETTINGS
from kvscrub.plugin.settings import (
    DraftGroups,
    Mode,
    OnNan,
    Settings,
    describe_misspelt_names,
    is_switched_off,
    names_for_engines,
    read_admin_key,
)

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
        ({"STRICT": "1", "MODE": "off"}, Settings.when_off()),
        ({"VERIFY": " ", "SCRUB_PERIOD": ""}, Settings(Mode.ALLOCATE, None, AUTO)),
        ({"VERIFY": " On\r"}, Settings(Mode.ALLOCATE, None, AUTO, verify=True)),
        ({"VERIFY": "FALSE"}, Settings(Mode.ALLOCATE, None, AUTO, verify=False)),
        ({"STRICT": "False"}, Settings(Mode.ALLOCATE, None, AUTO)),
        ({"MODE": "OFF", "BACKEND": "misspelt"}, Settings.when_off()),
    ],
)
def test_case_spaces_and_empty_values_do_not_matter(read, variables, settings):
    assert read(**variables) == settings


NOT_THE_DEFAULTS = {
    "MODE": "free",
    "STRICT": "on",
    "BACKEND": "torch",
    "ON_NAN": "abort",
    "VERIFY": "on",
    "SCRUB_PERIOD": "90s",
    "ON_UPDATE": "keep",
    "RETENTION": "1209600s",
    "ORDERED_CONNECTORS": "a.B,c.D",
    "DRAFT_GROUPS": "off",
    "ASCEND_ATTENTION": "all",
}


@pytest.mark.parametrize("form", ["{}", '"{}"', "'{}'", '"{}"\r', "\"'{}'\"", '" {} "\n'])
def test_each_setting_is_described_as_it_was_typed_without_its_quotes(read, form):
    settings = read(**{name: form.format(value) for name, value in NOT_THE_DEFAULTS.items()})
    described = settings.describe(backend=settings.backend, on_nan=settings.on_nan, verify="on")
    assert described == {name.lower(): value for name, value in NOT_THE_DEFAULTS.items()}
    assert {f"KVSCRUB_{name}" for name in NOT_THE_DEFAULTS} == names_for_engines(with_vendors=True)


@pytest.mark.parametrize(
    "typed", ['""', "''\r", "null", "~", "<nil>", '"<no value>"', "%!s(<nil>)"]
)
def test_what_helm_writes_for_no_value_is_the_default(read, typed):
    assert read(**dict.fromkeys(NOT_THE_DEFAULTS, typed)) == read()


@pytest.mark.parametrize("name", ["BACKEND", "ON_NAN", "VERIFY", "SCRUB_PERIOD"])
def test_auto_leaves_the_choice_to_kvscrub(read, name):
    assert read(**{name: "Auto"}) == read()


@pytest.mark.parametrize(
    ("name", "word", "boolean"),
    [
        *((name, "off", "false") for name in ("MODE", "ON_NAN", "VERIFY", "SCRUB_PERIOD")),
        *((name, "on", "true") for name in ("STRICT", "VERIFY", "DRAFT_GROUPS")),
        ("DRAFT_GROUPS", "off", '"False"'),
    ],
)
def test_yamls_booleans_are_on_and_off(read, name, word, boolean):
    assert read(**{name: boolean}) == read(**{name: word}) != read()


def test_so_they_are_for_a_vendor(read, monkeypatch):
    monkeypatch.setitem(ASCEND_SETTINGS, ATTENTION, ("auto", "on", "off"))
    assert read(ASCEND_ATTENTION="false").vendor == {ATTENTION: "off"}
    assert read(ASCEND_ATTENTION="'true'").vendor == {ATTENTION: "on"}


@pytest.mark.parametrize(("mode", "is_off"), [('"false"\r', True), ("free", False), ("", False)])
def test_only_the_mode_switches_kvscrub_off(read, mode, is_off):
    read(MODE=mode)
    assert is_switched_off() == is_off


@pytest.mark.parametrize(
    ("typed", "key"),
    [
        *((typed, b"Key") for typed in ("Key", '"Key"\r', " 'Key'\n")),
        *((typed, typed.encode()) for typed in ('"Key', "K'e'y", "\"Key'", "nullify")),
        *((typed, b"") for typed in ('""', "null", "<nil>", "None", "false", "off")),
    ],
)
def test_the_admin_key_has_no_quotes_and_is_no_word_for_nothing(read, typed, key):
    read(ADMIN_KEY=typed)
    assert read_admin_key() == key


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"MODE": "none"}, "KVSCRUB_MODE='none' is not valid"),
        ({"MODE": '"off'}, "KVSCRUB_MODE='\"off' is not valid"),
        ({"MODE": "true"}, "KVSCRUB_MODE='true' is not valid; use one of allocate, free, off"),
        ({"ON_NAN": "on"}, "KVSCRUB_ON_NAN='on' is not valid; use one of off, recover, abort"),
        ({"ON_UPDATE": "off"}, "KVSCRUB_ON_UPDATE='off' is not valid; use one of invalidate, keep"),
        ({"STRICT": "always"}, "KVSCRUB_STRICT='always' is not valid; use one of on, off, or"),
        (
            {"VERIFY": "background"},
            "KVSCRUB_VERIFY='background' is not valid; use one of on, off, auto",
        ),
        ({"DRAFT_GROUPS": "2"}, "KVSCRUB_DRAFT_GROUPS='2' is not valid; use one of auto, on, off"),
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
        "1.2096e+06": 1_209_600,
        "1e+06s": 1_000_000,
        **dict.fromkeys(["off", "false", "None", "0", "0s", '"0"']),
    }.items(),
)
def test_a_retention_is_a_time(read, typed, seconds):
    assert read(RETENTION=typed).retention_seconds == seconds


@pytest.mark.parametrize(
    "typed",
    ["-5", "-5m", "m", "5x", "1,5h", "1h30", "5 5m", "1e3", "nan", "inf", "true", "366d"],
)
def test_any_other_retention_is_refused(read, typed):
    with pytest.raises(KVScrubError, match=rf"KVSCRUB_RETENTION='{typed}' is not valid.* 90s, 5m"):
        read(RETENTION=typed)


@pytest.mark.parametrize(
    ("typed", "seconds"),
    {"60": 60, " 10 Min\r\n": 600, "1h30m": 5400, "off": inf, " OFF\n": inf, "0s": inf}.items(),
)
def test_a_scrub_period_is_a_time_or_off(read, typed, seconds):
    assert read(SCRUB_PERIOD=typed).scrub_seconds == seconds


@pytest.mark.parametrize("typed", ["on", "-1", "1,5h", "inf", "never", "366d"])
def test_any_other_scrub_period_is_refused(read, typed):
    with pytest.raises(KVScrubError, match=rf"SCRUB_PERIOD='{typed}' is not valid.* 7d, or off"):
        read(SCRUB_PERIOD=typed)


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("", ()),
        (" , ", ()),
        ("a.B", ("a.B",)),
        (" a.b.Cd ,\n e.F,\r", ("a.b.Cd", "e.F")),
        *((typed, ()) for typed in ("[]", "none")),
        *((typed, ("a.B", "c.D")) for typed in ("[a.B c.D]", '["a.B","c.D"]', '"a.B", "c.D"')),
    ],
)
def test_connectors_are_dotted_names_that_keep_their_case(read, typed, names):
    assert read(ORDERED_CONNECTORS=typed).ordered_connectors == names


@pytest.mark.parametrize("typed", ["MyConnector", "a.B;c.D", "a:B", "a..B", "map[a.B:true]", "*"])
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


def test_an_images_version_and_a_commands_salt_are_not_misspelt(read):
    read(VERSION="1.0.0", SALT="salt")
    assert describe_misspelt_names() == []


@pytest.mark.parametrize("service", ["", "CANARY_"])
def test_the_variables_of_a_kubernetes_service_are_not_misspelt(read, service):
    ports = ["PORT", "PORT_80_TCP", "PORT_80_TCP_ADDR", "PORT_53_UDP_PROTO", "PORT_80_TCP_PORT"]
    names = ["SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP_API", *ports]
    read(**{service + name: "80" for name in names})
    assert describe_misspelt_names() == []
