"""Reload a LoRA adapter under the same name, without hitting the old one's blocks.

    python lora_reload.py --model MODEL --adapters OLD NEW [vLLM engine flags]

vLLM 0.36 puts an adapter's name and path into the prefix hash, but not its weights. So when a
trainer saves over an adapter's folder, the reloaded adapter is served with the old one's KV.

A new path for each version avoids that in stock vLLM 0.36. So does `reset_prefix_cache()`, but only
while no request is running and no KV connector has the blocks.
"""

import shutil
import tempfile
from pathlib import Path

from vllm import LLM, EngineArgs, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.utils.argparse_utils import FlexibleArgumentParser

import kvscrub

PROMPT = "Continue this story. It was late, and the last train had left when the two of them met at"


def reload_adapter(llm: LLM, adapter: LoRARequest) -> None:
    """Read the adapter's files again. Unfinished requests are recomputed with the new weights."""
    # Only this copy has `load_inplace`. On a request, it makes vLLM read the files again and again.
    replacement = LoRARequest(adapter.name, adapter.adapter_id, adapter.path, load_inplace=True)
    with kvscrub.empty_cache(llm) as report:
        if kept := report["connectors_not_reset"]:
            raise RuntimeError(f"the old adapter's KV remains in {kept}")
        llm.llm_engine.add_lora(replacement)


def main() -> None:
    parser = FlexibleArgumentParser(description="Serve versions of an adapter under one name.")
    parser.add_argument("--adapters", nargs="+", required=True, help="a folder for each version")
    parser.add_argument("--prompt", default=PROMPT)
    EngineArgs.add_cli_args(parser).set_defaults(enable_lora=True)
    args = parser.parse_args()

    llm = LLM.from_engine_args(EngineArgs.from_cli_args(args))
    sampling = SamplingParams(temperature=0, max_tokens=16)
    with tempfile.TemporaryDirectory() as scratch:
        adapter = LoRARequest("policy", 1, str(Path(scratch, "latest")))
        for version in args.adapters:
            # As a trainer does that saves each version over the last.
            shutil.rmtree(adapter.path, ignore_errors=True)
            shutil.copytree(version, adapter.path)
            reload_adapter(llm, adapter)
            (output,) = llm.generate(args.prompt, sampling, lora_request=adapter, use_tqdm=False)
            print(
                f"{version}: {output.num_cached_tokens} cached tokens, {output.outputs[0].text!r}"
            )


if __name__ == "__main__":
    main()
