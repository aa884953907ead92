# Prometheus rules over queries.yaml, which has the thresholds. For each, SELECT * FROM inflow.health() gives the fix.
groups:
  - name: pg_inflow
    rules:
      - alert: InflowSubscriptionFailing
        expr: pg_inflow_health_problems{kind="failing"} > 0
        for: 5m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.object }} has an error."}
      - alert: InflowSlotLost
        expr: pg_inflow_health_problems{kind="slot_lost"} > 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.object }} has lost its slot."}
      - alert: InflowSlotNearLimit
        expr: pg_inflow_health_problems{kind="slot_near_limit"} > 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.object }} is about to lose its slot."}
      - alert: InflowSlotHoldsMuchWal
        expr: pg_inflow_health_problems{kind="slot_holds_wal"} > 0
        for: 10m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.object }} is filling a disk with WAL."}
      - alert: InflowProviderSilent
        expr: pg_inflow_health_problems{kind="no_contact"} > 0
        for: 5m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.object }} has no word of its provider, so its lag is unknown."}
      - alert: InflowSubscriptionDisabled
        expr: pg_inflow_health_problems{kind="disabled"} > 0
        for: 1h
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.object }} is disabled, and its slot still holds WAL."}
      - alert: InflowSubscriptionBehind
        expr: pg_inflow_health_problems{kind="behind"} > 0
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.object }} is far behind."}
      - alert: InflowSubscriptionBlocked
        expr: pg_inflow_health_problems{kind="blocked"} > 0
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.object }} waits for a lock or a transaction."}
      - alert: InflowChangesQuarantined
        expr: pg_inflow_health_problems{kind="quarantined"} > 0
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.object }} holds changes in quarantine."}
      - alert: InflowTableNotSubscribed
        expr: pg_inflow_health_problems{kind="unsubscribed"} > 0
        for: 30m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.object }} has other tables than its publications."}
      - alert: InflowServersMayDiffer
        expr: pg_inflow_health_problems{kind="may_diverge"} > 0
        for: 1m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.object }} has a table that may differ from the provider's."}
      - alert: InflowTooFewWorkers
        expr: pg_inflow_health_problems{kind="few_workers"} > 0
        for: 30m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.object }} runs with fewer workers than it asks for."}
      - alert: InflowMigrationUnfinished
        expr: pg_inflow_health_problems{kind="migration"} > 0
        for: 1d
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.object }} is a migration that was not finished."}
      - alert: InflowInboxNotDrained
        expr: pg_inflow_health_problems{kind="old_events"} > 0
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.object }} has an event that has waited for long."}
      - alert: InflowDeadEvents
        expr: pg_inflow_health_problems{kind="dead_events"} > 0
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.object }} has dead events."}
      # No problem is no row, so an exporter that fails would look like health.
      - alert: InflowNotScraped
        expr: absent(pg_inflow_inbox_pending)
        for: 10m
        labels: {severity: page}
        annotations: {summary: "The exporter reports nothing of pg_inflow."}
