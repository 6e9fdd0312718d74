"""TRL's GRPO with a colocated engine. It neither imports nor calls kvscrub.

Its arguments are a model, a folder, and the engine options that TRL has no settings for. It prints
each step's largest gap between the engine's log-probabilities and the trainer's.
"""

import json
import sys

import pyarrow
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_generation

from tests.engines.attention import use_torch_attention

model, folder, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
use_torch_attention()
make_llm = vllm_generation.LLM
vllm_generation.LLM = lambda **own: make_llm(**own | options)

trainer = GRPOTrainer(
    model=model,
    reward_funcs=lambda completion_ids, **_: [float(sum(ids) % 7) for ids in completion_ids],
    train_dataset=Dataset(pyarrow.table({"prompt": ["abc" * 12] * 4}), fingerprint="prompts"),
    args=GRPOConfig(
        folder,
        use_vllm=True,
        vllm_mode="colocate",
        vllm_max_model_length=64,
        use_cpu=True,
        bf16=False,
        learning_rate=0.02,
        max_steps=2,
        num_generations=2,
        per_device_train_batch_size=2,
        max_completion_length=3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    ),
)
trainer.train()
gap = "sampling/sampling_logp_difference/max"
print("gaps:", json.dumps([step[gap] for step in trainer.state.log_history if gap in step]))
