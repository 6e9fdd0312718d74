# Alerts for kvscrub. They need no particular job name, and they keep the labels of the target, such
# as `namespace` and `pod`.
groups:
  - name: kvscrub
    rules:
      # A server is known by a metric that only vLLM's engines have. With --disable-log-stats there
      # is none, so it is also known by the name of its container in the production-stack chart.
      - alert: KvscrubAbsent
        expr: |
          group without (engine, model_name) (vllm:kv_cache_usage_perc or up{container="vllm"} == 1)
            unless on (job, instance) kvscrub_protected
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} runs vLLM without kvscrub."
          description: kvscrub is not installed, not listed in VLLM_PLUGINS, or turned off.
          runbook: docs/troubleshooting.md#kvscrubabsent

      - alert: KvscrubNotProtecting
        expr: min without (engine, rank) (kvscrub_protected) == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "kvscrub is not protecting a worker of {{ $labels.instance }}."
          description: Run `kvscrub status` against that server to see the reason.
          runbook: docs/troubleshooting.md#kvscrubnotprotecting

      # increase() does not see what was counted before the first scrape, so the second half looks
      # for a new series that is already above zero.
      - alert: KvscrubCorruptBlocks
        expr: |
          sum without (when) (
            increase(kvscrub_corrupt_blocks_total[10m]) > 0
            or
            (kvscrub_corrupt_blocks_total > 0
              unless last_over_time(kvscrub_corrupt_blocks_total[1d] offset 10m))
          )
        labels:
          severity: warning
        annotations:
          summary: "kvscrub has found corrupt KV-cache blocks on {{ $labels.instance }}."
          description: >-
            The blocks were evicted, but the cause remains. The log lines that start with
            "kvscrub: corrupt block" say where the bytes came from.
          runbook: docs/troubleshooting.md#kvscrubcorruptblocks

      # vLLM's counter also has the requests that ended because of a corrupt block or a failed KV
      # load. kvscrub's has only those that met a NaN, but it is there with --disable-log-stats too.
      - alert: KvscrubFailingRequests
        expr: |
          sum without (engine, model_name, finished_reason) (
            increase(vllm:request_success_total{finished_reason="error"}[10m])
          ) > 0
          or
          sum without (outcome) (
            increase(kvscrub_nan_requests_total{outcome=~"failed|aborted"}[10m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: "Requests on {{ $labels.instance }} are ending with an error."
          description: They met a NaN or a corrupt block, or a KV connector could not load their blocks.
          runbook: docs/troubleshooting.md#kvscrubfailingrequests

      # The margin allows for many blocks that expire at once, which takes a few seconds.
      - alert: KvscrubRetentionOverdue
        expr: kvscrub_oldest_cached_seconds - kvscrub_retention_seconds > 30
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps cached blocks for longer than KVSCRUB_RETENTION."
          description: >-
            The oldest block of engine {{ $labels.engine }} should have been erased
            {{ $value | humanizeDuration }} ago.
          runbook: docs/troubleshooting.md#kvscrubretentionoverdue
