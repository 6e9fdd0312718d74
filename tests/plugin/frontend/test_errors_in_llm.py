"""An `LLM` has an output for each request that has failed or was aborted, and loses no other."""

import shutil
from pathlib import Path

import pytest

import kvscrub
from kvscrub.plugin.messages.nan import NAN_ERROR
from kvscrub.plugin.workarounds.aborts import ABORT_ERROR
from tests.engines import nans, scenarios
from tests.engines.nans import BAD_TOKEN, RECOVER
from tests.engines.processes import FORKED
from tests.engines.releases import RUNNERS, selecting

WITH_TOKENIZER = {"skip_tokenizer_init": False}
FIRST, SECOND, BAD = ({"prompt_token_ids": [6, token, 7]} for token in (8, 9, BAD_TOKEN))


def search_beams(model, options):
    from vllm.sampling_params import BeamSearchParams

    with scenarios.engine(nans.with_bad_token(model), options | WITH_TOKENIZER) as llm:

        def search(prompts, **limits):
            results = llm.beam_search(prompts, BeamSearchParams(2, max_tokens=2), **limits)
            return [
                [(beam.tokens, beam.finish_reason, beam.stop_reason) for beam in result.sequences]
                for result in results
            ]

        mixed = [FIRST, BAD, SECOND, BAD]
        return search([FIRST, SECOND]), search(mixed), search(mixed, concurrency_limit=1)


def test_a_nan_ends_only_its_own_prompts_beam_search(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    (first, second), *mixed = cpu_host.run(search_beams, *arguments, environment=RECOVER)
    assert [len(tokens) for tokens, _, _ in first + second] == [5] * 4
    failed = [(BAD["prompt_token_ids"], "error", NAN_ERROR)]
    assert mixed == [[first, failed, second, failed]] * 2


def read_each(outputs, name):
    def read(output):
        try:
            return getattr(output.outputs, name)
        except kvscrub.KVScrubError as error:
            return str(error)

    return [read(output) for output in outputs]


def pool(model, options):
    from vllm import PoolingParams

    options = options | WITH_TOKENIZER | {"runner": "pooling"}
    folder = shutil.copytree(nans.with_bad_token(model), f"{model}-words", dirs_exist_ok=True)
    bad, sound, other = words = "bad", "sound", "other"
    special = Path(model, "vocab.txt").read_text().split()[:BAD_TOKEN]
    Path(folder, "vocab.txt").write_text("\n".join([*special, *words]))
    with scenarios.engine(folder, options) as llm:
        embeddings = [llm.embed(batch, use_tqdm=False) for batch in ([FIRST], [BAD, FIRST])]
        scores = [llm.score(sound, batch, use_tqdm=False) for batch in ([other], [bad, other])]
        llm.llm_engine.add_request("aborted", FIRST, PoolingParams(task="embed"))
        kvscrub.reset(llm, abort=True)
        return (
            [read_each(batch, "embedding") for batch in embeddings],
            [read_each(batch, "score") for batch in scores],
            read_each(llm.llm_engine.step(), "data"),
        )


def test_a_failed_embedding_or_score_raises_only_when_it_is_read(cpu_host):
    arguments = cpu_host.model("encoder"), cpu_host.engine_defaults
    embeddings, scores, aborted = cpu_host.run(pool, *arguments, environment=RECOVER)
    for (alone,), mixed in (embeddings, scores):
        assert mixed == [NAN_ERROR, pytest.approx(alone, abs=1e-4)]
    assert aborted == [ABORT_ERROR]


def reasons_of(outputs):
    return [[completion.finish_reason for completion in output.outputs] for output in outputs]


def abort_queued_requests(model, options):
    three = scenarios.greedy(50, temperature=1, n=3)
    leaves, stays = (FIRST | {"cache_salt": salt} for salt in ("leaves", "stays"))
    with scenarios.engine(nans.with_bad_token(model), options) as llm:
        engine, seen = llm.llm_engine, {}

        def note(name, outputs):
            seen[name] = reasons_of(outputs), len(engine.output_processor.parent_requests)
            assert not engine.has_unfinished_requests()

        llm.enqueue([stays, leaves, stays], [scenarios.greedy(1), three, scenarios.greedy(1)])
        kvscrub.forget(llm, "leaves", abort=True)
        note("forget", llm.wait_for_completion(use_tqdm=False))

        llm.enqueue([leaves], three)
        kvscrub.reset(llm, abort=True)
        note("reset", llm.wait_for_completion(use_tqdm=False))

        engine.add_request("by hand", leaves, scenarios.greedy(50))
        kvscrub.reset(engine, abort=True)
        assert engine.has_unfinished_requests()
        note("step", engine.step())

        llm.enqueue([leaves], three)
        kvscrub.reset(llm, abort=True)
        note("later call", llm.generate([stays], scenarios.greedy(1), use_tqdm=False))
        note("nan", llm.generate([BAD], three, use_tqdm=False))
        return seen


@pytest.mark.parametrize("processes", [{}, pytest.param(FORKED, marks=pytest.mark.slow)])
def test_an_aborted_request_has_an_output_and_leaves_no_parent(cpu_host, processes):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    # The V2 runner of 0.26 cannot sample at random under Triton's interpreter.
    environment = RECOVER | selecting(RUNNERS[0]) | processes
    assert cpu_host.run(abort_queued_requests, *arguments, environment=environment) == {
        "forget": ([["length"], ["abort"] * 3, ["length"]], 0),
        "reset": ([["abort"] * 3], 0),
        "step": ([["abort"]], 0),
        "later call": ([["length"]], 0),
        "nan": ([["error"] * 3], 0),
    }
