-- Updates a database from version 0.1.0.
--
-- Users may have granted our functions, and built views over our views. So no view is dropped here, and a function
-- that must be made anew gets the grants that it had.

\echo Use "ALTER EXTENSION pg_inflow UPDATE" to load this file. \quit

ALTER TABLE inflow.subscription_config ADD provider_identity jsonb, ADD took_over_at bigint;
ALTER TABLE inflow.subscription_table
    ADD delete_extra boolean,
    ADD paired_at_lsn pg_lsn NOT NULL DEFAULT '0/0',
    ADD oid_changed_at_lsn pg_lsn NOT NULL DEFAULT '0/0';

CREATE INDEX ON inflow.subscription_table (relation);
CREATE INDEX ON inflow.held_transaction (prepared_xid) WHERE prepared_xid IS NOT NULL;
-- The worker now works these out from the held messages.
DROP TABLE inflow.held_key;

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
REVOKE ALL ON FUNCTION inflow.note_rewrite FROM PUBLIC;

-- A function cannot gain arguments or columns in place. So the old one moves aside, and is dropped at the end, when its
-- successor has its grants and no view of ours needs it.
ALTER FUNCTION inflow.worker_status RENAME TO worker_status_0_1_0;
ALTER FUNCTION inflow.restart_subscription RENAME TO restart_subscription_0_1_0;
ALTER FUNCTION inflow.resync_table RENAME TO resync_table_0_1_0;
ALTER FUNCTION inflow.verify RENAME TO verify_0_1_0;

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

CREATE FUNCTION inflow.worker_status(
    OUT id bigint, OUT pid integer, OUT streaming boolean, OUT lacks_worker boolean, OUT received_lsn pg_lsn,
    OUT applied_lsn pg_lsn, OUT provider_lsn pg_lsn, OUT retained_bytes bigint, OUT lag interval,
    OUT transactions bigint, OUT inserts bigint, OUT updates bigint, OUT deletes bigint, OUT conflicts bigint,
    OUT errors bigint, OUT groups bigint, OUT group_retries bigint
) RETURNS SETOF record LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_worker_status';
COMMENT ON FUNCTION inflow.worker_status IS 'Internal: the workers'' counters. Read inflow.subscriptions.';

CREATE OR REPLACE VIEW inflow.subscriptions AS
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
    e.detail AS error_detail, COALESCE(other.hint, e.hint) AS error_hint,
    COALESCE(w.groups, 0) AS groups, COALESCE(w.group_retries, 0) AS group_retries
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

DO $$
DECLARE
    pair record;
    granted record;
BEGIN
    FOR pair IN
        SELECT old.oid::regprocedure AS old, new.oid::regprocedure AS new, old.proowner::regrole AS owner,
            COALESCE(old.proacl, pg_catalog.acldefault('f', old.proowner)) AS acl
        FROM pg_catalog.pg_proc AS old
        JOIN pg_catalog.pg_proc AS new ON new.pronamespace = old.pronamespace AND old.proname = new.proname || '_0_1_0'
        WHERE old.pronamespace = 'inflow'::regnamespace
    LOOP
        EXECUTE pg_catalog.format('ALTER FUNCTION %s OWNER TO %s', pair.new, pair.owner);
        EXECUTE pg_catalog.format('REVOKE ALL ON FUNCTION %s FROM PUBLIC', pair.new);
        FOR granted IN SELECT * FROM pg_catalog.aclexplode(pair.acl) WHERE grantee <> pair.owner LOOP
            EXECUTE pg_catalog.format('GRANT EXECUTE ON FUNCTION %s TO %s %s', pair.new,
                CASE WHEN granted.grantee = 0 THEN 'PUBLIC' ELSE granted.grantee::regrole::text END,
                CASE WHEN granted.is_grantable THEN 'WITH GRANT OPTION' END);
        END LOOP;
        EXECUTE pg_catalog.format('DROP FUNCTION %s', pair.old);
    END LOOP;
END
$$;
