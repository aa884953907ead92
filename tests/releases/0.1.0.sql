-- Subscriptions: what is stored, and the views over it.
--
-- The tables are the extension's own. They have no foreign keys, because workers run as a replica, where those do not
-- act. Each has a primary key, so that it can be changed in a database that publishes all its tables.

GRANT USAGE ON SCHEMA inflow TO PUBLIC;

CREATE TABLE inflow.subscription_config (
    id bigint PRIMARY KEY,
    name text NOT NULL UNIQUE,
    owner regrole NOT NULL,
    connection text NOT NULL,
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
    follow_schema boolean NOT NULL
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
    UNIQUE (subscription_id, remote_oid)
);
COMMENT ON TABLE inflow.subscription_table IS 'Internal: the subscribed tables. Read inflow.tables.';

CREATE TABLE inflow.subscription_error (
    subscription_id bigint NOT NULL,
    table_id bigint NOT NULL, -- of the copy that failed; 0 for the stream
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
COMMENT ON TABLE inflow.held_transaction IS 'Internal: source transactions set aside. Read inflow.quarantine.';

CREATE TABLE inflow.held_messages (
    transaction_id bigint NOT NULL,
    part bigint NOT NULL,
    messages bytea NOT NULL,
    PRIMARY KEY (transaction_id, part)
);
COMMENT ON TABLE inflow.held_messages IS 'Internal: the changes of the transactions set aside.';

CREATE TABLE inflow.held_key (
    transaction_id bigint NOT NULL,
    hash bigint NOT NULL,
    PRIMARY KEY (transaction_id, hash)
);
CREATE INDEX ON inflow.held_key (hash, transaction_id);
COMMENT ON TABLE inflow.held_key IS 'Internal: the rows and tables that the transactions set aside touch.';

CREATE TABLE inflow.conflict_log (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    subscription_id bigint NOT NULL,
    relation regclass NOT NULL,
    kind text NOT NULL,
    resolution text NOT NULL,
    local_row jsonb,
    remote_row jsonb,
    source_lsn pg_lsn,
    occurred_at timestamptz NOT NULL DEFAULT clock_timestamp()
);
CREATE INDEX ON inflow.conflict_log (subscription_id, occurred_at);
COMMENT ON TABLE inflow.conflict_log IS 'Internal: recent conflicts. Read inflow.conflicts.';

CREATE TABLE inflow.own_transaction (
    subscription_id bigint NOT NULL,
    xid bigint NOT NULL,
    PRIMARY KEY (subscription_id, xid)
);
COMMENT ON TABLE inflow.own_transaction IS
    'Internal: copies, replays and repairs, whose rows are the provider''s though their commits carry no origin.';

SELECT pg_catalog.pg_extension_config_dump('inflow.subscription_config', '');
SELECT pg_catalog.pg_extension_config_dump('inflow.subscription_table',
    'WHERE relation IN (SELECT oid FROM pg_catalog.pg_class)');
SELECT pg_catalog.pg_extension_config_dump('inflow.table_backlog', '');
SELECT pg_catalog.pg_extension_config_dump('inflow.held_transaction', '');
SELECT pg_catalog.pg_extension_config_dump('inflow.held_transaction_id_seq', '');
SELECT pg_catalog.pg_extension_config_dump('inflow.held_messages', '');
SELECT pg_catalog.pg_extension_config_dump('inflow.held_key', '');
SELECT pg_catalog.pg_extension_config_dump('inflow.conflict_log', '');
SELECT pg_catalog.pg_extension_config_dump('inflow.conflict_log_id_seq', '');

CREATE FUNCTION inflow.worker_status(
    OUT id bigint, OUT pid integer, OUT streaming boolean, OUT lacks_worker boolean, OUT received_lsn pg_lsn,
    OUT applied_lsn pg_lsn, OUT provider_lsn pg_lsn, OUT retained_bytes bigint, OUT lag interval,
    OUT transactions bigint, OUT inserts bigint, OUT updates bigint, OUT deletes bigint, OUT conflicts bigint,
    OUT errors bigint
) RETURNS SETOF record LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_worker_status';
COMMENT ON FUNCTION inflow.worker_status IS 'Internal: the workers'' counters. Read inflow.subscriptions.';

CREATE FUNCTION inflow.copy_status(OUT table_id bigint, OUT rows_copied bigint, OUT rows_expected bigint)
RETURNS SETOF record LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_copy_status';
COMMENT ON FUNCTION inflow.copy_status IS 'Internal: the copies under way. Read inflow.tables.';

-- A subscription runs only in the database that holds its origin. A dump, a clone and pg_upgrade leave that behind.
CREATE VIEW inflow.visible_subscription WITH (security_barrier) AS
SELECT s.id, s.name, s.owner, s.enabled AND o.roname IS NOT NULL AS enabled, o.roname AS origin_name, s.publications,
    s.slot_name, s.create_tables, s.format, s.streaming, s.two_phase, s.origin, s.failover, s.run_as_owner,
    s.synchronous_commit, s.group_transactions, s.on_conflict, s.on_error, s.follow_schema,
    pg_catalog.pg_has_role(s.owner::oid, 'USAGE') AS is_own
FROM inflow.subscription_config AS s
JOIN pg_catalog.pg_database AS d ON d.datname = pg_catalog.current_database()
LEFT JOIN pg_catalog.pg_replication_origin AS o ON o.roname = pg_catalog.format('inflow_%s_%s', d.oid, s.id)
WHERE pg_catalog.pg_has_role(s.owner::oid, 'USAGE') OR pg_catalog.pg_has_role('pg_read_all_stats', 'USAGE');
COMMENT ON VIEW inflow.visible_subscription IS 'Internal: the subscriptions that the current user may see.';

CREATE VIEW inflow.subscriptions AS
SELECT s.name, s.enabled,
    CASE
        WHEN NOT s.enabled THEN 'disabled'
        WHEN e.message IS NOT NULL OR w.lacks_worker THEN 'retrying'
        WHEN w.pid IS NULL THEN 'starting'
        WHEN EXISTS (SELECT FROM inflow.subscription_table WHERE subscription_id = s.id AND state <> 'ready')
            THEN 'copying'
        WHEN w.streaming THEN 'streaming'
        ELSE 'starting'
    END AS state,
    w.pid, s.owner, s.publications, s.slot_name, s.origin_name,
    s.create_tables, s.format, s.streaming, s.two_phase, s.origin, s.failover, s.run_as_owner, s.synchronous_commit,
    s.group_transactions, s.on_conflict, s.on_error, s.follow_schema,
    w.received_lsn, w.applied_lsn,
    (GREATEST(w.provider_lsn, w.received_lsn, w.applied_lsn) - w.applied_lsn)::bigint AS lag_bytes,
    w.lag, w.retained_bytes AS slot_retained_bytes, h.quarantined, h.quarantined_bytes,
    COALESCE(w.transactions, 0) AS transactions, COALESCE(w.inserts, 0) AS inserts, COALESCE(w.updates, 0) AS updates,
    COALESCE(w.deletes, 0) AS deletes, COALESCE(w.conflicts, 0) AS conflicts, COALESCE(w.errors, 0) AS errors,
    COALESCE(other.message, e.message) AS error_message, COALESCE(other.sqlstate, e.sqlstate) AS error_sqlstate,
    e.relation AS error_table, e.source_lsn AS error_lsn, e.occurred_at AS error_at, e.row_key AS error_key,
    e.detail AS error_detail, COALESCE(other.hint, e.hint) AS error_hint
FROM inflow.visible_subscription AS s
LEFT JOIN inflow.worker_status() AS w ON w.id = s.id
LEFT JOIN LATERAL (
    SELECT * FROM inflow.subscription_error WHERE subscription_id = s.id
    ORDER BY table_id <> 0, occurred_at DESC LIMIT 1
) AS e ON true
LEFT JOIN LATERAL (
    SELECT '55000', 'the subscription came here by a restore, a clone or pg_upgrade',
        'Resume it with inflow.enable_subscription, start over with inflow.restart_subscription, or drop it.'
    WHERE s.origin_name IS NULL
    UNION ALL
    SELECT '53400', 'no background worker is free', 'Raise max_worker_processes and restart the server.'
    WHERE s.enabled AND w.lacks_worker
) AS other (sqlstate, message, hint) ON true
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
        WHEN t.state IN ('copied', 'ready') THEN 100
        ELSE LEAST(99, COALESCE(100 * c.rows_copied / GREATEST(c.rows_expected, 1), 0))
    END::integer AS percent_copied,
    e.message AS error_message
FROM inflow.visible_subscription AS s
JOIN inflow.subscription_table AS t ON t.subscription_id = s.id
LEFT JOIN inflow.copy_status() AS c ON c.table_id = t.id
LEFT JOIN inflow.subscription_error AS e ON (e.subscription_id, e.table_id) = (s.id, t.id);
COMMENT ON VIEW inflow.tables IS 'Each subscribed table, and how far its copy has come.';

CREATE VIEW inflow.conflicts AS
SELECT s.name AS subscription, c.relation, c.kind, c.resolution,
    CASE WHEN s.is_own THEN c.local_row END AS local_row,
    CASE WHEN s.is_own THEN c.remote_row END AS remote_row,
    c.source_lsn, c.occurred_at, c.id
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
-- The inbox: what is stored, and the view over it.

CREATE TABLE inflow.event_inbox (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    table_name text NOT NULL,
    operation text NOT NULL,
    old_data jsonb,
    new_data jsonb,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    schema_name text,
    row_key jsonb,
    source text,
    source_lsn pg_lsn,
    source_time timestamptz,
    attempts integer NOT NULL DEFAULT 0,
    available_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    last_error text,
    row_hash bigint,
    old_row_hash bigint,
    hold "char"
) WITH (
    -- A queue turns over far faster than it grows, so vacuum goes by a count of rows, and does not pause.
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, autovacuum_vacuum_cost_delay = 0,
    vacuum_index_cleanup = on
);
-- A new event enters only the primary key and the first of these, both at their right edge.
CREATE INDEX ON inflow.event_inbox (id) WHERE hold IS NULL;
CREATE INDEX ON inflow.event_inbox (hold, available_at, id) WHERE hold IS NOT NULL;
CREATE INDEX ON inflow.event_inbox (row_hash, id) WHERE hold IS NOT NULL;
CREATE INDEX ON inflow.event_inbox (old_row_hash, id) WHERE hold IS NOT NULL AND old_row_hash IS NOT NULL;
COMMENT ON TABLE inflow.event_inbox IS 'The default inbox: one row of work for each logged change.';
COMMENT ON COLUMN inflow.event_inbox.row_hash IS 'Internal: equal for the events of one row.';
COMMENT ON COLUMN inflow.event_inbox.old_row_hash IS 'Internal: the row''s hash before an update that changed its key.';
COMMENT ON COLUMN inflow.event_inbox.hold IS
    'Why it waits: l while leased, r for a retry, o behind an earlier event of its row. Otherwise NULL.';

CREATE TABLE inflow.dead_events (
    LIKE inflow.event_inbox,
    inbox regclass NOT NULL,
    died_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (inbox, id)
);
ALTER TABLE inflow.dead_events ENABLE ROW LEVEL SECURITY;
CREATE POLICY consumers ON inflow.dead_events USING (pg_catalog.has_table_privilege(inbox::oid, 'SELECT'));
COMMENT ON POLICY consumers ON inflow.dead_events IS 'Whoever can read an inbox can read its dead events.';
COMMENT ON TABLE inflow.dead_events IS 'Events that used up their attempts, of every inbox.';
GRANT SELECT ON inflow.dead_events TO PUBLIC;

CREATE TABLE inflow.inbox_config (
    inbox regclass PRIMARY KEY,
    max_attempts integer NOT NULL CHECK (max_attempts > 0)
);
COMMENT ON TABLE inflow.inbox_config IS 'Internal: the inboxes made by create_inbox. Read inflow.inboxes.';

-- A trigger's arguments are text, which a rename would leave behind. So its second argument is the id of a row here.
CREATE TABLE inflow.inbox_source (
    id bigint PRIMARY KEY,
    relation regclass NOT NULL,
    inbox regclass NOT NULL,
    columns text[],
    initial_copy boolean NOT NULL,
    UNIQUE (relation, inbox)
);
COMMENT ON TABLE inflow.inbox_source IS 'Internal: the options given to enable_inbox. Read inflow.inboxes.';

SELECT pg_catalog.pg_extension_config_dump('inflow.event_inbox', '');
SELECT pg_catalog.pg_extension_config_dump('inflow.event_inbox_id_seq', '');
SELECT pg_catalog.pg_extension_config_dump('inflow.dead_events',
    'WHERE inbox IN (SELECT oid FROM pg_catalog.pg_class)');
SELECT pg_catalog.pg_extension_config_dump('inflow.inbox_config',
    'WHERE inbox IN (SELECT oid FROM pg_catalog.pg_class)');
SELECT pg_catalog.pg_extension_config_dump('inflow.inbox_source',
    'WHERE inbox IN (SELECT oid FROM pg_catalog.pg_class) AND relation IN (SELECT oid FROM pg_catalog.pg_class)');

CREATE FUNCTION inflow.follow_column_changes() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- Only RENAME COLUMN reports a column. It reaches partitions and children too, without reporting them.
    new_name text := (
        SELECT a.attname FROM pg_event_trigger_ddl_commands() AS c
        JOIN pg_attribute AS a ON (a.attrelid, a.attnum) = (c.objid, c.objsubid)
        WHERE c.object_type = 'table column' LIMIT 1
    );
BEGIN
    UPDATE inflow.inbox_source AS s
    SET columns = ARRAY(
        SELECT a.attname::text FROM pg_attribute AS a
        WHERE a.attrelid = s.relation AND NOT a.attisdropped AND a.attname = ANY (s.columns || new_name)
    )
    WHERE s.columns IS NOT NULL AND NOT s.columns <@ ARRAY(
        SELECT a.attname::text FROM pg_attribute AS a WHERE a.attrelid = s.relation AND NOT a.attisdropped
    );
END
$$;
COMMENT ON FUNCTION inflow.follow_column_changes IS 'Internal: keeps enable_inbox''s columns through renames and drops.';

CREATE EVENT TRIGGER inflow_follow_column_changes ON ddl_command_end WHEN TAG IN ('ALTER TABLE')
EXECUTE FUNCTION inflow.follow_column_changes();
ALTER EVENT TRIGGER inflow_follow_column_changes ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER inflow_follow_column_changes IS 'Keeps enable_inbox''s columns through renames and drops.';

CREATE FUNCTION inflow.inbox_status(
    OUT inbox regclass, OUT pending bigint, OUT dead bigint, OUT oldest_age interval, OUT tables regclass[],
    OUT max_attempts integer
) RETURNS SETOF record LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_inbox_status';
COMMENT ON FUNCTION inflow.inbox_status IS 'Internal: counts the events. Read inflow.inboxes.';

CREATE VIEW inflow.inboxes AS SELECT * FROM inflow.inbox_status();
COMMENT ON VIEW inflow.inboxes IS 'Each inbox that the user may read or monitor, and how much waits in it.';
GRANT SELECT ON inflow.inboxes TO PUBLIC;
-- The functions that users call. None is STRICT: a NULL where a value is needed is an error that names the argument.

-- Subscriptions

CREATE FUNCTION inflow.create_subscription(
    name text,
    connection text,
    publications text[],
    copy_data boolean DEFAULT true,
    create_tables boolean DEFAULT false,
    enabled boolean DEFAULT true,
    slot_name text DEFAULT NULL,
    create_slot boolean DEFAULT true,
    format text DEFAULT 'auto',
    streaming boolean DEFAULT false,
    two_phase boolean DEFAULT false,
    origin text DEFAULT 'any',
    failover boolean DEFAULT false,
    run_as_owner boolean DEFAULT false,
    synchronous_commit text DEFAULT 'off',
    group_transactions boolean DEFAULT true,
    on_conflict text DEFAULT 'error',
    on_error text DEFAULT 'retry',
    follow_schema boolean DEFAULT false
)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_create_subscription';
COMMENT ON FUNCTION inflow.create_subscription IS 'Subscribes this database to publications of a provider.';

CREATE FUNCTION inflow.alter_subscription(
    name text,
    connection text DEFAULT NULL,
    publications text[] DEFAULT NULL,
    copy_data boolean DEFAULT NULL,
    create_tables boolean DEFAULT NULL,
    enabled boolean DEFAULT NULL,
    slot_name text DEFAULT NULL,
    format text DEFAULT NULL,
    streaming boolean DEFAULT NULL,
    two_phase boolean DEFAULT NULL,
    origin text DEFAULT NULL,
    failover boolean DEFAULT NULL,
    run_as_owner boolean DEFAULT NULL,
    synchronous_commit text DEFAULT NULL,
    group_transactions boolean DEFAULT NULL,
    on_conflict text DEFAULT NULL,
    on_error text DEFAULT NULL,
    follow_schema boolean DEFAULT NULL,
    owner regrole DEFAULT NULL,
    new_name text DEFAULT NULL
)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_alter_subscription';
COMMENT ON FUNCTION inflow.alter_subscription IS 'Changes a subscription. NULL leaves a value as it is.';

CREATE FUNCTION inflow.enable_subscription(name text)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_enable_subscription';
COMMENT ON FUNCTION inflow.enable_subscription IS 'Starts a subscription.';

CREATE FUNCTION inflow.disable_subscription(name text)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_disable_subscription';
COMMENT ON FUNCTION inflow.disable_subscription IS
    'Stops a subscription. Its slot goes on holding WAL on the provider.';

CREATE FUNCTION inflow.drop_subscription(name text, drop_slot boolean DEFAULT true, if_exists boolean DEFAULT false)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_drop_subscription';
COMMENT ON FUNCTION inflow.drop_subscription IS 'Removes a subscription, its origin and its slot. The rows stay.';

CREATE FUNCTION inflow.refresh_subscription(name text, copy_data boolean DEFAULT true)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_refresh_subscription';
COMMENT ON FUNCTION inflow.refresh_subscription IS 'Follows the present tables of the publications.';

CREATE FUNCTION inflow.restart_subscription(name text, copy_data boolean DEFAULT true, slot_name text DEFAULT NULL)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_restart_subscription';
COMMENT ON FUNCTION inflow.restart_subscription IS 'Starts over with a new slot: the way out when the slot is lost.';

CREATE FUNCTION inflow.resync_table(name text, relation regclass)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_resync_table';
COMMENT ON FUNCTION inflow.resync_table IS 'Copies one table again while the others stream.';

CREATE FUNCTION inflow.skip_transaction(name text, lsn pg_lsn)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_skip_transaction';
COMMENT ON FUNCTION inflow.skip_transaction IS 'Passes over the source transaction at this position.';

CREATE FUNCTION inflow.subscription_connection(name text)
RETURNS text LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_subscription_connection';
COMMENT ON FUNCTION inflow.subscription_connection IS 'The connection string, for the subscription''s owner.';

CREATE FUNCTION inflow.wait_until_current(
    name text,
    timeout interval DEFAULT '1 minute',
    allow_quarantined boolean DEFAULT false
)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_wait_until_current';
COMMENT ON FUNCTION inflow.wait_until_current IS
    'Waits until all that the provider had committed at the call is visible here.';

CREATE FUNCTION inflow.wait_for_lsn(
    name text,
    lsn pg_lsn,
    timeout interval DEFAULT '1 minute',
    allow_quarantined boolean DEFAULT false
)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_wait_for_lsn';
COMMENT ON FUNCTION inflow.wait_for_lsn IS 'Waits until the provider''s commits up to this position are visible here.';

CREATE FUNCTION inflow.adopt_subscription(name text)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_adopt_subscription';
COMMENT ON FUNCTION inflow.adopt_subscription IS 'Takes over a built-in subscription, with no new copy.';

CREATE FUNCTION inflow.release_subscription(name text)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_release_subscription';
COMMENT ON FUNCTION inflow.release_subscription IS 'Hands a subscription to the built-in subscriber, with no new copy.';

CREATE FUNCTION inflow.replay_quarantined(name text)
RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_replay_quarantined';
COMMENT ON FUNCTION inflow.replay_quarantined IS
    'Applies what was set aside, in order, up to what still fails. Returns how many transactions.';

CREATE FUNCTION inflow.discard_quarantined(name text, id bigint)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_discard_quarantined';
COMMENT ON FUNCTION inflow.discard_quarantined IS 'Gives up one transaction that was set aside.';

CREATE FUNCTION inflow.sync_sequences(name text)
RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_sync_sequences';
COMMENT ON FUNCTION inflow.sync_sequences IS
    'Moves the subscribed tables'' sequences up to the provider''s. Returns how many moved.';

CREATE FUNCTION inflow.verify(
    name text,
    relation regclass DEFAULT NULL,
    repair boolean DEFAULT false,
    timeout interval DEFAULT '10 minutes',
    OUT relation regclass,
    OUT rows_compared bigint,
    OUT missing bigint,
    OUT extra bigint,
    OUT different bigint
)
RETURNS SETOF record LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_verify';
COMMENT ON FUNCTION inflow.verify IS
    'Compares tables with the provider''s, and repairs the rows that differ if asked to.';

-- Inbox

CREATE FUNCTION inflow.log_change()
RETURNS trigger LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_log_change';
COMMENT ON FUNCTION inflow.log_change IS 'Logs a change to an inbox. For AFTER ... FOR EACH ROW triggers.';

CREATE FUNCTION inflow.enable_inbox(
    relation regclass,
    operations text[] DEFAULT '{INSERT,UPDATE,DELETE}',
    columns text[] DEFAULT NULL,
    initial_copy boolean DEFAULT false,
    local_changes boolean DEFAULT true,
    inbox regclass DEFAULT 'inflow.event_inbox'
)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_enable_inbox';
COMMENT ON FUNCTION inflow.enable_inbox IS 'Logs a table''s changes to an inbox. Calling it again changes the options.';

CREATE FUNCTION inflow.disable_inbox(relation regclass, inbox regclass DEFAULT 'inflow.event_inbox')
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_disable_inbox';
COMMENT ON FUNCTION inflow.disable_inbox IS 'Stops logging a table''s changes. Its events stay.';

CREATE FUNCTION inflow.create_inbox(name text, max_attempts integer DEFAULT 10)
RETURNS regclass LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_create_inbox';
COMMENT ON FUNCTION inflow.create_inbox IS 'Makes another inbox, in the schema inflow.';

CREATE FUNCTION inflow.grant_inbox(consumer regrole, inbox regclass DEFAULT 'inflow.event_inbox')
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_grant_inbox';
COMMENT ON FUNCTION inflow.grant_inbox IS 'Grants a role all that it needs to consume one inbox.';

CREATE FUNCTION inflow.claim_events(
    max_events integer DEFAULT 10,
    lease interval DEFAULT NULL,
    inbox regclass DEFAULT 'inflow.event_inbox'
)
RETURNS SETOF inflow.event_inbox LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_claim_events';
COMMENT ON FUNCTION inflow.claim_events IS 'Claims due events, oldest first, and at most one for each row.';

CREATE FUNCTION inflow.ack_events(ids bigint[], inbox regclass DEFAULT 'inflow.event_inbox')
RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_ack_events';
COMMENT ON FUNCTION inflow.ack_events IS 'Deletes events that were handled. Returns how many.';

CREATE FUNCTION inflow.fail_event(
    id bigint,
    error text,
    retry_in interval DEFAULT NULL,
    inbox regclass DEFAULT 'inflow.event_inbox'
)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_fail_event';
COMMENT ON FUNCTION inflow.fail_event IS 'Retries an event later, or moves it to inflow.dead_events.';

CREATE FUNCTION inflow.requeue_dead_events(ids bigint[] DEFAULT NULL, inbox regclass DEFAULT 'inflow.event_inbox')
RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_requeue_dead_events';
COMMENT ON FUNCTION inflow.requeue_dead_events IS 'Puts dead events back in their inbox. Returns how many.';

-- Origins

CREATE FUNCTION inflow.origin_create(name text)
RETURNS oid LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_origin_create';
COMMENT ON FUNCTION inflow.origin_create IS 'Creates a replication origin, and returns its id.';

CREATE FUNCTION inflow.origin_find(name text)
RETURNS oid LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_origin_find';
COMMENT ON FUNCTION inflow.origin_find IS 'A replication origin''s id, or NULL.';

CREATE FUNCTION inflow.origin_drop(name text)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_origin_drop';
COMMENT ON FUNCTION inflow.origin_drop IS 'Drops a replication origin.';

CREATE FUNCTION inflow.origin_advance(name text, lsn pg_lsn, allow_backward boolean DEFAULT false)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_origin_advance';
COMMENT ON FUNCTION inflow.origin_advance IS 'Sets the position from which an origin starts.';

CREATE FUNCTION inflow.origin_progress(name text, flush boolean DEFAULT false)
RETURNS pg_lsn LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_origin_progress';
COMMENT ON FUNCTION inflow.origin_progress IS 'An origin''s position, or NULL if it has none.';

CREATE FUNCTION inflow.origin_session_setup(name text)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_origin_session_setup';
COMMENT ON FUNCTION inflow.origin_session_setup IS 'Makes an origin this session''s.';

CREATE FUNCTION inflow.origin_session_reset()
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_origin_session_reset';
COMMENT ON FUNCTION inflow.origin_session_reset IS 'Releases this session''s origin.';

CREATE FUNCTION inflow.origin_session_progress(flush boolean DEFAULT false)
RETURNS pg_lsn LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_origin_session_progress';
COMMENT ON FUNCTION inflow.origin_session_progress IS 'The position of this session''s origin, or NULL if it has none.';

CREATE FUNCTION inflow.origin_transaction_setup(lsn pg_lsn, committed_at timestamptz)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_origin_transaction_setup';
COMMENT ON FUNCTION inflow.origin_transaction_setup IS
    'Sets the source''s position and time for this session''s commits.';

REVOKE ALL ON ALL FUNCTIONS IN SCHEMA inflow FROM PUBLIC;
-- These change nothing. The views need the first three.
GRANT EXECUTE ON FUNCTION inflow.worker_status, inflow.copy_status, inflow.inbox_status, inflow.origin_find TO PUBLIC;
