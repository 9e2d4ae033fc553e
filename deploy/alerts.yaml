# Prometheus alerts. They expect one job for each cluster, that scrapes every service's --metrics-port.
# The latency thresholds are the controller's default targets: change them together.
groups:
  - name: cleave
    rules:
      # A model counts as removed once it has no member left and the controller no longer scales it.
      - alert: CleaveRoleMissing
        expr: |
          (
            count by (job, model, role) (max_over_time(cleave_draining[6h]))
              unless count by (job, model, role) (cleave_draining == 0)
          ) and on (job, model) (cleave_draining or cleave_controller_replicas)
          or on (job, role) (
            count by (job, role) (max_over_time(cleave_draining[6h]))
              unless count by (job, role) (cleave_draining == 0)
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has no {{ $labels.role }} that takes requests{{ with $labels.model }} for {{ . }}{{ end }}."
      - alert: CleaveRequestsFail
        expr: |
          sum by (job, model) (rate(cleave_requests_total{outcome=~"internal_error|unavailable|deadline_exceeded"}[5m]))
            / sum by (job, model) (rate(cleave_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} in {{ $labels.job }} fail."
      - alert: CleaveOverloaded
        expr: |
          sum by (job, model) (rate(cleave_requests_total{outcome="overloaded"}[5m]))
            / sum by (job, model) (rate(cleave_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} in {{ $labels.job }} refuses {{ $value | humanizePercentage }} of its requests for lack of room."
      - alert: CleaveFirstTokenSlow
        expr: histogram_quantile(0.9, sum by (job, model, le) (rate(cleave_first_token_seconds_bucket[5m]))) > 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the TTFTs of {{ $labels.model }} in {{ $labels.job }} are over {{ $value | humanizeDuration }}."
      - alert: CleaveTokensSlow
        expr: histogram_quantile(0.9, sum by (job, model, le) (rate(cleave_token_gap_seconds_bucket[5m]))) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the inter-token latencies of {{ $labels.model }} in {{ $labels.job }} are over {{ $value | humanizeDuration }}."
      - alert: CleaveKvFull
        expr: |
          sum by (job, model) (cleave_kv_blocks_held{role="decode"})
            / sum by (job, model) (cleave_kv_blocks_capacity{role="decode"}) > 0.9
          or sum by (job, model) (rate(cleave_preemptions_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Decode of {{ $labels.model }} in {{ $labels.job }} is short of KV blocks. Add workers, or raise kv-cache-memory-bytes."
      - alert: CleaveKvFetchesFail
        expr: |
          sum by (job, model) (rate(cleave_kv_computed_tokens_total{reason="failed"}[10m]))
            / sum by (job, model) (rate(cleave_prompt_tokens_total[10m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.model }} in {{ $labels.job }} compute KV that they fail to fetch. Their logs say why."
      - alert: CleaveResumesOften
        expr: |
          sum by (job, model) (rate(cleave_resumes_total[10m]))
            / sum by (job, model) (rate(cleave_requests_total[10m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.model }} in {{ $labels.job }} keep losing their workers. Look for restarts."
      - alert: CleaveNoLeader
        expr: max by (job) (cleave_controller_leader) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No controller of {{ $labels.job }} holds the Lease, so nothing scales."
      - alert: CleaveLoadUnknown
        expr: max by (job, model, role) (cleave_controller_stale) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The controller of {{ $labels.job }} cannot see the load of {{ $labels.role }} for {{ $labels.model }}, and holds still."
      - alert: CleaveScalingLimited
        expr: max by (job, model, role) (cleave_controller_limited) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.role }} of {{ $labels.model }} in {{ $labels.job }} needs more workers than its maximum or the GPU budget allows."
