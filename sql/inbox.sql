-- The inbox: what is stored, and the view over it.

CREATE SEQUENCE inflow.event_inbox_id_seq;
COMMENT ON SEQUENCE inflow.event_inbox_id_seq IS 'Internal: the ids of all inboxes, so that an id names one event.';
-- An event is written as its inbox's owner, who can be anybody.
GRANT USAGE ON SEQUENCE inflow.event_inbox_id_seq TO PUBLIC;

CREATE TABLE inflow.event_inbox (
    id bigint DEFAULT pg_catalog.nextval('inflow.event_inbox_id_seq') PRIMARY KEY,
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

-- These stand last in both tables, where an update from version 0.1.0 can put them.
ALTER TABLE inflow.event_inbox ADD source_index bigint, ADD receipt bigint, ADD order_hash bigint, ADD old_order_hash bigint;
ALTER TABLE inflow.dead_events ADD source_index bigint, ADD receipt bigint, ADD order_hash bigint, ADD old_order_hash bigint;
CREATE INDEX ON inflow.event_inbox (order_hash, id) WHERE hold IS NOT NULL AND order_hash IS NOT NULL;
CREATE INDEX ON inflow.event_inbox (old_order_hash, id) WHERE hold IS NOT NULL AND old_order_hash IS NOT NULL;
COMMENT ON COLUMN inflow.event_inbox.source_index IS 'The change''s place in its source transaction, from 1.';
COMMENT ON COLUMN inflow.event_inbox.receipt IS 'Names the event''s latest lease.';
COMMENT ON COLUMN inflow.event_inbox.order_hash IS 'Internal: equal for events with equal values in order_by.';
COMMENT ON COLUMN inflow.event_inbox.old_order_hash IS 'Internal: that hash before an update that changed those values.';

CREATE TABLE inflow.inbox_config (
    inbox regclass PRIMARY KEY,
    max_attempts integer NOT NULL CHECK (max_attempts > 0)
);
COMMENT ON TABLE inflow.inbox_config IS 'Internal: what create_inbox and alter_inbox were given. Read inflow.inboxes.';

-- A trigger's arguments are text, which a rename would leave behind. So its second argument is the id of a row here.
CREATE TABLE inflow.inbox_source (
    id bigint PRIMARY KEY,
    relation regclass NOT NULL,
    inbox regclass NOT NULL,
    columns text[],
    initial_copy boolean NOT NULL,
    order_by text[],
    -- Version 0.1.0 knew a row by its replica identity first, and its dumps leave this to the default.
    has_old_key boolean NOT NULL DEFAULT true,
    local_changes boolean,
    UNIQUE (relation, inbox)
);
COMMENT ON TABLE inflow.inbox_source IS 'Internal: the options given to enable_inbox. Read inflow.inboxes.';

-- Writers only add rows here, so that none waits for another. The greatest version counts.
CREATE TABLE inflow.inbox_key (
    relation regclass,
    inbox regclass,
    version bigint,
    id bigint,
    table_hash bigint NOT NULL,
    scheme bigint NOT NULL,
    PRIMARY KEY (relation, inbox, version, id)
);
COMMENT ON TABLE inflow.inbox_key IS 'Internal: how each table''s rows were last hashed for an inbox.';

CREATE FUNCTION inflow.follow_column_changes() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- Only RENAME COLUMN reports a column. It reaches partitions and children too, without reporting them.
    new_name text := (
        SELECT a.attname FROM pg_event_trigger_ddl_commands() AS c
        JOIN pg_attribute AS a ON (a.attrelid, a.attnum) = (c.objid, c.objsubid)
        WHERE c.object_type = 'table column' LIMIT 1
    );
    source record;
BEGIN
    UPDATE inflow.inbox_source AS s
    SET columns = ARRAY(
        SELECT a.attname::text FROM pg_attribute AS a
        WHERE a.attrelid = s.relation AND NOT a.attisdropped AND a.attname = ANY (s.columns || new_name)
    )
    WHERE s.columns IS NOT NULL AND NOT s.columns <@ ARRAY(
        SELECT a.attname::text FROM pg_attribute AS a WHERE a.attrelid = s.relation AND NOT a.attisdropped
    );
    FOR source IN
        SELECT s.id, s.relation, s.inbox, s.order_by, gone
        FROM inflow.inbox_source AS s JOIN pg_class AS c ON c.oid = s.relation, unnest(s.order_by) AS gone
        WHERE NOT EXISTS (SELECT FROM pg_attribute AS a WHERE a.attrelid = s.relation AND a.attname = gone)
    LOOP
        UPDATE inflow.inbox_source
        SET order_by = CASE WHEN new_name IS NOT NULL THEN array_replace(source.order_by, source.gone, new_name) END
        WHERE id = source.id;
        CONTINUE WHEN new_name IS NOT NULL;
        RAISE WARNING 'inbox % no longer orders the events of % by "%"', source.inbox, source.relation, source.gone
        USING HINT = 'Choose other columns with inflow.enable_inbox.';
    END LOOP;
END
$$;
COMMENT ON FUNCTION inflow.follow_column_changes IS 'Internal: keeps enable_inbox''s columns through renames and drops.';

CREATE EVENT TRIGGER inflow_follow_column_changes ON ddl_command_end WHEN TAG IN ('ALTER TABLE')
EXECUTE FUNCTION inflow.follow_column_changes();
ALTER EVENT TRIGGER inflow_follow_column_changes ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER inflow_follow_column_changes IS 'Keeps enable_inbox''s columns through renames and drops.';

CREATE FUNCTION inflow.keep_inbox_triggers() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    altered CONSTANT oid[] := ARRAY(SELECT objid FROM pg_event_trigger_ddl_commands() WHERE classid = 'pg_class'::regclass);
    statement text;
BEGIN
    IF NOT EXISTS (TABLE inflow.inbox_source) THEN
        RETURN;
    END IF;
    -- A dump of version 0.1.0 has this only as the state of the trigger.
    UPDATE inflow.inbox_source AS s SET local_changes = t.tgenabled = 'A'
    FROM pg_trigger AS t
    WHERE s.local_changes IS NULL AND s.relation = ANY (altered) AND t.tgrelid = s.relation AND t.tgenabled IN ('A', 'R')
        AND position(convert_to(s.id::text, 'SQL_ASCII') IN t.tgargs) > 0;
    -- ENABLE TRIGGER leaves a trigger that fires for local writes alone. Altering a table runs this function again, and
    -- may reach its partitions, so each round looks afresh.
    LOOP
        SELECT format('ALTER TABLE %s ENABLE %s TRIGGER %I', t.tgrelid::regclass,
            CASE WHEN s.local_changes THEN 'ALWAYS' ELSE 'REPLICA' END, t.tgname)
        INTO statement
        FROM inflow.inbox_source AS s, pg_trigger AS t,
            LATERAL (SELECT t.tgrelid || ARRAY(SELECT pg_partition_ancestors(t.tgrelid)::oid)) AS above (lineage)
        WHERE t.tgfoid = 'inflow.log_change'::regproc AND t.tgenabled = 'O' AND s.local_changes IS NOT NULL
            AND position(convert_to(s.id::text, 'SQL_ASCII') IN t.tgargs) > 0
            AND s.relation = ANY (lineage) AND lineage && altered
        ORDER BY cardinality(lineage) LIMIT 1;
        EXIT WHEN NOT FOUND;
        EXECUTE statement;
    END LOOP;
END
$$;
COMMENT ON FUNCTION inflow.keep_inbox_triggers IS 'Internal: has an inbox''s trigger fire as before when it is enabled again.';

CREATE EVENT TRIGGER inflow_keep_inbox_triggers ON ddl_command_end WHEN TAG IN ('ALTER TABLE')
EXECUTE FUNCTION inflow.keep_inbox_triggers();
ALTER EVENT TRIGGER inflow_keep_inbox_triggers ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER inflow_keep_inbox_triggers IS 'Has an inbox''s trigger log replicated changes after ENABLE TRIGGER.';

CREATE FUNCTION inflow.warn_of_unlogged_children() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    gap record;
BEGIN
    -- This warns enable_inbox's caller too, since that alters the table. An error would stop a subscription's DDL.
    FOR gap IN
        SELECT s.inbox, s.relation, child.oid::regclass AS child
        FROM inflow.inbox_source AS s JOIN pg_inherits ON inhparent = s.relation JOIN pg_class AS child ON child.oid = inhrelid
        WHERE NOT child.relispartition
            AND ARRAY[inhparent, inhrelid] && ARRAY(
                SELECT objid FROM pg_event_trigger_ddl_commands() WHERE classid = 'pg_class'::regclass
            )
            AND NOT EXISTS (SELECT FROM inflow.inbox_source WHERE relation = inhrelid AND inbox = s.inbox)
    LOOP
        RAISE WARNING 'inbox % does not log the rows of %, which inherits from %', gap.inbox, gap.child, gap.relation
        USING HINT = 'Attach it too, with inflow.enable_inbox.';
    END LOOP;
END
$$;
COMMENT ON FUNCTION inflow.warn_of_unlogged_children IS 'Internal: warns of an attached table''s child that is not attached.';

CREATE EVENT TRIGGER inflow_warn_of_unlogged_children ON ddl_command_end
WHEN TAG IN ('CREATE TABLE', 'ALTER TABLE', 'CREATE FOREIGN TABLE', 'ALTER FOREIGN TABLE', 'CREATE SCHEMA')
EXECUTE FUNCTION inflow.warn_of_unlogged_children();
ALTER EVENT TRIGGER inflow_warn_of_unlogged_children ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER inflow_warn_of_unlogged_children IS 'Warns of an attached table''s child that is not attached.';

CREATE FUNCTION inflow.keep_attached_inboxes() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    inbox_name text;
    attached regclass;
BEGIN
    IF NOT EXISTS (
        SELECT FROM pg_event_trigger_dropped_objects()
        WHERE objid IN (SELECT inbox FROM inflow.inbox_source UNION ALL SELECT inbox FROM inflow.inbox_config)
    ) THEN
        RETURN;
    END IF;
    -- A table that the same statement drops has lost its triggers by now.
    SELECT dropped.object_identity, t.tgrelid INTO inbox_name, attached
    FROM pg_event_trigger_dropped_objects() AS dropped, pg_trigger AS t,
        string_to_array(encode(t.tgargs, 'escape'), E'\\000') AS argument
    WHERE dropped.object_type = 'table' AND t.tgfoid = 'inflow.log_change'::regproc AND t.tgparentid = 0
        AND dropped.objid IN (
            SELECT inbox FROM inflow.inbox_source WHERE id::text = argument[2]
            UNION ALL
            -- A trigger that was made by hand knows its inbox by name.
            SELECT inbox FROM inflow.inbox_config
            WHERE t.tgnargs = 1 AND argument[1] IN (dropped.object_identity, dropped.object_name)
        )
    LIMIT 1;
    IF FOUND THEN
        RAISE dependent_objects_still_exist USING
            MESSAGE = format('cannot drop inbox %s, because table %s logs to it', inbox_name, attached),
            HINT = 'Detach it first with inflow.disable_inbox, or drop the trigger if it was made by hand.';
    END IF;
END
$$;
COMMENT ON FUNCTION inflow.keep_attached_inboxes IS 'Internal: refuses to drop an inbox that a table logs to.';

CREATE EVENT TRIGGER inflow_keep_attached_inboxes ON sql_drop EXECUTE FUNCTION inflow.keep_attached_inboxes();
ALTER EVENT TRIGGER inflow_keep_attached_inboxes ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER inflow_keep_attached_inboxes IS 'Refuses to drop an inbox that a table logs to.';

CREATE FUNCTION inflow.inbox_status(
    OUT inbox regclass, OUT pending bigint, OUT dead bigint, OUT oldest_age interval, OUT tables regclass[],
    OUT max_attempts integer
) RETURNS SETOF record LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_inbox_status';
COMMENT ON FUNCTION inflow.inbox_status IS 'Internal: counts the events. Read inflow.inboxes.';

CREATE VIEW inflow.inboxes AS SELECT * FROM inflow.inbox_status();
COMMENT ON VIEW inflow.inboxes IS 'Each inbox that the user may read or monitor, and how much waits in it.';
GRANT SELECT ON inflow.inboxes TO PUBLIC;
