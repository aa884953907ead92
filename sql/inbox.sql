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
