"""An RL loop in which the trainer and vLLM take turns on one GPU.

    python rl_colocated.py --model MODEL [vLLM engine flags]

The order is that of TRL's colocate mode and verl's hybrid engine: wake the weights, load the
trainer's, wake the cache, generate, sleep, and train.

It calls neither kvscrub nor `reset_prefix_cache`. With kvscrub installed, no rollout hits a block
of the last step's weights, in the prefix cache or in a KV connector's store.
"""

import os
from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM
from vllm import LLM, EngineArgs, PromptType, RequestOutput, SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser

PROMPT = "Continue this story. It was late, and the last train had left when the two of them met at"


def update_weights(llm: LLM, policy: torch.nn.Module) -> None:
    """Give the engine the policy's weights, and leave it awake."""
    was_asleep = llm.llm_engine.is_sleeping()
    # The cache wakes last, so that the update can use its memory.
    if was_asleep:
        llm.wake_up(tags=["weights"])
    weights = [(name, parameter.data) for name, parameter in policy.named_parameters()]
    llm.apply_model(lambda model: model.load_weights(weights))
    if was_asleep:
        llm.wake_up(tags=["kv_cache"])


def train_step(
    policy: torch.nn.Module, optimizer: torch.optim.Optimizer, groups: list[RequestOutput]
) -> float:
    """Take one REINFORCE step. Return how far the engine's log-probabilities were from ours."""
    device, gap = next(policy.parameters()).device, 0.0
    for group in groups:
        # Put your own reward here. This one is the share of even token ids.
        rewards = [sum(t % 2 == 0 for t in a.token_ids) / len(a.token_ids) for a in group.outputs]
        for answer, reward in zip(group.outputs, rewards, strict=True):
            tokens = torch.tensor([*group.prompt_token_ids, *answer.token_ids], device=device)
            count = len(answer.token_ids)
            logits = policy(tokens[None, :-1]).logits[0, -count:].float()
            logprob = logits.log_softmax(-1).gather(1, tokens[-count:, None]).sum()
            gap = max(gap, abs(logprob.item() - answer.cumulative_logprob) / count)
            ((sum(rewards) / len(rewards) - reward) * logprob).backward()
    optimizer.step()
    optimizer.zero_grad()
    return gap


def train(
    llm: LLM,
    policy: torch.nn.Module,
    prompts: list[PromptType],
    sampling: SamplingParams,
    steps: int,
    learning_rate: float,
) -> Iterator[float]:
    """Yield each step's gap per token. A gap beyond rounding means off-policy rollouts."""
    optimizer = torch.optim.SGD(policy.parameters(), lr=learning_rate)
    for _ in range(steps):
        update_weights(llm, policy)
        groups = llm.generate(prompts, sampling, use_tqdm=False)
        if llm.model_config.enable_sleep_mode:
            # Level 2 discards the weights too, since the next update replaces them.
            llm.sleep(level=2)
        yield train_step(policy, optimizer, groups)
        torch.cuda.empty_cache()


def main() -> None:
    parser = FlexibleArgumentParser(description="An RL loop with a colocated engine.")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    EngineArgs.add_cli_args(parser).set_defaults(enable_sleep_mode=True, gpu_memory_utilization=0.3)
    args = parser.parse_args()

    # Keep the worker in this process, where it can read the trainer's tensors.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(args))
    policy = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    policy.to(llm.llm_engine.vllm_config.device_config.device)

    sampling = SamplingParams(n=4, max_tokens=16, logprobs=0)
    gaps = train(llm, policy, [args.prompt], sampling, args.steps, args.learning_rate)
    for step, gap in enumerate(gaps):
        print(f"step {step}: engine and trainer differ by {gap:.4f} in log-probability per token")


if __name__ == "__main__":
    main()
