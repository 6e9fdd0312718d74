"""Probes notice what a release of vLLM removes. This notices what it adds."""

from configparser import ConfigParser
from pathlib import Path

import pytest

from kvscrub.plugin.compat.safe_classes import SAFE_CACHE_CLASSES
from kvscrub.plugin.compat.versions import NEWEST
from tests import sources
from tests.engines.releases import RELEASE

pytestmark = [
    pytest.mark.hooks,
    pytest.mark.skipif(RELEASE < NEWEST, reason="the list is for the newest tested release"),
]

LIST = Path(__file__).with_name("reviewed_members.ini")


def read_list():
    parser = ConfigParser(interpolation=None)
    parser.optionxform = str
    parser.read_string(LIST.read_text())
    return {
        f"{module}:{name}": set(members.split())
        for module in parser.sections()
        for name, members in parser[module].items()
    }


REVIEWED = read_list()


@pytest.mark.parametrize("owner", REVIEWED)
def test_a_class_has_just_the_members_that_were_reviewed(owner):
    members = sources.public_members(owner)
    new, gone = sorted(members - REVIEWED[owner]), sorted(REVIEWED[owner] - members)
    assert (new, gone) == ([], []), f"review these as {LIST.name} says; new: {new}; gone: {gone}"


def test_the_list_has_every_manager_whose_blocks_are_cleared():
    managers = SAFE_CACHE_CLASSES & sources.cache_classes("vllm")
    listed = {owner.replace(":", ".") for owner in REVIEWED}
    assert {name for name in managers if name.endswith("Manager")} - listed == set()
