groups:
  - name: burstgate
    rules:
      - alert: GatewayDown
        expr: up{job="gateway"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The gateway does not answer.

      - alert: NoEngine
        expr: max by (instance, model) (burstgate_replica_up) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No engine of {{ $labels.model }} answers, so its requests fail. The gateway's log says why.

      - alert: ReplicaDown
        expr: burstgate_replica_up == 0 and on (instance, model) max by (instance, model) (burstgate_replica_up) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Replica {{ $labels.replica }} of {{ $labels.model }} is ejected, and the others carry its load.

      - alert: TurnsLoseTheirEngine
        expr: >-
          sum by (model) (rate(burstgate_turns_total{verdict=~"engine_failed|engine_unavailable|engine_timeout|internal_error"}[5m]))
          / sum by (model) (rate(burstgate_turns_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.model }}'s turns fail despite failover."

      - alert: FrequentFailovers
        expr: sum by (model) (rate(burstgate_failovers_total[10m])) / sum by (model) (rate(burstgate_turns_total[10m])) > 0.05
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Engines of {{ $labels.model }} keep breaking off, though clients may not see it yet. Read their logs.

      - alert: EmptyTurns
        expr: >-
          sum by (model) (rate(burstgate_turns_total{verdict=~"reasoning_without_output|reasoning_truncated|empty_output"}[15m]))
          / sum by (model) (rate(burstgate_turns_total[15m])) > 0.05
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.model }}'s turns give no answer. Try --recover 1."

      - alert: BrokenCalls
        expr: >-
          sum by (model) (rate(burstgate_turns_total{verdict=~"malformed_tool_call|truncated_tool_call|unknown_tool|invalid_output"}[15m]))
          / sum by (model) (rate(burstgate_turns_total[15m])) > 0.05
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.model }}'s turns have a bad call. Try --strict-tools."

      - alert: Overloaded
        expr: sum by (model) (rate(burstgate_refusals_total{code="overloaded"}[2m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Requests to {{ $labels.model }} are refused at --max-concurrency. Add a replica, or raise it.

      - alert: SlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (model, le) (rate(burstgate_time_to_first_token_seconds_bucket[10m]))) > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One turn in twenty of {{ $labels.model }} waits {{ $value | humanizeDuration }} for its first token.

      - alert: CacheTooSmall
        expr: rate(burstgate_engine_preemptions_total[10m]) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps preempting requests. Raise --kv-tokens, or add a replica."
