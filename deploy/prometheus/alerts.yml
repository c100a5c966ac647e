groups:
  - name: fuseline
    rules:
      - alert: FuselineDown
        expr: up{job=~".*fuseline.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses Prometheus's key."

      - alert: FuselineWorkerDown
        expr: fuseline_worker_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} has no worker. Run `fuseline devices` there."

      - alert: FuselineWorkerRestarting
        expr: increase(fuseline_worker_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "The worker of {{ $labels.device }} on {{ $labels.instance }} keeps dying. The log has the causes."

      - alert: FuselineModelNotServing
        expr: fuseline_model_versions{state=~"failed|isolated"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A version on {{ $labels.instance }} is {{ $labels.state }}. GET /api/models says which, and why."

      - alert: FuselineRequestsFailing
        expr: |
          sum by (job, model) (rate(fuseline_requests_total{outcome=~"error|unavailable|timeout"}[5m]))
            / sum by (job, model) (rate(fuseline_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.model }} fail on the server's side."

      - alert: FuselineQueueSlow
        expr: histogram_quantile(0.9, sum by (job, model, le) (rate(fuseline_queue_duration_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of requests to {{ $labels.model }} wait over a second for a lane. Add devices or replicas."

      - alert: FuselineFirstTokenSlow
        expr: |
          histogram_quantile(0.9, sum by (job, model, le) (rate(fuseline_first_token_duration_seconds_bucket[5m]))) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the answers of {{ $labels.model }} take over 2 s to begin. Add devices or replicas."

      - alert: FuselineSlotsNearlyFull
        expr: avg_over_time(fuseline_sequences[5m]) / fuseline_sequence_slots > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} has few slots left. Raise its option `sequences`."

      - alert: FuselineEvictingOften
        expr: rate(fuseline_evictions_total[10m]) * 60 > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The models in use on {{ $labels.instance }} do not fit the memory budget of {{ $labels.device }}."
