"""Makes a request that has failed or was aborted look so to its caller, at each entry point.

| Module           | The caller                                                               |
|------------------|--------------------------------------------------------------------------|
| `outputs`        | Every caller. It also installs the other modules' patches                |
| `clients`        | Any route whose protocol has no finish reason for an error or an abort   |
| `responses`      | A streamed or background request to the Responses API                    |
| `finish_reasons` | Completions, chat and token generation, before vLLM 0.33                 |
| `beam_search`    | `LLM.beam_search`, and a server's beam search                            |
| `series`         | A beam search or a response that has no request in the engine just now   |
| `stop_strings`   | A request that a stop string ends, before the engine has checked it      |
| `pooling`        | `LLM.encode`, `embed`, `classify` and `score`                            |
| `aborted`        | An `LLM` or an `LLMEngine` whose requests a forget or a reset has ended  |
"""
