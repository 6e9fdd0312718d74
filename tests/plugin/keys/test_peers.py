"""A decode server does not take the KV of a prefill server's other weights for its own."""

from kvscrub.plugin.engine.keys.peers import PARAMETER
from tests.engines import scenarios
from tests.engines.driver import Driver, driving
from tests.engines.nixl_pair import output_of, pair
from tests.engines.weights import NEW, OLD, Checkpoints, ask, load
from tests.plugin.connectors.test_nixl import PULL, decode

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


def hits_with(driver, *transfers):
    """Send one prompt with each of these `kv_transfer_params`."""
    hits = []
    for transfer in transfers:
        name = f"request {len(driver.outputs)}"
        driver.add(name, PROMPTS[0], 1, extra_args={"kv_transfer_params": transfer})
        driver.finish()
        hits.append(driver.outputs[name].num_cached_tokens)
    return hits


def from_another_layout(model, options):
    """Return what an engine tells its peer, as if it had two ranks with other digests."""
    with pair(model, options, PULL) as engines:
        _, _, *rest = engines.compute("named", PROMPTS[0])[PARAMETER].split("/", 2)
    return {PARAMETER: "/".join(["2x1", "split", *rest])}


def hits_by_checkpoint(model, options):
    checkpoints = Checkpoints(model)
    same, other = (from_another_layout(checkpoints.folder(name), options) for name in (OLD, NEW))
    with driving(model, options, watched=False) as driver:
        before = hits_with(driver, {}, other, other, same, {PARAMETER: ["nonsense"] * 2})
        load(driver, checkpoints.tensors(NEW))
        return before, hits_with(driver, {}, same, same)


def test_another_layouts_weights_count_as_the_same_only_while_both_have_one_checkpoint(cpu_host):
    arguments = cpu_host.model(OLD), cpu_host.engine_defaults | CACHING
    assert cpu_host.run(hits_by_checkpoint, *arguments) == ([0, 0, 32, 32, 0], [0, 0, 32])


def transfers_through_a_router_that_drops_the_name(model, options):
    """The decode server is updated first, as in a rolling update."""
    checkpoints = Checkpoints(model)

    def is_answer_of(weights, name, prompt):
        parameters = engines.compute(name, prompt)
        del parameters[PARAMETER]
        decode(engines, name, prompt, parameters)
        return checkpoints.is_answer_of(weights, engines.decode.run(output_of, name))

    with pair(model, options, PULL) as engines:
        before = is_answer_of(OLD, "before", PROMPTS[0])
        engines.decode.run(load, checkpoints.tensors(NEW))
        between = is_answer_of(NEW, "between", PROMPTS[1])
        engines.prefill.run(load, checkpoints.tensors(NEW))
        return before, between, is_answer_of(NEW, "after", PROMPTS[1])


def test_a_rolling_update_leaves_no_stale_hit_if_the_router_drops_the_name(cpu_host):
    arguments = cpu_host.model(OLD), cpu_host.engine_defaults | CACHING
    results = cpu_host.run(transfers_through_a_router_that_drops_the_name, *arguments)
    assert results == (True, False, True)


def hits_by_unnamed_peer(model, options):
    first, restarted = ({"do_remote_prefill": True, "remote_engine_id": name} for name in "ab")
    with driving(model, options, watched=False) as driver:
        return hits_with(driver, first, first, restarted, {}, *[{"do_remote_prefill": True}] * 2)


def test_what_comes_from_an_unnamed_peer_is_never_hit(cpu_host):
    arguments = cpu_host.model(OLD), cpu_host.engine_defaults | CACHING
    assert cpu_host.run(hits_by_unnamed_peer, *arguments) == [0] * 6
