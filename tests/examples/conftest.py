import pytest

from tests.engines.releases import RELEASE


@pytest.fixture(scope="package", autouse=True)
def _needs_the_examples_release():
    if RELEASE < (0, 35):
        pytest.skip("the examples are written for vLLM 0.35 and later")
