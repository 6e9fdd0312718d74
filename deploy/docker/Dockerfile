# vLLM's official image, with kvscrub. Build it from the root of the repository:
#
#   docker build -f deploy/docker/Dockerfile -t REGISTRY/vllm-kvscrub:TAG .
ARG BASE_IMAGE=vllm/vllm-openai:v0.36.0
FROM ${BASE_IMAGE}

# pip downloads the build backend from here, if you set it.
ARG PIP_INDEX_URL

# vLLM has installed all that kvscrub needs. The image also overrides some of torch's pins, such as
# NCCL's, which pip would put back if it resolved dependencies.
COPY . /usr/src/kvscrub
RUN python3 -m pip install --no-cache-dir --no-deps /usr/src/kvscrub && kvscrub --version
