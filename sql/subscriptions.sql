-- Subscriptions: what is stored, and the views over it.
--
-- The tables are the extension's own. They have no foreign keys, because workers run as a replica, where those do not
-- act. Each has a primary key, so that it can be changed in a database that publishes all its tables.

GRANT USAGE ON SCHEMA inflow TO PUBLIC;

CREATE DOMAIN inflow.subscription_owner AS oid;
COMMENT ON DOMAIN inflow.subscription_owner IS 'Internal: a role with "privileges" for this type owns a subscription.';

-- owner and connection only take values in. A trigger moves them to owning_role and sealed_connection, because a
-- publication would send a role's name, which a subscriber may lack, and a password.
CREATE TABLE inflow.subscription_config (
    id bigint PRIMARY KEY,
    name text NOT NULL UNIQUE,
    owner regrole,
    connection text,
    publications text[] NOT NULL,
    enabled boolean NOT NULL,
    slot_name text NOT NULL,
    slot_state text NOT NULL CHECK (slot_state IN ('wanted', 'creating', 'given', 'ready')),
    skip_lsn pg_lsn,
    disabled_at_lsn pg_lsn,
    provider_wins_ties boolean NOT NULL,
    create_tables boolean NOT NULL,
    format text NOT NULL,
    streaming boolean NOT NULL,
    two_phase boolean NOT NULL,
    origin text NOT NULL,
    failover boolean NOT NULL,
    run_as_owner boolean NOT NULL,
    synchronous_commit text NOT NULL,
    group_transactions boolean NOT NULL,
    on_conflict text NOT NULL,
    on_error text NOT NULL,
    follow_schema boolean NOT NULL,
    provider_identity jsonb, -- what tells this provider from another; NULL until the worker has looked
    took_over_at bigint, -- in microseconds since 2000; rows that were committed earlier count as the provider's
    owning_role inflow.subscription_owner NOT NULL,
    sealed_connection text,
    create_indexes boolean NOT NULL DEFAULT false,
    group_through text[] NOT NULL DEFAULT '{}',
    mapping jsonb,
    conflict_handler text, -- a name, so that it outlasts a dump
    apply_workers integer NOT NULL DEFAULT 1
);
-- With no policy, this keeps connection strings even from pg_read_all_data.
ALTER TABLE inflow.subscription_config ENABLE ROW LEVEL SECURITY;
COMMENT ON TABLE inflow.subscription_config IS 'Internal: one row a subscription. Read inflow.subscriptions.';

CREATE TABLE inflow.subscription_table (
    id bigint PRIMARY KEY,
    subscription_id bigint NOT NULL,
    relation regclass NOT NULL,
    remote_oid bigint NOT NULL,
    remote_schema text NOT NULL,
    remote_name text NOT NULL,
    remote_layout jsonb NOT NULL,
    state text NOT NULL CHECK (state IN ('pending', 'copying', 'copied', 'ready')),
    replace_rows boolean NOT NULL,
    copied_at_lsn pg_lsn NOT NULL DEFAULT '0/0',
    rows_copied bigint NOT NULL DEFAULT 0,
    delete_extra boolean,
    paired_at_lsn pg_lsn NOT NULL DEFAULT '0/0',
    oid_changed_at_lsn pg_lsn NOT NULL DEFAULT '0/0',
    is_heal boolean NOT NULL DEFAULT false,
    earlier_partners jsonb NOT NULL DEFAULT '[]',
    UNIQUE (subscription_id, remote_oid)
);
CREATE INDEX ON inflow.subscription_table (relation);
COMMENT ON TABLE inflow.subscription_table IS 'Internal: the subscribed tables. Read inflow.tables.';

CREATE TABLE inflow.migration (
    subscription_id bigint PRIMARY KEY,
    set_replica_identity boolean NOT NULL,
    phase text NOT NULL DEFAULT 'schema'
        CHECK (phase IN ('schema', 'copying', 'indexing', 'streaming', 'cut_over', 'cut_back')),
    is_switching boolean NOT NULL DEFAULT false,
    has_way_back boolean NOT NULL DEFAULT false,
    cut_over_at pg_lsn,
    expected_rows bigint,
    copy_began_at timestamptz,
    restored jsonb NOT NULL DEFAULT '{}',
    globals jsonb NOT NULL DEFAULT '{}'
);
COMMENT ON TABLE inflow.migration IS 'Internal: the subscriptions that move a whole database. Read inflow.migrations.';

CREATE TABLE inflow.copy_range (
    id bigint PRIMARY KEY,
    table_id bigint NOT NULL,
    first_page bigint NOT NULL,
    end_page bigint,
    basis text NOT NULL,
    position pg_lsn NOT NULL,
    rows bigint -- NULL until it is copied
);
CREATE INDEX ON inflow.copy_range (table_id);
COMMENT ON TABLE inflow.copy_range IS 'Internal: the ranges of large tables that are being copied. Read inflow.tables.';

CREATE TABLE inflow.former_table (
    subscription_id bigint NOT NULL,
    relation regclass NOT NULL,
    remote_oid bigint NOT NULL,
    remote_schema text NOT NULL,
    remote_name text NOT NULL,
    remote_layout jsonb NOT NULL,
    copied_at_lsn pg_lsn NOT NULL DEFAULT '0/0',
    PRIMARY KEY (subscription_id, relation)
);
COMMENT ON TABLE inflow.former_table IS 'Internal: tables that follow_schema has followed, in case they come back.';

CREATE TABLE inflow.subscription_error (
    subscription_id bigint NOT NULL,
    table_id bigint NOT NULL, -- of the copy that failed; 0 for the stream, -1 for the schema, and -2 for a migration
    sqlstate text NOT NULL,
    message text NOT NULL,
    detail text,
    hint text,
    relation regclass,
    row_key jsonb,
    source_lsn pg_lsn,
    occurred_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (subscription_id, table_id)
);
COMMENT ON TABLE inflow.subscription_error IS 'Internal: errors that still stand. Read inflow.subscriptions.';

CREATE TABLE inflow.table_backlog (
    table_id bigint NOT NULL,
    part bigint NOT NULL,
    messages bytea NOT NULL,
    PRIMARY KEY (table_id, part)
);
COMMENT ON TABLE inflow.table_backlog IS 'Internal: changes that arrived for a table while it was being copied.';

CREATE TABLE inflow.held_transaction (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    subscription_id bigint NOT NULL,
    source_lsn pg_lsn NOT NULL,
    source_time timestamptz NOT NULL,
    prepared_xid bigint, -- set while it only waits for the provider's COMMIT PREPARED
    held_behind bigint,
    error_sqlstate text,
    error_message text,
    error_table regclass,
    bytes bigint NOT NULL,
    change_count bigint NOT NULL DEFAULT 0,
    changes jsonb NOT NULL DEFAULT '[]',
    held_at timestamptz NOT NULL DEFAULT clock_timestamp()
);
CREATE INDEX ON inflow.held_transaction (subscription_id, id);
CREATE INDEX ON inflow.held_transaction (prepared_xid) WHERE prepared_xid IS NOT NULL;
COMMENT ON TABLE inflow.held_transaction IS 'Internal: source transactions set aside. Read inflow.quarantine.';

CREATE TABLE inflow.held_messages (
    transaction_id bigint NOT NULL,
    part bigint NOT NULL,
    messages bytea NOT NULL,
    PRIMARY KEY (transaction_id, part)
);
COMMENT ON TABLE inflow.held_messages IS 'Internal: the changes of the transactions set aside.';

CREATE TABLE inflow.conflict_log (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    subscription_id bigint NOT NULL,
    relation regclass NOT NULL,
    kind text NOT NULL,
    resolution text NOT NULL,
    local_row jsonb,
    remote_row jsonb,
    source_lsn pg_lsn,
    occurred_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    may_diverge boolean NOT NULL DEFAULT false
);
CREATE INDEX ON inflow.conflict_log (subscription_id, occurred_at);
CREATE INDEX ON inflow.conflict_log (subscription_id) WHERE may_diverge;
COMMENT ON TABLE inflow.conflict_log IS 'Internal: recent conflicts. Read inflow.conflicts.';

CREATE TABLE inflow.own_transaction (
    subscription_id bigint NOT NULL,
    xid bigint NOT NULL,
    PRIMARY KEY (subscription_id, xid)
);
COMMENT ON TABLE inflow.own_transaction IS
    'Internal: copies, replays and repairs, whose rows are the provider''s though their commits carry no origin.';

-- A rewrite gives every row the id of the transaction that alters the table, so all would pass for local writes.
CREATE FUNCTION inflow.note_rewrite() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- Only a row that is written shows the id of a subtransaction.
    INSERT INTO inflow.own_transaction
    SELECT DISTINCT subscription_id, 0 FROM inflow.subscription_table, pg_event_trigger_table_rewrite_oid() AS rewritten
    WHERE current_setting('track_commit_timestamp')::boolean
        AND (relation = rewritten OR relation IN (SELECT relid FROM pg_partition_ancestors(rewritten)));
    WITH noted AS (DELETE FROM inflow.own_transaction WHERE xid = 0 RETURNING subscription_id, xmin::text::bigint)
    INSERT INTO inflow.own_transaction TABLE noted ON CONFLICT DO NOTHING;
END
$$;
COMMENT ON FUNCTION inflow.note_rewrite IS 'Internal: keeps the rows of a rewritten table from passing for local writes.';

CREATE EVENT TRIGGER inflow_note_rewrite ON table_rewrite EXECUTE FUNCTION inflow.note_rewrite();
ALTER EVENT TRIGGER inflow_note_rewrite ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER inflow_note_rewrite IS 'Keeps the rows of a rewritten table from passing for local writes.';

CREATE FUNCTION inflow.worker_status(
    OUT id bigint, OUT pid integer, OUT streaming boolean, OUT lacks_worker boolean, OUT received_lsn pg_lsn,
    OUT applied_lsn pg_lsn, OUT provider_lsn pg_lsn, OUT retained_bytes bigint, OUT lag interval,
    OUT transactions bigint, OUT inserts bigint, OUT updates bigint, OUT deletes bigint, OUT conflicts bigint,
    OUT errors bigint, OUT groups bigint, OUT group_retries bigint, OUT batches bigint, OUT parallel_groups bigint,
    OUT missing_workers integer, OUT asked_at bigint, OUT wal_status text, OUT safe_wal_size bigint,
    OUT closing_rate bigint, OUT pids integer[]
) RETURNS SETOF record LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_worker_status';
COMMENT ON FUNCTION inflow.worker_status IS 'Internal: the workers'' counters. Read inflow.subscriptions.';

CREATE FUNCTION inflow.worker_failure(
    id bigint, OUT sqlstate text, OUT message text, OUT hint text, OUT microseconds_since_2000 bigint
) RETURNS SETOF record LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'inflow_worker_failure';
COMMENT ON FUNCTION inflow.worker_failure IS 'Internal: what keeps a worker from running. Read inflow.subscriptions.';

CREATE FUNCTION inflow.copy_status(
    OUT table_id bigint, OUT rows_copied bigint, OUT rows_expected bigint, OUT rows_per_second bigint,
    OUT is_indexing boolean
) RETURNS SETOF record LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_copy_status';
COMMENT ON FUNCTION inflow.copy_status IS 'Internal: the copies under way. Read inflow.tables.';

CREATE FUNCTION inflow.table_counts(OUT id bigint, OUT relation oid, OUT inserts bigint, OUT updates bigint, OUT deletes bigint)
RETURNS SETOF record LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_table_counts';
COMMENT ON FUNCTION inflow.table_counts IS 'Internal: the rows written to each table. Read inflow.tables.';

CREATE FUNCTION inflow.slow_because(id bigint, relation regclass)
RETURNS text LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'inflow_slow_because';
COMMENT ON FUNCTION inflow.slow_because IS 'Internal: what keeps a fast path off for a table. Read inflow.tables.';

-- A subscription runs only in the database that holds its origin. A dump, a clone and pg_upgrade leave that behind.
CREATE VIEW inflow.visible_subscription WITH (security_barrier) AS
SELECT s.id, s.name, s.owning_role::regrole AS owner, s.enabled AND o.roname IS NOT NULL AS enabled,
    o.roname AS origin_name, s.publications,
    s.slot_name, s.create_tables, s.format, s.streaming, s.two_phase, s.origin, s.failover, s.run_as_owner,
    s.synchronous_commit, s.group_transactions, s.on_conflict, s.on_error, s.follow_schema,
    pg_catalog.pg_has_role(s.owning_role::oid, 'USAGE') AS is_own, s.create_indexes, s.group_through,
    s.mapping, s.conflict_handler, s.apply_workers
FROM inflow.subscription_config AS s
JOIN pg_catalog.pg_database AS d ON d.datname = pg_catalog.current_database()
LEFT JOIN pg_catalog.pg_replication_origin AS o ON o.roname = pg_catalog.format('inflow_%s_%s', d.oid, s.id)
WHERE pg_catalog.pg_has_role(s.owning_role::oid, 'USAGE') OR pg_catalog.pg_has_role('pg_read_all_stats', 'USAGE');
COMMENT ON VIEW inflow.visible_subscription IS 'Internal: the subscriptions that the current user may see.';

CREATE VIEW inflow.subscriptions AS
SELECT s.name, s.enabled,
    CASE
        WHEN NOT s.enabled THEN 'disabled'
        WHEN e.message IS NOT NULL THEN 'retrying'
        WHEN w.pid IS NULL THEN 'starting'
        WHEN p.is_copying THEN 'copying'
        WHEN w.streaming THEN 'streaming'
        ELSE 'starting'
    END AS state,
    -- A worker starts for a disabled one too, only to find nothing to do.
    CASE WHEN s.enabled THEN w.pid END AS pid, s.owner, s.publications, s.slot_name, s.origin_name,
    s.create_tables, s.format, s.streaming, s.two_phase, s.origin, s.failover, s.run_as_owner, s.synchronous_commit,
    s.group_transactions, s.on_conflict, s.on_error, s.follow_schema,
    w.received_lsn, w.applied_lsn, p.lag_bytes,
    w.lag, w.retained_bytes AS slot_retained_bytes, h.quarantined, h.quarantined_bytes,
    COALESCE(w.transactions, 0) AS transactions, COALESCE(w.inserts, 0) AS inserts, COALESCE(w.updates, 0) AS updates,
    COALESCE(w.deletes, 0) AS deletes, COALESCE(w.conflicts, 0) AS conflicts, COALESCE(w.errors, 0) AS errors,
    e.message AS error_message, e.sqlstate AS error_sqlstate,
    e.relation AS error_table, e.source_lsn AS error_lsn, e.occurred_at AS error_at, e.row_key AS error_key,
    e.detail AS error_detail, e.hint AS error_hint,
    COALESCE(w.groups, 0) AS groups, COALESCE(w.group_retries, 0) AS group_retries,
    COALESCE(w.batches, 0) AS batches, s.create_indexes, s.group_through,
    CASE WHEN s.is_own THEN s.mapping END AS mapping, s.conflict_handler, s.apply_workers,
    COALESCE(w.parallel_groups, 0) AS parallel_groups,
    timestamptz '2000-01-01 00:00+00' + w.asked_at * interval '1 microsecond' AS last_contact_at,
    w.wal_status, w.safe_wal_size,
    ARRAY(
        SELECT DISTINCT blocker FROM pg_catalog.unnest(w.pids) AS own, pg_catalog.unnest(pg_catalog.pg_blocking_pids(own)) AS blocker
        WHERE blocker <> ALL (w.pids) ORDER BY blocker
    ) AS blocked_by,
    CASE
        WHEN p.is_copying OR w.pid IS NULL OR e.message IS NOT NULL THEN NULL
        WHEN w.lag = '0' THEN w.lag
        ELSE p.lag_bytes / w.closing_rate * interval '1 second'
    END AS eta
FROM inflow.visible_subscription AS s
LEFT JOIN inflow.worker_status() AS w ON w.id = s.id
CROSS JOIN LATERAL (
    SELECT EXISTS (SELECT FROM inflow.subscription_table WHERE subscription_id = s.id AND state <> 'ready') AS is_copying,
        CASE WHEN w.provider_lsn IS NOT NULL THEN GREATEST(w.provider_lsn, w.received_lsn, w.applied_lsn) - w.applied_lsn
        END::bigint AS lag_bytes
) AS p
LEFT JOIN LATERAL (
    -- What keeps the worker from running comes first, then the stream's error, the schema's, and a copy's.
    SELECT CASE table_id WHEN 0 THEN 1 WHEN -1 THEN 2 ELSE 3 END AS rank, sqlstate, message, hint, occurred_at, detail, relation, row_key,
        source_lsn
    FROM inflow.subscription_error WHERE subscription_id = s.id
    UNION ALL
    SELECT 0, sqlstate, message, hint,
        timestamptz '2000-01-01 00:00+00' + microseconds_since_2000 * interval '1 microsecond', NULL, NULL, NULL, NULL
    FROM inflow.worker_failure(s.id) WHERE s.enabled
    UNION ALL
    SELECT 0, '55000', 'the subscription came here by a restore, a clone or pg_upgrade',
        'Resume it with inflow.enable_subscription, start over with inflow.restart_subscription, or drop it.',
        NULL, NULL, NULL, NULL, NULL
    WHERE s.origin_name IS NULL
    ORDER BY rank, occurred_at DESC LIMIT 1
) AS e ON true
CROSS JOIN LATERAL (
    SELECT pg_catalog.count(*) AS quarantined, COALESCE(pg_catalog.sum(bytes), 0)::bigint AS quarantined_bytes
    FROM inflow.held_transaction WHERE subscription_id = s.id AND prepared_xid IS NULL
) AS h;
COMMENT ON VIEW inflow.subscriptions IS 'Each subscription''s options, state, lag, counts and standing error.';

CREATE VIEW inflow.tables AS
SELECT s.name AS subscription, t.relation,
    CASE t.state WHEN 'copied' THEN 'copying' ELSE t.state END AS state,
    CASE t.state WHEN 'copying' THEN COALESCE(c.rows_copied, 0) ELSE t.rows_copied END AS rows_copied,
    CASE
        WHEN t.state IN ('copied', 'ready') OR c.is_indexing THEN 100
        ELSE LEAST(99, COALESCE(100 * c.rows_copied / NULLIF(c.rows_expected, 0), 0))
    END::integer AS percent_copied,
    e.message AS error_message, inflow.slow_because(s.id, t.relation) AS slow_because,
    pg_catalog.format(
        '%I.%I', COALESCE(t.remote_layout #>> '{binding,table,0}', t.remote_schema),
        COALESCE(t.remote_layout #>> '{binding,table,1}', t.remote_name)
    ) AS source_table,
    CASE
        WHEN t.state = 'ready' THEN 'streaming'
        WHEN t.state = 'copied' THEN 'catching_up'
        WHEN c.is_indexing THEN 'indexing'
        WHEN NOT c.is_indexing THEN 'copying'
        ELSE 'waiting'
    END AS phase,
    CASE WHEN t.state = 'copying' AND NOT c.is_indexing AND c.rows_copied < c.rows_expected
        THEN pg_catalog.ceil((c.rows_expected - c.rows_copied)::float8 / NULLIF(c.rows_per_second, 0)) * interval '1 second'
    END AS eta,
    COALESCE(n.inserts, 0) AS inserts, COALESCE(n.updates, 0) AS updates, COALESCE(n.deletes, 0) AS deletes
FROM inflow.visible_subscription AS s
JOIN inflow.subscription_table AS t ON t.subscription_id = s.id
LEFT JOIN inflow.table_counts() AS n ON (n.id, n.relation) = (s.id, t.relation)
LEFT JOIN (
    SELECT table_id, pg_catalog.sum(rows_copied)::bigint AS rows_copied, pg_catalog.max(rows_expected) AS rows_expected,
        pg_catalog.sum(rows_per_second)::bigint AS rows_per_second, pg_catalog.bool_and(is_indexing) AS is_indexing
    FROM (SELECT * FROM inflow.copy_status() UNION ALL SELECT table_id, rows, NULL, NULL, NULL FROM inflow.copy_range) AS parts
    GROUP BY table_id
) AS c ON c.table_id = t.id
LEFT JOIN inflow.subscription_error AS e ON (e.subscription_id, e.table_id) = (s.id, t.id);
COMMENT ON VIEW inflow.tables IS 'Each subscribed table, and how far its copy has come.';

CREATE VIEW inflow.conflicts AS
SELECT s.name AS subscription, c.relation, c.kind, c.resolution,
    CASE WHEN s.is_own THEN c.local_row END AS local_row,
    CASE WHEN s.is_own THEN c.remote_row END AS remote_row,
    c.source_lsn, c.occurred_at, c.id, c.may_diverge
FROM inflow.visible_subscription AS s
JOIN inflow.conflict_log AS c ON c.subscription_id = s.id;
COMMENT ON VIEW inflow.conflicts IS 'Recent conflicts, with both rows and how each was settled.';

CREATE VIEW inflow.quarantine AS
SELECT h.id, s.name AS subscription, h.source_lsn, h.source_time, h.error_message, h.held_behind,
    CASE WHEN s.is_own THEN h.changes END AS changes,
    h.change_count, h.bytes, h.error_sqlstate, h.error_table, h.held_at
FROM inflow.visible_subscription AS s
JOIN inflow.held_transaction AS h ON h.subscription_id = s.id
WHERE h.prepared_xid IS NULL;
COMMENT ON VIEW inflow.quarantine IS 'Source transactions that failed for their data, and those that wait behind them.';

GRANT SELECT ON inflow.subscriptions, inflow.tables, inflow.conflicts, inflow.quarantine TO PUBLIC;

CREATE VIEW inflow.migrations AS
SELECT s.name, m.phase,
    CASE m.phase WHEN 'schema' THEN 0 WHEN 'copying' THEN pg_catalog.floor(100 * copied.share) ELSE 100 END::integer AS percent,
    CASE WHEN m.phase = 'copying' AND copied.share < 0.99
        THEN (pg_catalog.clock_timestamp() - m.copy_began_at) * ((1 - copied.share) / NULLIF(copied.share, 0))
    END AS eta,
    COALESCE(u.error_message, CASE WHEN m.is_switching THEN
        'a cut-over or a cut-back is under way or was cut short; if none is running, call it again' END) AS error_message
FROM inflow.visible_subscription AS s
JOIN inflow.migration AS m ON m.subscription_id = s.id
JOIN inflow.subscriptions AS u ON u.name = s.name
CROSS JOIN LATERAL (
    SELECT CASE WHEN m.expected_rows > 0 THEN LEAST(0.99, pg_catalog.sum(t.rows_copied)::float8 / m.expected_rows) END AS share
    FROM inflow.tables AS t WHERE t.subscription = s.name
) AS copied;
COMMENT ON VIEW inflow.migrations IS 'Each move of a whole database, and how far it has come.';
GRANT SELECT ON inflow.migrations TO PUBLIC;
