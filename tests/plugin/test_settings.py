import os

import pytest

from kvscrub import KVScrubError
from kvscrub.plugin.settings import DraftGroups, Mode, OnNan, Settings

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
        ({"ON_NAN": " Recover\n"}, Settings(Mode.ALLOCATE, None, AUTO, on_nan=OnNan.RECOVER)),
        ({"MODE": "OFF", "BACKEND": "misspelt"}, Settings(Mode.OFF, None)),
    ],
)
def test_case_spaces_and_empty_values_do_not_matter(read, variables, settings):
    assert read(**variables) == settings


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"MODE": "0"}, "KVSCRUB_MODE='0' is not valid; use one of allocate, free, off"),
        ({"ON_NAN": "on"}, "KVSCRUB_ON_NAN='on' is not valid; use one of off, recover, abort"),
        ({"DRAFT_GROUPS": "1"}, "KVSCRUB_DRAFT_GROUPS='1' is not valid; use one of auto, on, off"),
        (
            {"BACKEND": "triton"},
            "KVSCRUB_BACKEND='triton' is not valid; use one of ascend, ascend-310p, cuda, torch",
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
