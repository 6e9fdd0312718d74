# An example of your own values. Only the image has to do with kvscrub.
servingEngineSpec:
  modelSpec:
    - name: qwen
      repository: registry.example.com/vllm-kvscrub
      tag: latest
      modelURL: Qwen/Qwen3-8B
      replicaCount: 2
      requestCPU: 8
      requestMemory: 32Gi
      requestGPU: 1
      vllmConfig:
        # The chart turns prefix caching off in any vllmConfig that does not ask for it.
        enablePrefixCaching: true
        maxModelLen: 16384
