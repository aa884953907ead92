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
    follow_schema boolean DEFAULT false,
    create_indexes boolean DEFAULT false,
    group_through text[] DEFAULT '{}',
    apply_workers integer DEFAULT 1,
    mapping jsonb DEFAULT NULL,
    conflict_handler regproc DEFAULT NULL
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
    new_name text DEFAULT NULL,
    create_indexes boolean DEFAULT NULL,
    group_through text[] DEFAULT NULL,
    apply_workers integer DEFAULT NULL,
    mapping jsonb DEFAULT NULL,
    conflict_handler regproc DEFAULT NULL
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

CREATE FUNCTION inflow.restart_subscription(
    name text,
    copy_data boolean DEFAULT true,
    slot_name text DEFAULT NULL,
    delete_extra boolean DEFAULT NULL
)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_restart_subscription';
COMMENT ON FUNCTION inflow.restart_subscription IS 'Starts over with a new slot: the way out when the slot is lost.';

CREATE FUNCTION inflow.resync_table(name text, relation regclass, delete_extra boolean DEFAULT NULL)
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

CREATE FUNCTION inflow.sync_sequences(name text, all_sequences boolean DEFAULT false, margin bigint DEFAULT 0)
RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_sync_sequences';
COMMENT ON FUNCTION inflow.sync_sequences IS
    'Moves the subscribed tables'' sequences up to the provider''s. Returns how many moved.';

CREATE FUNCTION inflow.verify(
    name text,
    relation regclass DEFAULT NULL,
    repair boolean DEFAULT false,
    timeout interval DEFAULT '10 minutes',
    delete_extra boolean DEFAULT NULL,
    OUT relation regclass,
    OUT rows_compared bigint,
    OUT missing bigint,
    OUT extra bigint,
    OUT different bigint
)
RETURNS SETOF record LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_verify';
COMMENT ON FUNCTION inflow.verify IS
    'Compares tables with the provider''s, and repairs the rows that differ if asked to.';

CREATE FUNCTION inflow.schema_diff(name text, OUT object text, OUT difference text, OUT fix text)
RETURNS SETOF record LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_schema_diff';
COMMENT ON FUNCTION inflow.schema_diff IS 'Lists how the provider''s published tables differ from ours, each with a fix.';

-- Migrations

CREATE FUNCTION inflow.preflight(
    connection text,
    publications text[] DEFAULT NULL,
    OUT severity text, OUT kind text, OUT object text, OUT problem text, OUT fix text
)
RETURNS SETOF record LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_preflight';
COMMENT ON FUNCTION inflow.preflight IS 'Lists what would break, stay behind or differ, each with a fix.';

CREATE FUNCTION inflow.migrate(name text, connection text, set_replica_identity boolean DEFAULT false)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_migrate';
COMMENT ON FUNCTION inflow.migrate IS 'Starts moving a whole database into this one.';

CREATE FUNCTION inflow.cut_over(
    name text,
    fall_back text DEFAULT NULL,
    timeout interval DEFAULT '30 seconds',
    accept text[] DEFAULT '{}',
    OUT step text, OUT duration interval, OUT detail text
)
RETURNS SETOF record LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_cut_over';
COMMENT ON FUNCTION inflow.cut_over IS 'Makes this database the live one, and the old one read-only.';

CREATE FUNCTION inflow.cut_back(
    name text,
    timeout interval DEFAULT '30 seconds',
    accept text[] DEFAULT '{}',
    OUT step text, OUT duration interval, OUT detail text
)
RETURNS SETOF record LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_cut_back';
COMMENT ON FUNCTION inflow.cut_back IS 'Makes the old database the live one again, and this one read-only.';

CREATE FUNCTION inflow.finish_migration(name text)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_finish_migration';
COMMENT ON FUNCTION inflow.finish_migration IS 'Removes the slots, publications and subscriptions of a migration.';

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
    inbox regclass DEFAULT 'inflow.event_inbox',
    order_by text[] DEFAULT NULL
)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_enable_inbox';
COMMENT ON FUNCTION inflow.enable_inbox IS 'Logs a table''s changes to an inbox. Calling it again changes the options.';

CREATE FUNCTION inflow.disable_inbox(relation regclass, inbox regclass DEFAULT 'inflow.event_inbox')
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_disable_inbox';
COMMENT ON FUNCTION inflow.disable_inbox IS 'Stops logging a table''s changes. Its events stay.';

CREATE FUNCTION inflow.backfill_inbox(relation regclass, inbox regclass DEFAULT 'inflow.event_inbox')
RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_backfill_inbox';
COMMENT ON FUNCTION inflow.backfill_inbox IS 'Logs each row that a table has now as a SNAPSHOT. Returns how many.';

CREATE FUNCTION inflow.create_inbox(name text, max_attempts integer DEFAULT 10)
RETURNS regclass LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_create_inbox';
COMMENT ON FUNCTION inflow.create_inbox IS 'Makes another inbox, in the schema inflow.';

CREATE FUNCTION inflow.alter_inbox(inbox regclass, max_attempts integer)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_alter_inbox';
COMMENT ON FUNCTION inflow.alter_inbox IS 'Changes how often an inbox''s events are tried.';

CREATE FUNCTION inflow.drop_inbox(inbox regclass)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_drop_inbox';
COMMENT ON FUNCTION inflow.drop_inbox IS 'Drops an inbox that no table logs to, with its events and dead events.';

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

CREATE FUNCTION inflow.ack_events(
    ids bigint[],
    inbox regclass DEFAULT 'inflow.event_inbox',
    receipts bigint[] DEFAULT NULL
)
RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_ack_events';
COMMENT ON FUNCTION inflow.ack_events IS 'Deletes events that were handled. Returns how many.';

CREATE FUNCTION inflow.fail_event(
    id bigint,
    error text,
    retry_in interval DEFAULT NULL,
    inbox regclass DEFAULT 'inflow.event_inbox',
    receipt bigint DEFAULT NULL
)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_fail_event';
COMMENT ON FUNCTION inflow.fail_event IS 'Retries an event later, or moves it to inflow.dead_events.';

CREATE FUNCTION inflow.release_event(
    id bigint,
    retry_in interval DEFAULT '0',
    inbox regclass DEFAULT 'inflow.event_inbox',
    receipt bigint DEFAULT NULL
)
RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_release_event';
COMMENT ON FUNCTION inflow.release_event IS 'Gives an event back, and counts no attempt. False if it is not yours.';

CREATE FUNCTION inflow.extend_lease(id bigint, receipt bigint, lease interval, inbox regclass DEFAULT 'inflow.event_inbox')
RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_extend_lease';
COMMENT ON FUNCTION inflow.extend_lease IS 'Makes a lease last that long from now. False if it has passed to another.';

CREATE FUNCTION inflow.discard_dead_events(ids bigint[] DEFAULT NULL, inbox regclass DEFAULT 'inflow.event_inbox')
RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_discard_dead_events';
COMMENT ON FUNCTION inflow.discard_dead_events IS 'Deletes dead events. Returns how many.';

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
-- These change nothing. All but origin_find and health are for the views, pg_dump and the triggers.
GRANT EXECUTE ON FUNCTION inflow.worker_status, inflow.copy_status, inflow.inbox_status, inflow.origin_find,
    inflow.worker_failure, inflow.dumped_rows, inflow.unseal, inflow.is_built_in_worker, inflow.slow_because,
    inflow.table_counts, inflow.probe_findings, inflow.health TO PUBLIC;
