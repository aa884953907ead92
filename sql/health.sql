-- What is wrong, in one query. It has no rights of its own, so each user sees the problems of what the views show them.

CREATE FUNCTION inflow.probe_findings(id bigint, OUT kind text, OUT problem text)
RETURNS SETOF record LANGUAGE c ROWS 2 AS 'MODULE_PATHNAME', 'inflow_probe_findings';
COMMENT ON FUNCTION inflow.probe_findings IS 'Internal: what the last probe found wrong. Call inflow.health.';

CREATE VIEW inflow.subscription_finding AS
SELECT s.name, f.kind, f.problem
FROM inflow.visible_subscription AS s
LEFT JOIN inflow.worker_status() AS w ON w.id = s.id
CROSS JOIN LATERAL (
    SELECT kind, problem FROM inflow.probe_findings(s.id)
    UNION ALL
    SELECT 'few_workers', pg_catalog.format('it runs with %s of its %s apply workers', s.apply_workers - w.missing_workers, s.apply_workers)
    WHERE w.missing_workers > 0
    UNION ALL
    SELECT 'blocked', pg_catalog.format('it has waited for a lock since %s', pg_catalog.date_trunc('second', pg_catalog.min(waitstart)))
    FROM pg_catalog.pg_locks WHERE pid = ANY (w.pids)
    HAVING pg_catalog.min(waitstart) < pg_catalog.clock_timestamp() - pg_catalog.current_setting('deadlock_timeout')::interval
) AS f;
COMMENT ON VIEW inflow.subscription_finding IS 'Internal: the problems that no other view shows. Call inflow.health.';
GRANT SELECT ON inflow.subscription_finding TO PUBLIC;

CREATE FUNCTION inflow.health(
    max_lag interval DEFAULT '5 minutes',
    max_retained_bytes bigint DEFAULT 10737418240,
    max_event_age interval DEFAULT '1 hour',
    OUT severity text, OUT object text, OUT problem text, OUT fix text, OUT kind text
) RETURNS SETOF record LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH s AS MATERIALIZED (
        SELECT *, quote_literal(name) AS quoted,
            CASE WHEN NOT enabled THEN format('SELECT inflow.enable_subscription(%L);', name) END AS enabling
        FROM inflow.subscriptions
    ), i AS MATERIALIZED (
        TABLE inflow.inboxes
    )
    SELECT 'error', name,
        concat(error_message, ', in table ' || error_table, ', at key ' || error_key::text),
        concat_ws(' ', error_hint, CASE
            WHEN error_hint ~ 'inflow[.]' THEN NULL
            WHEN error_sqlstate = '23505' AND on_conflict = 'error' THEN format(
                'Remove the local row, or let the provider''s win: SELECT inflow.alter_subscription(%s, on_conflict => ''apply_remote'');', quoted)
            WHEN error_sqlstate ~ '^(22|23|P0)' AND error_lsn IS NOT NULL THEN format(
                'Mend the cause, or set such transactions aside: SELECT inflow.alter_subscription(%s, on_error => ''quarantine'');', quoted)
            WHEN enabled THEN 'It goes on by itself once the cause is gone. inflow.subscriptions has the details.'
        END, enabling), 'failing'
    FROM s WHERE error_message IS NOT NULL
    UNION ALL
    SELECT 'error', name, format('the copy of table %s fails: %s', t.relation, t.error_message),
        'It is tried again by itself once the cause is gone. inflow.tables shows how far it has come.', 'failing'
    FROM s JOIN inflow.tables AS t ON t.subscription = s.name WHERE t.error_message <> s.error_message
    UNION ALL
    SELECT 'warning', name, 'it is disabled, and its slot holds WAL on the provider',
        format('%s or, if it is not needed: SELECT inflow.drop_subscription(%s);', enabling, quoted), 'disabled'
    FROM s WHERE NOT enabled AND error_message IS NULL
        AND name NOT IN (SELECT name FROM inflow.migrations WHERE phase IN ('cut_over', 'cut_back'))
    UNION ALL
    SELECT 'error', name, format('its slot "%s" on the provider is %s', slot_name, wal_status),
        format('SELECT inflow.restart_subscription(%s);', quoted), 'slot_lost'
    FROM s WHERE wal_status IN ('lost', 'missing')
        AND name NOT IN (SELECT name FROM inflow.migrations WHERE phase IN ('cut_over', 'cut_back'))
    UNION ALL
    SELECT 'error', name,
        format('its slot holds %s of WAL, and the provider gives it up after %s more',
            pg_size_pretty(slot_retained_bytes), pg_size_pretty(greatest(safe_wal_size, 0))),
        concat_ws(' ', 'Raise max_slot_wal_keep_size on the provider until inflow.subscriptions shows it current.', enabling),
        'slot_near_limit'
    FROM s WHERE wal_status = 'unreserved' OR safe_wal_size < slot_retained_bytes / 3
    UNION ALL
    SELECT 'warning', name, format('its slot holds %s of WAL on the provider', pg_size_pretty(slot_retained_bytes)),
        format('Get it going, and end the provider''s long transactions. To free the disk at once: SELECT inflow.drop_subscription(%s);', quoted),
        'slot_holds_wal'
    FROM s WHERE slot_retained_bytes > max_retained_bytes
    UNION ALL
    SELECT 'warning', name, format('it is %s behind', date_trunc('second', lag)),
        'See blocked_by and eta in inflow.subscriptions, and slow_because in inflow.tables.', 'behind'
    FROM s WHERE enabled AND lag > max_lag AND state <> 'copying'
    UNION ALL
    SELECT 'error', name, format('transactions are set aside in quarantine: %s', quarantined),
        format('Mend what inflow.quarantine shows, and then: SELECT inflow.replay_quarantined(%s);', quoted), 'quarantined'
    FROM s WHERE quarantined > 0
    UNION ALL
    SELECT 'warning', name, f.problem, CASE f.kind
            WHEN 'no_contact' THEN format(
                'Its lag and its slot are unknown until the provider answers. If that has moved: SELECT inflow.alter_subscription(%s, connection => ...);', quoted)
            WHEN 'unsubscribed' THEN format('Create them here, unless create_tables is on, and then: SELECT inflow.refresh_subscription(%s);', quoted)
            WHEN 'few_workers' THEN format(
                'Raise max_worker_processes and restart the server, or: SELECT inflow.alter_subscription(%s, apply_workers => 1);', quoted)
            ELSE format('End the sessions that blocked_by in inflow.subscriptions names: %s. A 0 is a prepared transaction.', blocked_by)
        END, f.kind
    FROM s JOIN inflow.subscription_finding AS f USING (name)
    UNION ALL
    SELECT 'warning', subscription, format('conflicts in table %s may have left the two servers different: %s', relation, count(*)),
        format('Compare with SELECT * FROM inflow.verify(%L, %L); and once they are equal: SELECT inflow.reset_counts(%1$L);', subscription, relation),
        'may_diverge'
    FROM inflow.conflicts WHERE may_diverge GROUP BY subscription, relation
    UNION ALL
    SELECT 'warning', name, CASE WHEN m.error_message IS NULL THEN 'the migration is over, but for its way back and what it made' ELSE m.error_message END,
        CASE WHEN m.error_message IS NULL THEN format('When you will not go back: SELECT inflow.finish_migration(%s);', quoted)
            ELSE format('SELECT * FROM inflow.%s(%s);', CASE phase WHEN 'cut_back' THEN phase ELSE 'cut_over' END, quoted)
        END, 'migration'
    FROM s JOIN inflow.migrations AS m USING (name)
    WHERE s.error_message IS NULL AND (m.error_message IS NOT NULL OR phase IN ('cut_over', 'cut_back'))
    UNION ALL
    SELECT 'error', name,
        format('the old database does not follow this one, and its slot "%s" here holds %s of WAL',
            back.slot_name, coalesce(pg_size_pretty(pg_current_wal_lsn() - back.restart_lsn), 'none')),
        format('The old server''s log says why. If you will not go back: SELECT inflow.finish_migration(%s);', quoted), 'failing'
    FROM s JOIN inflow.migrations AS m USING (name)
    JOIN pg_replication_slots AS back ON back.slot_name = 'inflow_way_back_' || to_hex(split_part(origin_name, '_', 3)::bigint)
    WHERE phase = 'cut_over' AND m.error_message IS NULL AND NOT back.active
    UNION ALL
    SELECT 'error', inbox::text, format('events have used up their attempts: %s', dead),
        format('See last_error in inflow.dead_events, and then: SELECT inflow.requeue_dead_events(inbox => %L);', inbox), 'dead_events'
    FROM i WHERE dead > 0
    UNION ALL
    SELECT 'warning', inbox::text, format('its oldest event has waited for %s', date_trunc('second', oldest_age)),
        format('Start a worker that calls inflow.claim_events(inbox => %L).', inbox), 'old_events'
    FROM i WHERE oldest_age > max_event_age
    ORDER BY 1, 2, 5, 3
$$;
COMMENT ON FUNCTION inflow.health IS 'One row for each present problem of a subscription, a migration or an inbox, with its fix.';

CREATE FUNCTION inflow.reset_counts(name text)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_reset_counts';
COMMENT ON FUNCTION inflow.reset_counts IS 'Sets the counts of a subscription and of its tables to zero.';
