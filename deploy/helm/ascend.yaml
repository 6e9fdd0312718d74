# For the image from Dockerfile.ascend. Give this file after values.yaml, whose `env` it replaces.
servingEngineSpec:
  # The chart's default is NVIDIA's. Name your cluster's Ascend runtime class here, if it has one.
  runtimeClassName: ""
  env:
    # To roll back, change this to "off", in quotes, and nothing else.
    - name: KVSCRUB_MODE
      value: "allocate"
    - name: KVSCRUB_STRICT
      value: "on"
    # Without vllm-ascend's own plugins in this list, vLLM would not find the NPU.
    - name: VLLM_PLUGINS
      value: "ascend,ascend_kv_connector,ascend_model,ascend_model_loader,ascend_service_profiling,\
        kvscrub,kvscrub_routes,lora_filesystem_resolver"
    - name: KVSCRUB_ADMIN_KEY
      valueFrom:
        secretKeyRef: {name: kvscrub, key: admin-key}
