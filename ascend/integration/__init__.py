"""vllm-ascend's model runners and layers. Nothing here imports vllm-ascend itself."""
