# For `promtool test rules`. Each case has servers that must raise the alert, and servers that must not.
rule_files: [../../deploy/prometheus/rules.yaml]
evaluation_interval: 1m

tests:
  - name: absence
    interval: 1m
    input_series:
      - {series: 'vllm:kv_cache_usage_perc{job="j", instance="stock", engine="0", model_name="m"}', values: 0x10}
      - {series: 'vllm:kv_cache_usage_perc{job="j", instance="stock", engine="1", model_name="m"}', values: 0x10}
      # The labels that the chart's ServiceMonitor gives. One alert, although both signs are there.
      - {series: 'vllm:kv_cache_usage_perc{job="j", instance="chart", container="vllm", pod="p", engine="0"}', values: 0x10}
      - {series: 'up{job="j", instance="chart", container="vllm", pod="p"}', values: 1x10}
      - {series: 'up{job="j", instance="no-log-stats", container="vllm"}', values: 1x10}

      - {series: 'up{job="j", instance="loading", container="vllm"}', values: 0x10}
      - {series: 'up{job="j", instance="router", container="router-container"}', values: 1x10}
      - {series: 'vllm:num_requests_running{job="j", instance="router", server="s"}', values: 0x10}
      - {series: 'vllm:kv_cache_usage_perc{job="j", instance="sound", engine="0"}', values: 0x10}
      - {series: 'kvscrub_protected{job="j", instance="sound", engine="0", rank="0"}', values: _ 1x9}
      - {series: 'vllm:kv_cache_usage_perc{job="j", instance="disabled", engine="0"}', values: 0x10}
      - {series: 'kvscrub_protected{job="j", instance="disabled", engine="0", rank="0"}', values: 0x10}
    promql_expr_test:
      - &none
        expr: ALERTS{alertstate="firing", instance!="disabled"}
        eval_time: 4m
      - <<: *none
        eval_time: 5m
        exp_samples:
          - {value: 1, labels: 'ALERTS{alertname="KvscrubAbsent", alertstate="firing", severity="critical", job="j", instance="stock"}'}
          - {value: 1, labels: 'ALERTS{alertname="KvscrubAbsent", alertstate="firing", severity="critical", job="j", instance="chart", container="vllm", pod="p"}'}
          - {value: 1, labels: 'ALERTS{alertname="KvscrubAbsent", alertstate="firing", severity="critical", job="j", instance="no-log-stats", container="vllm"}'}
      - {expr: 'ALERTS{alertname="KvscrubAbsent", instance="disabled"}', eval_time: 10m}

  - name: no protection
    interval: 1m
    input_series:
      - {series: 'kvscrub_protected{instance="one-rank", engine="0", rank="0"}', values: 1x10}
      - {series: 'kvscrub_protected{instance="one-rank", engine="0", rank="1"}', values: 1 1 0 0 0 1x5}
      - {series: 'kvscrub_protected{instance="a-moment", engine="0", rank="0"}', values: 1 1 1 0 1x6}
      - {series: 'kvscrub_protected{instance="sound", engine="0", rank="0"}', values: 1x10}
    promql_expr_test:
      - {expr: &firing 'sum by (alertname, instance) (ALERTS{alertstate="firing"})', eval_time: 2m}
      - expr: *firing
        eval_time: 3m
        exp_samples: [{value: 1, labels: '{alertname="KvscrubNotProtecting", instance="one-rank"}'}]
      - {expr: *firing, eval_time: 5m}

  - name: corrupt blocks
    interval: 1m
    input_series:
      - {series: 'kvscrub_corrupt_blocks_total{instance="later", when="hit"}', values: 0x20 1x40}
      - {series: 'kvscrub_corrupt_blocks_total{instance="later", when="scrub"}', values: 0x20 2x40}
      - {series: 'kvscrub_corrupt_blocks_total{instance="before-the-first-scrape", when="load"}', values: _x20 1x40}
      - {series: 'kvscrub_corrupt_blocks_total{instance="sound", when="hit"}', values: 0x60}
      # Old damage, which neither a gap in the scrapes nor a restart may report again.
      - {series: 'kvscrub_corrupt_blocks_total{instance="gap", when="hit"}', values: 3x1 _x19 3x40}
      - {series: 'kvscrub_corrupt_blocks_total{instance="restarted", when="hit"}', values: 3x20 0x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 19m}
      - expr: *firing
        eval_time: 22m
        exp_samples:
          - {value: 1, labels: '{alertname="KvscrubCorruptBlocks", instance="later"}'}
          - {value: 1, labels: '{alertname="KvscrubCorruptBlocks", instance="before-the-first-scrape"}'}
      - {expr: *firing, eval_time: 32m}

  - name: failing requests
    interval: 1m
    input_series:
      - {series: 'vllm:request_success_total{instance="corrupt", engine="0", model_name="m", finished_reason="error"}', values: 0x4 1x20}
      - {series: 'vllm:request_success_total{instance="nan", engine="0", model_name="m", finished_reason="error"}', values: 0x4 1x20}
      - {series: 'kvscrub_nan_requests_total{instance="nan", outcome="failed"}', values: 0x4 1x20}
      - {series: 'kvscrub_nan_requests_total{instance="no-log-stats", outcome="aborted"}', values: 0x4 1x20}

      - {series: 'vllm:request_success_total{instance="sound", finished_reason="error"}', values: 0x24}
      - {series: 'vllm:request_success_total{instance="sound", finished_reason="abort"}', values: 0+5x24}
      - {series: 'kvscrub_nan_requests_total{instance="sound", outcome="recovered"}', values: 0+1x24}
      - {series: 'kvscrub_nan_requests_total{instance="sound", outcome="cancelled"}', values: 0+1x24}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m}
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {value: 1, labels: '{alertname="KvscrubFailingRequests", instance="corrupt"}'}
          - {value: 1, labels: '{alertname="KvscrubFailingRequests", instance="nan"}'}
          - {value: 1, labels: '{alertname="KvscrubFailingRequests", instance="no-log-stats"}'}
      - {expr: *firing, eval_time: 16m}

  - name: overdue retention
    interval: 1m
    input_series:
      - {series: 'kvscrub_retention_seconds{instance="stuck", engine="0"}', values: 300x12}
      - {series: 'kvscrub_retention_seconds{instance="stuck", engine="1"}', values: 300x12}
      - {series: 'kvscrub_oldest_cached_seconds{instance="stuck", engine="0"}', values: 0x12}
      - {series: 'kvscrub_oldest_cached_seconds{instance="stuck", engine="1"}', values: 0+60x10 0 0}

      - {series: 'kvscrub_retention_seconds{instance="busy", engine="0"}', values: 300x12}
      - {series: 'kvscrub_oldest_cached_seconds{instance="busy", engine="0"}', values: 305x12}
      - {series: 'kvscrub_oldest_cached_seconds{instance="no-retention", engine="0"}', values: 9000+60x12}
    promql_expr_test:
      - {expr: *firing, eval_time: 7m}
      - {expr: *firing, eval_time: 11m}
    alert_rule_test:
      - alertname: KvscrubRetentionOverdue
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, instance: stuck, engine: "1"}
            exp_annotations:
              summary: stuck keeps cached blocks for longer than KVSCRUB_RETENTION.
              description: The oldest block of engine 1 should have been erased 3m 0s ago.
              runbook: docs/troubleshooting.md#kvscrubretentionoverdue
