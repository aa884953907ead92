# Prometheus rules over queries.yaml. Fit the thresholds to your provider's disk and your users' patience.
groups:
  - name: pg_inflow
    rules:
      - alert: InflowSubscriptionFailing
        expr: pg_inflow_subscription_failing == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.name }} keeps failing. inflow.subscriptions has the error and a hint."
      - alert: InflowSlotHoldsMuchWal
        expr: pg_inflow_subscription_slot_retained_bytes > 10e9
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "The slot of {{ $labels.name }} is filling the provider's disk."
      - alert: InflowSubscriptionDisabled
        expr: pg_inflow_subscription_enabled == 0
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.name }} is disabled, and its slot still holds WAL."
      - alert: InflowSubscriptionBehind
        expr: pg_inflow_subscription_lag_seconds > 300
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.name }} is over five minutes behind."
      - alert: InflowChangesQuarantined
        expr: pg_inflow_subscription_quarantined > 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.name }} holds changes. See inflow.quarantine."
      - alert: InflowInboxNotDrained
        expr: pg_inflow_inbox_oldest_seconds > 3600
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "An event has waited in {{ $labels.inbox }} for over an hour."
      - alert: InflowDeadEvents
        expr: pg_inflow_inbox_dead > 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.inbox }} has dead events. See inflow.dead_events."
