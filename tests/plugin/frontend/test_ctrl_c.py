"""Ctrl-C at any line of a reset, on an engine in the same process, where it can hit either half."""

import kvscrub
from tests.engines import scenarios
from tests.engines.driver import driving
from tests.plugin.frontend.interruptions import press_ctrl_c_at

PROMPT = scenarios.random_prompt(1, 3)
TORCH = {"KVSCRUB_BACKEND": "torch"}


def interrupt_every_line(model, options):
    with driving(model, options, watched=False) as engine:

        def reset():
            kvscrub.reset(engine.llm, abort=True)

        def use_empty_cache():
            with kvscrub.empty_cache(engine.llm, abort=True):
                pass

        for function in (reset, use_empty_cache):
            point, was_interrupted = 0, True
            while was_interrupted:
                point += 1
                engine.add(f"{function.__name__} {point}", PROMPT)
                was_interrupted = press_ctrl_c_at(point, function)
                assert not engine.core.is_scheduler_paused(), (function, point)
                assert engine.status["pauses"] == [], (function, point)
                unfinished = engine.llm.llm_engine.output_processor.request_states
                assert set(unfinished) == set(engine.scheduler.requests), (function, point)
            assert point > 30
        return engine.ask(PROMPT)[0]


def test_ctrl_c_leaves_the_engine_running(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    answer = cpu_host.run(interrupt_every_line, *arguments, environment=TORCH)
    assert [answer] == cpu_host.transformers_answers("dense", [PROMPT])
