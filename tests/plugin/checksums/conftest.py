import pytest

from tests.engines.cold import like
from tests.plugin.checksums.stores import answers_with_no_connector, options_for


@pytest.fixture(scope="package")
def cold(cpu_host):
    known = {}

    def cold(prompts, model="dense"):
        if (key := (model, repr(prompts))) not in known:
            arguments = cpu_host.model(model), options_for(cpu_host, model), prompts
            known[key] = like(cpu_host.run(answers_with_no_connector, *arguments), cpu_host)
        return known[key]

    return cold
