"""A decode server does not take the KV of a prefill server's other weights for its own."""

from kvscrub.plugin.engine.keys.peers import PARAMETER
from tests.engines import scenarios
from tests.engines.driver import Driver, driving
from tests.engines.nixl_pair import pair
from tests.engines.weights import NEW, OLD, Checkpoints, ask, load
from tests.plugin.connectors.test_nixl import PULL

PROMPTS = [scenarios.random_prompt(seed, 35) for seed in range(2)]
CACHING = {"enable_prefix_caching": True}


def update_only_the_prefill_server(model, options):
    checkpoints = Checkpoints(model)

    def transfer_then_ask_the_decode_server(name, prompt):
        engines.transfer(name, prompt, engines.compute(name, prompt))
        engines.decode.run(Driver.finish)
        output = engines.decode.run(ask, prompt)
        return output.num_cached_tokens, checkpoints.is_answer_of(OLD, output)

    with pair(model, options, PULL) as engines:
        with_same_weights = transfer_then_ask_the_decode_server("same", PROMPTS[0])
        engines.prefill.run(load, checkpoints.tensors(NEW))
        return with_same_weights, transfer_then_ask_the_decode_server("other", PROMPTS[1])


def test_only_a_transfer_from_the_same_weights_leaves_hits_for_others(cpu_host):
    arguments = cpu_host.model(OLD), cpu_host.engine_defaults | CACHING
    assert cpu_host.run(update_only_the_prefill_server, *arguments) == ((32, True), (0, True))


def hits_by_prefill_server(model, options):
    """None is a request that has passed no prefill server."""

    def hits(*servers):
        found = []
        for server in servers:
            name, transfer = f"request {len(driver.outputs)}", {PARAMETER: server}
            driver.add(name, PROMPTS[0], 1, extra_args={"kv_transfer_params": transfer})
            driver.finish()
            found.append(driver.outputs[name].num_cached_tokens)
        return found

    with driving(model, options, watched=False) as driver:
        before = hits(None, "2x1/first", "2x1/second", "2x1/second", "1x1/other", ["nonsense"] * 2)
        load(driver, Checkpoints(model).tensors(NEW))
        return before, hits(None, "2x1/first", "2x1/first")


def test_another_layouts_first_weights_count_as_the_same_until_either_side_changes(cpu_host):
    arguments = cpu_host.model(OLD), cpu_host.engine_defaults | CACHING
    before, after = cpu_host.run(hits_by_prefill_server, *arguments)
    assert (before, after) == ([0, 32, 0, 32, 0, 0], [0, 0, 32])
