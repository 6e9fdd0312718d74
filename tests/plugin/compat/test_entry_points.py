"""Each release has the methods that show a request's error, and one without them still starts."""

import logging
from contextlib import suppress
from importlib import import_module

import pytest

from kvscrub.integration.attributes import Definition, Probe, require
from kvscrub.plugin.compat import entry_points
from tests import sources
from tests.engines import scenarios
from tests.engines.nans import RECOVER


def speech_routes_that_are_checked():
    scenarios.prepare_vllm()
    for probe in sources.probes_in(entry_points).values():
        for definition in probe.definitions:
            # Another release's module, or Cohere's, which needs an optional package.
            with suppress(ModuleNotFoundError):
                import_module(definition.owner)
    speech = entry_points.TRANSCRIPTION, entry_points.TRANSLATION, entry_points.REALTIME
    classes = [one.read(import_module(one.definitions[0].owner)) for one in speech]
    return ["kvscrub" in one.__init__.__code__.co_filename for one in classes]


@pytest.mark.hooks
def test_every_entry_point_is_patched(cpu_host):
    assert cpu_host.run(speech_routes_that_are_checked, environment=RECOVER) == [True] * 3
    assert "this vLLM has no" not in cpu_host.last_log


@pytest.mark.parametrize(
    ("module", "name", "missing"),
    [
        ("json.gone.serving", "Gone", []),
        ("json.decoder", "Gone", ["Gone"]),
        ("json.decoder", "JSONDecoder", ["JSONDecoder.gone"]),
    ],
)
def test_an_entry_point_that_has_moved_does_not_stop_start_up(monkeypatch, module, name, missing):
    named, logger = [], logging.Logger("test")
    logger.addFilter(lambda record: named.extend(record.args))
    monkeypatch.setattr(entry_points, "logger", logger)
    entry_points.patch_class(Probe(name, Definition(module)), lambda one: require(one, "gone"))
    assert named == missing
