-- What is wrong, in one query. It has no rights of its own, so each user sees the problems of what the views show them.

CREATE FUNCTION inflow.probe_findings(id bigint, OUT kind text, OUT problem text)
RETURNS SETOF record LANGUAGE c ROWS 2 AS 'MODULE_PATHNAME', 'inflow_probe_findings';
COMMENT ON FUNCTION inflow.probe_findings IS 'Internal: what the last probe found wrong. Call inflow.health.';

CREATE VIEW inflow.subscription_finding AS
SELECT s.name, f.kind, f.problem, f.relation
FROM inflow.visible_subscription AS s
LEFT JOIN inflow.worker_status() AS w ON w.id = s.id
CROSS JOIN LATERAL (
    SELECT kind, problem, NULL::regclass AS relation FROM inflow.probe_findings(s.id)
    UNION ALL
    SELECT 'few_workers', pg_catalog.format('it runs with %s of its %s apply workers', s.apply_workers - w.missing_workers, s.apply_workers), NULL
    WHERE w.missing_workers > 0
    UNION ALL
    SELECT 'blocked', pg_catalog.format('it has waited for a lock since %s', pg_catalog.date_trunc('second', pg_catalog.min(waitstart))), NULL
    FROM pg_catalog.pg_locks WHERE pid = ANY (w.pids)
    HAVING pg_catalog.min(waitstart) < pg_catalog.clock_timestamp() - pg_catalog.current_setting('deadlock_timeout')::interval
    UNION ALL
    SELECT 'blocked', pg_catalog.format('a copy has waited for the provider''s open transactions since %s',
        pg_catalog.date_trunc('second', pg_catalog.min(state_change))), NULL
    FROM pg_catalog.pg_stat_activity WHERE pid = ANY (w.pids) AND query = 'waiting for a snapshot'
    HAVING pg_catalog.min(state_change) < pg_catalog.clock_timestamp() - pg_catalog.current_setting('deadlock_timeout')::interval
    UNION ALL
    SELECT CASE remote_layout ->> 'gap' WHEN 'kept' THEN 'keeps_rows' ELSE 'may_diverge' END,
        pg_catalog.format('table %s may have had changes on the provider that were not sent, so its rows may differ', relation), relation
    FROM inflow.subscription_table WHERE subscription_id = s.id AND remote_layout ->> 'gap' <> 'open'
    UNION ALL
    SELECT 'failing', CASE WHEN back.restart_lsn IS NULL THEN 'its way back has lost its slot here, so there is no going back'
        ELSE 'the old database does not follow this one, and the old server''s log says why' END, NULL
    FROM inflow.migration AS m
    LEFT JOIN pg_catalog.pg_replication_slots AS back ON back.slot_name = 'inflow_way_back_' || pg_catalog.to_hex(s.id)
    WHERE m.subscription_id = s.id AND m.phase = 'cut_over' AND m.has_way_back AND NOT m.is_switching
        AND back.active IS NOT TRUE AND NOT pg_catalog.pg_is_in_recovery()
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
            CASE WHEN NOT enabled AND coalesce(wal_status, '') NOT IN ('lost', 'missing')
                THEN format('SELECT inflow.enable_subscription(%L);', name)
            END AS enabling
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
    FROM s WHERE enabling IS NOT NULL AND error_message IS NULL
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
    FROM s WHERE enabled AND lag > max_lag
        AND (state <> 'copying' OR name IN (SELECT subscription FROM inflow.tables WHERE state = 'ready'))
    UNION ALL
    SELECT 'error', name, format('transactions are set aside in quarantine: %s', quarantined),
        format('Mend what inflow.quarantine shows, and then: SELECT inflow.replay_quarantined(%s);', quoted), 'quarantined'
    FROM s WHERE quarantined > 0
    UNION ALL
    SELECT CASE f.kind WHEN 'failing' THEN 'error' ELSE 'warning' END, name, f.problem, CASE f.kind
            WHEN 'failing' THEN format('If you will not go back: SELECT inflow.finish_migration(%s);', quoted)
            WHEN 'may_diverge' THEN format('SELECT inflow.resync_table(%s, %L); That removes the rows which the provider lacks. '
                'To keep them, call inflow.verify with repair => true and delete_extra => false instead. '
                'Once all such tables are mended, inflow.reset_counts clears these warnings.', quoted, f.relation)
            WHEN 'keeps_rows' THEN format('SELECT * FROM inflow.verify(%s, %L); Its extra rows are yours to keep, or were deleted there unseen: '
                'compare its keys with the provider''s to tell which. For the others, add repair => true and delete_extra => false. '
                'Once all such tables are mended, inflow.reset_counts clears these warnings.', quoted, f.relation)
            WHEN 'no_contact' THEN format(
                'Its lag and its slot are not brought up to date until the provider answers. If that has moved: SELECT inflow.alter_subscription(%s, connection => ...);', quoted)
            WHEN 'unsubscribed' THEN format(
                'If a table is new, let our role read it there, and create it here unless create_tables is on. Then: SELECT inflow.refresh_subscription(%s);', quoted)
            WHEN 'few_workers' THEN format(
                'Raise max_worker_processes and restart the server, or: SELECT inflow.alter_subscription(%s, apply_workers => 1);', quoted)
            ELSE CASE WHEN blocked_by = '{}' THEN 'End the oldest in pg_stat_activity and pg_prepared_xacts on the provider.'
                ELSE format('End what blocks it, where 0 is a prepared transaction: SELECT pg_terminate_backend(unnest(%L::int[]));', blocked_by)
            END
        END, CASE f.kind WHEN 'keeps_rows' THEN 'may_diverge' ELSE f.kind END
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
    SELECT 'warning', name, format('the slot of its way back holds %s of WAL here', pg_size_pretty(held)),
        format('See what keeps the old database''s subscription. If you will not go back: SELECT inflow.finish_migration(%s);', quoted),
        'slot_holds_wal'
    FROM s JOIN pg_replication_slots AS back ON back.slot_name = 'inflow_way_back_' || to_hex(split_part(origin_name, '_', 3)::bigint),
        pg_wal_lsn_diff(CASE WHEN NOT pg_is_in_recovery() THEN pg_current_wal_lsn() END, back.restart_lsn) AS held
    WHERE held > max_retained_bytes
    UNION ALL
    SELECT 'warning', inbox::text, 'another session has it locked, so that its events can be neither changed nor counted',
        format('SELECT pg_terminate_backend(pid) FROM pg_locks WHERE relation = %L::regclass AND mode = ''AccessExclusiveLock'''
            ' AND database = (SELECT oid FROM pg_database WHERE datname = current_database());', inbox), 'blocked'
    FROM (SELECT inbox FROM i WHERE pending IS NULL UNION SELECT 'inflow.dead_events' FROM i WHERE dead IS NULL) AS locked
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
