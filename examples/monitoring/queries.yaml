# For postgres_exporter's --extend.query-path. Connect to each database that has pg_inflow, as a member of pg_monitor.
# A figure that is not known is NaN, since a zero would look healthy.
pg_inflow_health:
  query: |
    SELECT current_database() AS datname, object, kind, severity, count(*) AS problems
    FROM inflow.health(max_lag => '5 minutes', max_event_age => '1 hour') GROUP BY object, kind, severity
  metrics:
    - datname: {usage: LABEL, description: The database}
    - object: {usage: LABEL, description: The subscription or the inbox}
    - kind: {usage: LABEL, description: The kind of problem}
    - severity: {usage: LABEL, description: error or warning}
    - problems: {usage: GAUGE, description: The rows of inflow.health}

pg_inflow_subscription:
  query: |
    SELECT current_database() AS datname, name, enabled::int, (error_message IS NOT NULL)::int AS failing,
        coalesce(extract(epoch FROM lag)::float8, 'NaN') AS lag_seconds, coalesce(lag_bytes::float8, 'NaN') AS lag_bytes,
        coalesce(slot_retained_bytes::float8, 'NaN') AS slot_retained_bytes, quarantined,
        transactions AS transactions_total, conflicts AS conflicts_total, errors AS errors_total
    FROM inflow.subscriptions
  metrics:
    - datname: {usage: LABEL, description: The database}
    - name: {usage: LABEL, description: The subscription}
    - enabled: {usage: GAUGE, description: 1 if it is enabled}
    - failing: {usage: GAUGE, description: 1 while an error stands}
    - lag_seconds: {usage: GAUGE, description: The age of the oldest transaction that is not applied}
    - lag_bytes: {usage: GAUGE, description: The provider's WAL that is not applied}
    - slot_retained_bytes: {usage: GAUGE, description: The WAL that the slot holds on the provider}
    - quarantined: {usage: GAUGE, description: Transactions that are set aside}
    - transactions_total: {usage: COUNTER, description: Source transactions}
    - conflicts_total: {usage: COUNTER, description: Conflicts that were settled}
    - errors_total: {usage: COUNTER, description: Errors}

pg_inflow_inbox:
  query: |
    SELECT current_database() AS datname, inbox::text, coalesce(pending::float8, 'NaN') AS pending,
        coalesce(dead::float8, 'NaN') AS dead,
        CASE pending WHEN 0 THEN 0 ELSE coalesce(extract(epoch FROM oldest_age)::float8, 'NaN') END AS oldest_seconds
    FROM inflow.inboxes
  metrics:
    - datname: {usage: LABEL, description: The database}
    - inbox: {usage: LABEL, description: The inbox}
    - pending: {usage: GAUGE, description: Events that wait}
    - dead: {usage: GAUGE, description: Events that used up their attempts}
    - oldest_seconds: {usage: GAUGE, description: The age of the oldest event}
