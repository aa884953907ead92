-- Updates a database from version 0.1.0.
--
-- Users may have granted our functions, and built views over our views. So no view is dropped here, and a function
-- that must be made anew gets the grants that it had.

\echo Use "ALTER EXTENSION pg_inflow UPDATE" to load this file. \quit

-- The update would wait for ever for such a transaction, since no worker can end it until the update is done.
DO $$
DECLARE
    names CONSTANT text := (
        SELECT pg_catalog.string_agg(DISTINCT pg_catalog.quote_literal(p.gid), ', ')
        FROM pg_catalog.pg_prepared_xacts AS p
        JOIN pg_catalog.pg_locks AS own ON own.transactionid = p.transaction AND own.pid IS NULL
        JOIN pg_catalog.pg_locks AS held ON held.virtualtransaction = own.virtualtransaction AND held.pid IS NULL
        JOIN pg_catalog.pg_class AS c ON c.oid = held.relation AND c.relnamespace = 'inflow'::regnamespace
        WHERE p.database = pg_catalog.current_database()
    );
BEGIN
    IF names IS NOT NULL THEN
        RAISE object_in_use USING
            MESSAGE = 'prepared transactions hold locks on tables of pg_inflow: ' || names,
            HINT = 'End each with COMMIT PREPARED or ROLLBACK PREPARED once its source has, and in the same way. '
                'The name of one that a subscription has prepared ends in the provider''s transaction ID.';
    END IF;
END
$$;

ALTER TABLE inflow.subscription_config ADD provider_identity jsonb, ADD took_over_at bigint;
ALTER TABLE inflow.subscription_table
    ADD delete_extra boolean,
    ADD paired_at_lsn pg_lsn NOT NULL DEFAULT '0/0',
    ADD oid_changed_at_lsn pg_lsn NOT NULL DEFAULT '0/0',
    ADD is_heal boolean NOT NULL DEFAULT false,
    ADD earlier_partners jsonb NOT NULL DEFAULT '[]';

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

CREATE INDEX ON inflow.subscription_table (relation);
CREATE INDEX ON inflow.held_transaction (prepared_xid) WHERE prepared_xid IS NOT NULL;
-- The worker now works these out from the held messages.
DROP TABLE inflow.held_key;

CREATE TABLE inflow.tombstone (
    relation oid NOT NULL, -- for a partition, its root
    key_hash bigint NOT NULL,
    noted_at timestamptz NOT NULL,
    is_delete boolean NOT NULL
);
ALTER TABLE inflow.tombstone REPLICA IDENTITY FULL;
CREATE INDEX ON inflow.tombstone (key_hash);
CREATE INDEX ON inflow.tombstone (is_delete, noted_at);
COMMENT ON TABLE inflow.tombstone IS 'Internal: when local sessions deleted or wrote rows of two-way tables.';

CREATE FUNCTION inflow.tombstone_key(relation oid, OUT name name, OUT data_type text) RETURNS SETOF record
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY SELECT attname, format_type(atttypid, -1) FROM (
        SELECT indrelid, (indkey::int2[])[0:indnkeyatts - 1] AS numbers FROM pg_index
        WHERE indrelid = relation AND (indisprimary OR indisreplident) ORDER BY indisreplident DESC LIMIT 1
    ) AS i, unnest(numbers) WITH ORDINALITY AS k (number, place), pg_attribute
    WHERE (attrelid, attnum) = (indrelid, number) ORDER BY place;
END
$$;
COMMENT ON FUNCTION inflow.tombstone_key IS 'Internal: the columns by whose hash tombstones know a row.';

CREATE FUNCTION inflow.note_writes() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    key CONSTANT text := (SELECT string_agg(quote_ident(name), ', ') FROM inflow.tombstone_key(TG_RELID));
BEGIN
    IF key IS NOT NULL THEN
        EXECUTE format('INSERT INTO inflow.tombstone SELECT $1, hash_record_extended(ROW(%s), 0), $2, $3 FROM written', key)
        USING COALESCE(pg_partition_root(TG_RELID)::oid, TG_RELID), clock_timestamp(), TG_OP = 'DELETE';
    END IF;
    RETURN NULL;
END
$$;
COMMENT ON FUNCTION inflow.note_writes IS 'Internal: leaves a tombstone for each row that a local session writes.';
CREATE FUNCTION inflow.note_writes_of_partitions() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT DISTINCT format('CREATE TRIGGER %I AFTER %s ON %s REFERENCING %s TABLE AS written EXECUTE FUNCTION inflow.note_writes()',
            tgname, substring(tgname FROM '[a-z]+$'), below.relid, CASE WHEN tgoldtable IS NULL THEN 'NEW' ELSE 'OLD' END)
        FROM pg_event_trigger_ddl_commands(), pg_partition_ancestors(CASE object_type WHEN 'table' THEN objid END) AS above
        JOIN pg_trigger ON tgrelid = above.relid AND tgfoid = 'inflow.note_writes'::regproc,
        pg_partition_tree(CASE WHEN tgrelid IS NOT NULL THEN objid END) AS below JOIN pg_class AS c ON c.oid = below.relid
        WHERE relkind <> 'f'
            AND NOT EXISTS (SELECT FROM pg_trigger AS own WHERE (own.tgrelid, own.tgname) = (below.relid, pg_trigger.tgname))
    LOOP
        EXECUTE statement;
    END LOOP;
END
$$;
COMMENT ON FUNCTION inflow.note_writes_of_partitions IS 'Internal: gives a new partition of a two-way table its triggers.';

CREATE EVENT TRIGGER inflow_note_writes_of_partitions ON ddl_command_end WHEN TAG IN ('CREATE TABLE', 'ALTER TABLE')
EXECUTE FUNCTION inflow.note_writes_of_partitions();
COMMENT ON EVENT TRIGGER inflow_note_writes_of_partitions IS 'Gives a new partition of a two-way table its triggers.';
REVOKE ALL ON FUNCTION inflow.tombstone_key, inflow.note_writes, inflow.note_writes_of_partitions FROM PUBLIC;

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

CREATE DOMAIN inflow.subscription_owner AS oid;
COMMENT ON DOMAIN inflow.subscription_owner IS 'Internal: a role with "privileges" for this type owns a subscription.';
ALTER TABLE inflow.subscription_config ALTER owner DROP NOT NULL, ALTER connection DROP NOT NULL,
    ADD owning_role inflow.subscription_owner, ADD sealed_connection text,
    ADD create_indexes boolean NOT NULL DEFAULT false, ADD group_through text[] NOT NULL DEFAULT '{}',
    ADD mapping jsonb, ADD conflict_handler text, ADD apply_workers integer NOT NULL DEFAULT 1;
ALTER TABLE inflow.conflict_log ADD may_diverge boolean NOT NULL DEFAULT false;
CREATE INDEX ON inflow.conflict_log (subscription_id) WHERE may_diverge;

-- No command takes a table off pg_dump's list and leaves its grants as they are.
UPDATE pg_catalog.pg_extension SET extconfig = NULL, extcondition = NULL WHERE extname = 'pg_inflow';

-- As in inbox.sql.

ALTER TABLE inflow.inbox_source ADD order_by text[], ADD has_old_key boolean NOT NULL DEFAULT true, ADD local_changes boolean;
UPDATE inflow.inbox_source AS s SET local_changes = t.tgenabled <> 'R' FROM pg_catalog.pg_trigger AS t
WHERE t.tgrelid = s.relation AND position(pg_catalog.convert_to(s.id::text, 'SQL_ASCII') IN t.tgargs) > 0;
COMMENT ON TABLE inflow.inbox_config IS 'Internal: what create_inbox and alter_inbox were given. Read inflow.inboxes.';
ALTER TABLE inflow.dead_events ADD source_index bigint, ADD receipt bigint, ADD order_hash bigint, ADD old_order_hash bigint;

-- The shared sequence takes the name of the default inbox's own, which dumps of version 0.1.0 set.
ALTER SEQUENCE inflow.event_inbox_id_seq RENAME TO event_inbox_id_seq_0_1_0;
ALTER EXTENSION pg_inflow DROP SEQUENCE inflow.event_inbox_id_seq_0_1_0;
CREATE SEQUENCE inflow.event_inbox_id_seq;
COMMENT ON SEQUENCE inflow.event_inbox_id_seq IS 'Internal: the ids of all inboxes, so that an id names one event.';
-- An event is written as its inbox's owner, who can be anybody.
GRANT USAGE ON SEQUENCE inflow.event_inbox_id_seq TO PUBLIC;

CREATE FUNCTION inflow.upgrade_inboxes() RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_upgrade_inboxes';
SELECT inflow.upgrade_inboxes();
DROP FUNCTION inflow.upgrade_inboxes;
COMMENT ON COLUMN inflow.event_inbox.source_index IS 'The change''s place in its source transaction, from 1.';
COMMENT ON COLUMN inflow.event_inbox.receipt IS 'Names the event''s latest lease.';
COMMENT ON COLUMN inflow.event_inbox.order_hash IS 'Internal: equal for events with equal values in order_by.';
COMMENT ON COLUMN inflow.event_inbox.old_order_hash IS 'Internal: that hash before an update that changed those values.';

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

CREATE OR REPLACE FUNCTION inflow.follow_column_changes() RETURNS event_trigger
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

-- As in secrets.sql.

CREATE FUNCTION inflow.sealing_key() RETURNS text LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    present text;
BEGIN
    -- The view is filled from here, so a REFRESH keeps the key that it has.
    IF (SELECT relispopulated FROM pg_class WHERE oid = 'inflow.connection_key'::regclass) THEN
        present := (SELECT key FROM inflow.connection_key);
    END IF;
    RETURN COALESCE(present, encode(sha256(uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid())), 'hex'));
END
$$;
COMMENT ON FUNCTION inflow.sealing_key IS 'Internal: the key of the connection strings, or a new one if there is none.';

CREATE MATERIALIZED VIEW inflow.connection_key AS SELECT inflow.sealing_key() AS key;
COMMENT ON MATERIALIZED VIEW inflow.connection_key IS 'Internal: the key of this database''s connection strings.';

CREATE FUNCTION inflow.seal(plain text, key text) RETURNS text LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_seal';
COMMENT ON FUNCTION inflow.seal IS 'Internal: encrypts a connection string.';

CREATE FUNCTION inflow.unseal(sealed text, key text) RETURNS text
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'inflow_unseal';
COMMENT ON FUNCTION inflow.unseal IS 'Internal: decrypts a connection string. NULL if the key does not fit.';

CREATE FUNCTION inflow.record_owner(id bigint, owner regrole) RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_record_owner';
COMMENT ON FUNCTION inflow.record_owner IS 'Internal: tells DROP ROLE who owns a subscription. NULL is nobody.';

CREATE FUNCTION inflow.store_subscription() RETURNS trigger LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF TG_WHEN = 'AFTER' THEN
        IF NEW.owning_role IS DISTINCT FROM OLD.owning_role THEN
            PERFORM inflow.record_owner(COALESCE(NEW.id, OLD.id), NEW.owning_role::regrole);
        END IF;
        RETURN NULL;
    END IF;
    IF NEW.connection IS NOT NULL THEN
        NEW.sealed_connection := inflow.seal(NEW.connection, (SELECT key FROM inflow.connection_key));
    END IF;
    NEW.owning_role := COALESCE(NEW.owner::oid, NEW.owning_role);
    NEW.connection := NULL;
    NEW.owner := NULL;
    RETURN NEW;
END
$$;
COMMENT ON FUNCTION inflow.store_subscription IS
    'Internal: moves a connection string and an owner to the columns that store them, and records the owner.';

CREATE TRIGGER store BEFORE INSERT OR UPDATE OF connection, owner ON inflow.subscription_config
FOR EACH ROW EXECUTE FUNCTION inflow.store_subscription();
CREATE TRIGGER store_owner AFTER INSERT OR UPDATE OF owner, owning_role OR DELETE ON inflow.subscription_config
FOR EACH ROW EXECUTE FUNCTION inflow.store_subscription();
ALTER TABLE inflow.subscription_config ENABLE ALWAYS TRIGGER store, ENABLE ALWAYS TRIGGER store_owner;

CREATE FUNCTION inflow.is_built_in_worker() RETURNS boolean
LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_is_built_in_worker';
COMMENT ON FUNCTION inflow.is_built_in_worker IS 'Internal: whether this process applies a built-in subscription.';

CREATE FUNCTION inflow.ignore_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
COMMENT ON FUNCTION inflow.ignore_row IS 'Internal: a trigger that leaves its table as it is.';

DO $$
DECLARE
    ours regclass;
    revealing name;
BEGIN
    FOR ours IN
        SELECT c.oid FROM pg_catalog.pg_class AS c
        JOIN pg_catalog.pg_depend AS d ON (d.classid, d.objid, d.deptype) = (c.tableoid, c.oid, 'e')
        WHERE c.relnamespace = 'inflow'::regnamespace AND c.relkind IN ('r', 'm')
    LOOP
        -- ANALYZE would put samples of these in pg_statistic. No plan depends on them.
        FOR revealing IN
            SELECT attname FROM pg_catalog.pg_attribute
            WHERE attrelid = ours AND (atttypid IN ('jsonb'::regtype, 'bytea'::regtype)
                OR attname ~ '^key$|connection$|message$|^detail$|^hint$|^last_error$')
        LOOP
            EXECUTE pg_catalog.format('ALTER TABLE %s ALTER %I SET STATISTICS 0', ours, revealing);
        END LOOP;
        -- A built-in subscription must not bring us the state of its publisher's pg_inflow. Events are the user's data.
        CONTINUE WHEN ours IN (
            'inflow.event_inbox'::regclass, 'inflow.dead_events'::regclass, 'inflow.connection_key'::regclass
        );
        -- What an inbox's trigger writes in such a worker is our own.
        EXECUTE pg_catalog.format('CREATE TRIGGER ignore_published BEFORE INSERT OR UPDATE OR DELETE ON %s
            FOR EACH ROW WHEN (inflow.is_built_in_worker() AND pg_catalog.pg_trigger_depth() = 0)
            EXECUTE FUNCTION inflow.ignore_row()', ours);
        EXECUTE pg_catalog.format('ALTER TABLE %s ENABLE ALWAYS TRIGGER ignore_published', ours);
    END LOOP;
END
$$;

CREATE FUNCTION inflow.warn_of_publication(publication text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE WARNING 'publication "%" includes the tables of extension pg_inflow', publication USING
        DETAIL = 'A built-in subscriber that lacks them cannot subscribe to it.',
        HINT = 'Publish FOR TABLES IN SCHEMA instead, or install pg_inflow on that subscriber too.';
END
$$;
COMMENT ON FUNCTION inflow.warn_of_publication IS 'Internal: warns that a publication includes our tables.';

CREATE FUNCTION inflow.check_new_publication() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM inflow.warn_of_publication(p.pubname) FROM pg_event_trigger_ddl_commands() AS c
    JOIN pg_publication AS p ON (p.tableoid, p.oid) = (c.classid, c.objid) WHERE p.puballtables;
END
$$;
COMMENT ON FUNCTION inflow.check_new_publication IS 'Internal: warns of a new FOR ALL TABLES publication.';

CREATE EVENT TRIGGER inflow_check_new_publication ON ddl_command_end WHEN TAG IN ('CREATE PUBLICATION')
EXECUTE FUNCTION inflow.check_new_publication();
COMMENT ON EVENT TRIGGER inflow_check_new_publication IS 'Warns that FOR ALL TABLES includes pg_inflow''s tables.';

SELECT inflow.warn_of_publication(pubname) FROM pg_catalog.pg_publication WHERE puballtables;

-- The triggers convert what is stored.
UPDATE inflow.subscription_config SET owner = owner, connection = connection;
ALTER TABLE inflow.subscription_config ALTER owning_role SET NOT NULL;

-- ANALYZE leaves the old samples of a column that it skips.
DELETE FROM pg_catalog.pg_statistic WHERE (starelid, staattnum) IN (
    SELECT attrelid, attnum FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_class AS c ON c.oid = attrelid
    WHERE c.relnamespace = 'inflow'::regnamespace AND attstattarget = 0
);

-- As in dumps.sql.

CREATE TABLE inflow.dump (relation text, batch json NOT NULL, CONSTRAINT stays_empty CHECK (false));
COMMENT ON TABLE inflow.dump IS 'Internal: always empty. In a dump it stands for the extension''s other tables.';

CREATE FUNCTION inflow.dumped_rows(OUT relation text, OUT batch json) RETURNS SETOF record
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET row_security = on AS $$
DECLARE
    -- A restore plans one statement for each batch, and holds one batch in memory.
    batch_bytes CONSTANT integer := 65536;
    of_inboxes CONSTANT regclass[] :=
        '{inflow.event_inbox, inflow.dead_events, inflow.inbox_config, inflow.inbox_source, inflow.inbox_key}';
    -- The others mean nothing on another server, or at a later time.
    of_subscriptions CONSTANT regclass[] := ARRAY(
        SELECT c.oid FROM pg_class AS c JOIN pg_depend AS d ON (d.classid, d.objid, d.deptype) = (c.tableoid, c.oid, 'e')
        WHERE c.relnamespace = 'inflow'::regnamespace AND c.relkind = 'r' AND c.oid <> ALL (of_inboxes)
            AND c.relname NOT IN ('dump', 'held_key', 'subscription_error', 'own_transaction', 'tombstone')
        ORDER BY c.relname
    );
    -- Part of a subscription would be worse than none.
    sees_subscriptions CONSTANT boolean := (
        SELECT bool_and(has_table_privilege(t, 'SELECT') AND NOT row_security_active(t))
        FROM unnest(of_subscriptions || 'inflow.connection_key'::regclass) AS t
    );
    left_out text[];
    source regclass;
    one_row text;
    gathered text[];
    bytes bigint;
BEGIN
    IF NOT sees_subscriptions AND pg_relation_size('inflow.subscription_config') > 0 THEN
        left_out := '{inflow.subscriptions}';
    END IF;
    FOREACH source IN ARRAY of_inboxes || CASE WHEN sees_subscriptions THEN of_subscriptions END LOOP
        IF (row_security_active(source) OR NOT has_table_privilege(source, 'SELECT')) AND pg_relation_size(source) > 0 THEN
            left_out := left_out || source::text;
        END IF;
        CONTINUE WHEN NOT has_table_privilege(source, 'SELECT');
        relation := source;
        gathered := '{}';
        bytes := 0;
        FOR one_row IN EXECUTE format('SELECT (%s)::text FROM ONLY %s AS stored WHERE true %s',
            CASE source WHEN 'inflow.subscription_config'::regclass THEN
                -- The key stays behind, and a role has another OID elsewhere.
                $row$to_jsonb(stored) - 'sealed_connection' - 'owning_role' || jsonb_build_object(
                    'connection', inflow.unseal(sealed_connection, (SELECT key FROM inflow.connection_key)),
                    'owner', owning_role::regrole)$row$
            ELSE 'to_json(stored)' END,
            source,
            -- What belongs to a table that was dropped is left out.
            (SELECT string_agg(format('AND %I IN (SELECT oid FROM pg_class)', attname), ' ') FROM pg_attribute
             WHERE attrelid = source AND atttypid = 'regclass'::regtype AND attnotnull)
        ) LOOP
            gathered := gathered || one_row;
            bytes := bytes + octet_length(one_row);
            CONTINUE WHEN bytes < batch_bytes;
            batch := '[' || array_to_string(gathered, ',') || ']';
            RETURN NEXT;
            gathered := '{}';
            bytes := 0;
        END LOOP;
        IF bytes > 0 THEN
            batch := '[' || array_to_string(gathered, ',') || ']';
            RETURN NEXT;
        END IF;
    END LOOP;
    -- pg_dump shows a server's warning only with --verbose, so the dump holds it too, in a row with no relation.
    IF left_out IS NOT NULL THEN
        relation := NULL;
        batch := to_json(format('this dump lacks what role "%s" cannot read of %s', current_user,
            array_to_string(left_out, ', ')));
        RAISE WARNING '%', batch #>> '{}' USING HINT = 'Dump as a superuser to include it.';
        RETURN NEXT;
    END IF;
END
$$;
COMMENT ON FUNCTION inflow.dumped_rows IS 'Internal: the rows of our tables that the user may read, for pg_dump.';

CREATE FUNCTION inflow.restore_rows() RETURNS trigger LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target CONSTANT regclass := NEW.relation;
    statement text;
    restored bigint;
    lost_owner text;
BEGIN
    IF target IS NULL THEN
        RAISE WARNING '%', NEW.batch #>> '{}' USING HINT = 'Dump as a superuser to include it.';
        RETURN NULL;
    END IF;
    -- A column that the dump lacks gets its default. Tables and roles are looked up leniently, since one that is missing
    -- here must not cost the rows of all our tables.
    SELECT format('INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE SELECT %s FROM json_to_recordset($1) AS dumped (%s) WHERE true %s',
        target,
        string_agg(quote_ident(attname), ', '),
        string_agg(format(CASE atttypid
            WHEN 'regclass'::regtype THEN 'to_regclass(%I)'
            WHEN 'regrole'::regtype THEN 'COALESCE(to_regrole(%I), to_regrole(quote_ident(current_user)))'
            ELSE '%I' END, attname), ', '),
        string_agg(format('%I %s', attname, CASE WHEN atttypid IN ('regclass'::regtype, 'regrole'::regtype) THEN 'text'
            ELSE format_type(atttypid, atttypmod) END), ', '),
        string_agg(format('AND to_regclass(%I) IS NOT NULL', attname), ' ')
            FILTER (WHERE atttypid = 'regclass'::regtype AND attnotnull))
    INTO statement
    FROM pg_attribute WHERE attrelid = target AND attname IN (SELECT json_object_keys(NEW.batch -> 0));
    EXECUTE statement USING NEW.batch;
    GET DIAGNOSTICS restored = ROW_COUNT;
    IF restored < json_array_length(NEW.batch) THEN
        RAISE WARNING '% row(s) of % are not restored, because they belong to tables that do not exist here',
            json_array_length(NEW.batch) - restored, target
        USING HINT = 'To keep them, restore those tables first.';
    END IF;
    IF target = 'inflow.subscription_config'::regclass THEN
        FOR lost_owner IN
            SELECT DISTINCT owner FROM json_to_recordset(NEW.batch) AS dumped (owner text) WHERE to_regrole(owner) IS NULL
        LOOP
            RAISE WARNING 'role % does not exist, so its subscriptions now belong to "%"', lost_owner, current_user
            USING HINT = 'Create the role, and pass it to inflow.alter_subscription as the owner.';
        END LOOP;
    END IF;
    RETURN NULL;
END
$$;
COMMENT ON FUNCTION inflow.restore_rows IS 'Internal: puts the rows of a dump in their tables.';

CREATE TRIGGER restore BEFORE INSERT ON inflow.dump FOR EACH ROW EXECUTE FUNCTION inflow.restore_rows();
ALTER TABLE inflow.dump ENABLE ALWAYS TRIGGER restore;

CREATE TABLE inflow.held_key (transaction_id bigint, hash bigint);
COMMENT ON TABLE inflow.held_key IS 'Internal: always empty. A dump of version 0.1.0 has rows for it, which are not needed.';
CREATE TRIGGER discard BEFORE INSERT ON inflow.held_key FOR EACH ROW EXECUTE FUNCTION inflow.ignore_row();
ALTER TABLE inflow.held_key ENABLE ALWAYS TRIGGER discard;

CREATE FUNCTION inflow.keep_triggers_enabled() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format('ALTER TABLE %s %s', tgrelid::regclass, string_agg(format('ENABLE ALWAYS TRIGGER %I', tgname), ', '))
        FROM pg_trigger
        WHERE tgrelid IN (SELECT objid FROM pg_event_trigger_ddl_commands() WHERE schema_name = 'inflow')
            AND tgfoid IN ('inflow.restore_rows'::regproc, 'inflow.store_subscription'::regproc, 'inflow.ignore_row'::regproc)
            AND tgenabled <> 'A'
        GROUP BY tgrelid
    LOOP
        EXECUTE statement;
    END LOOP;
END
$$;
COMMENT ON FUNCTION inflow.keep_triggers_enabled IS 'Internal: undoes DISABLE TRIGGER for the triggers of our tables.';

CREATE EVENT TRIGGER inflow_keep_triggers_enabled ON ddl_command_end WHEN TAG IN ('ALTER TABLE')
EXECUTE FUNCTION inflow.keep_triggers_enabled();
ALTER EVENT TRIGGER inflow_keep_triggers_enabled ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER inflow_keep_triggers_enabled IS 'Lets a restore with --disable-triggers fill pg_inflow''s tables.';

-- These tell no more than pg_trigger and pg_stat_all_tables do, and a dump of an inbox's triggers needs them.
GRANT SELECT ON inflow.dump, inflow.inbox_config, inflow.inbox_source, inflow.inbox_key,
    inflow.held_transaction_id_seq, inflow.conflict_log_id_seq, inflow.event_inbox_id_seq TO PUBLIC;

SELECT pg_catalog.pg_extension_config_dump('inflow.dump', 'UNION ALL SELECT * FROM inflow.dumped_rows()');
SELECT pg_catalog.pg_extension_config_dump('inflow.held_transaction_id_seq', '');
SELECT pg_catalog.pg_extension_config_dump('inflow.conflict_log_id_seq', '');
SELECT pg_catalog.pg_extension_config_dump('inflow.event_inbox_id_seq', '');

CREATE FUNCTION inflow.worker_failure(
    id bigint, OUT sqlstate text, OUT message text, OUT hint text, OUT microseconds_since_2000 bigint
) RETURNS SETOF record LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'inflow_worker_failure';
COMMENT ON FUNCTION inflow.worker_failure IS 'Internal: what keeps a worker from running. Read inflow.subscriptions.';

REVOKE ALL ON FUNCTION inflow.sealing_key, inflow.seal, inflow.record_owner, inflow.store_subscription, inflow.ignore_row,
    inflow.warn_of_publication, inflow.check_new_publication, inflow.restore_rows, inflow.keep_triggers_enabled,
    inflow.worker_failure, inflow.dumped_rows, inflow.unseal, inflow.is_built_in_worker FROM PUBLIC;
GRANT EXECUTE ON FUNCTION inflow.worker_failure, inflow.dumped_rows, inflow.unseal, inflow.is_built_in_worker TO PUBLIC;

CREATE OR REPLACE VIEW inflow.visible_subscription WITH (security_barrier) AS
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

-- A function cannot gain arguments or columns in place. So the old one moves aside, and is dropped at the end, when its
-- successor has its grants and no view of ours needs it.
ALTER FUNCTION inflow.worker_status RENAME TO worker_status_0_1_0;
ALTER FUNCTION inflow.copy_status RENAME TO copy_status_0_1_0;
ALTER FUNCTION inflow.restart_subscription RENAME TO restart_subscription_0_1_0;
ALTER FUNCTION inflow.resync_table RENAME TO resync_table_0_1_0;
ALTER FUNCTION inflow.verify RENAME TO verify_0_1_0;
ALTER FUNCTION inflow.enable_inbox RENAME TO enable_inbox_0_1_0;
ALTER FUNCTION inflow.ack_events RENAME TO ack_events_0_1_0;
ALTER FUNCTION inflow.fail_event RENAME TO fail_event_0_1_0;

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

CREATE FUNCTION inflow.backfill_inbox(relation regclass, inbox regclass DEFAULT 'inflow.event_inbox')
RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_backfill_inbox';
COMMENT ON FUNCTION inflow.backfill_inbox IS 'Logs each row that a table has now as a SNAPSHOT. Returns how many.';

CREATE FUNCTION inflow.alter_inbox(inbox regclass, max_attempts integer)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_alter_inbox';
COMMENT ON FUNCTION inflow.alter_inbox IS 'Changes how often an inbox''s events are tried.';

CREATE FUNCTION inflow.drop_inbox(inbox regclass)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_drop_inbox';
COMMENT ON FUNCTION inflow.drop_inbox IS 'Drops an inbox that no table logs to, with its events and dead events.';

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

REVOKE ALL ON FUNCTION inflow.keep_inbox_triggers, inflow.warn_of_unlogged_children FROM PUBLIC;
REVOKE ALL ON FUNCTION inflow.keep_attached_inboxes, inflow.backfill_inbox, inflow.alter_inbox, inflow.drop_inbox,
    inflow.release_event, inflow.extend_lease, inflow.discard_dead_events FROM PUBLIC;

-- Consumers get what grant_inbox now gives.
DO $$
DECLARE
    consumer regrole;
BEGIN
    FOR consumer IN
        SELECT DISTINCT grantee FROM pg_catalog.pg_proc, pg_catalog.aclexplode(proacl)
        WHERE oid = 'inflow.requeue_dead_events'::regproc AND grantee NOT IN (0, proowner)
    LOOP
        EXECUTE pg_catalog.format(
            'GRANT EXECUTE ON FUNCTION inflow.release_event, inflow.extend_lease, inflow.discard_dead_events TO %s', consumer);
    END LOOP;
END
$$;

ALTER FUNCTION inflow.create_subscription RENAME TO create_subscription_0_1_0;
ALTER FUNCTION inflow.alter_subscription RENAME TO alter_subscription_0_1_0;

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

CREATE FUNCTION inflow.schema_diff(name text, OUT object text, OUT difference text, OUT fix text)
RETURNS SETOF record LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_schema_diff';
COMMENT ON FUNCTION inflow.schema_diff IS 'Lists how the provider''s published tables differ from ours, each with a fix.';
REVOKE ALL ON FUNCTION inflow.schema_diff FROM PUBLIC;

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
    OUT errors bigint, OUT groups bigint, OUT group_retries bigint, OUT batches bigint, OUT parallel_groups bigint,
    OUT missing_workers integer, OUT asked_at bigint, OUT wal_status text, OUT safe_wal_size bigint,
    OUT closing_rate bigint, OUT pids integer[]
) RETURNS SETOF record LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_worker_status';
COMMENT ON FUNCTION inflow.worker_status IS 'Internal: the workers'' counters. Read inflow.subscriptions.';

CREATE FUNCTION inflow.slow_because(id bigint, relation regclass)
RETURNS text LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'inflow_slow_because';
COMMENT ON FUNCTION inflow.slow_because IS 'Internal: what keeps a fast path off for a table. Read inflow.tables.';
REVOKE ALL ON FUNCTION inflow.slow_because FROM PUBLIC;
GRANT EXECUTE ON FUNCTION inflow.slow_because TO PUBLIC;

CREATE FUNCTION inflow.copy_status(
    OUT table_id bigint, OUT rows_copied bigint, OUT rows_expected bigint, OUT rows_per_second bigint,
    OUT is_indexing boolean
) RETURNS SETOF record LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_copy_status';
COMMENT ON FUNCTION inflow.copy_status IS 'Internal: the copies under way. Read inflow.tables.';

CREATE FUNCTION inflow.table_counts(OUT id bigint, OUT relation oid, OUT inserts bigint, OUT updates bigint, OUT deletes bigint)
RETURNS SETOF record LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_table_counts';
COMMENT ON FUNCTION inflow.table_counts IS 'Internal: the rows written to each table. Read inflow.tables.';

CREATE OR REPLACE VIEW inflow.tables AS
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

CREATE OR REPLACE VIEW inflow.subscriptions AS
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

CREATE OR REPLACE VIEW inflow.conflicts AS
SELECT s.name AS subscription, c.relation, c.kind, c.resolution,
    CASE WHEN s.is_own THEN c.local_row END AS local_row,
    CASE WHEN s.is_own THEN c.remote_row END AS remote_row,
    c.source_lsn, c.occurred_at, c.id, c.may_diverge
FROM inflow.visible_subscription AS s
JOIN inflow.conflict_log AS c ON c.subscription_id = s.id;
COMMENT ON VIEW inflow.conflicts IS 'Recent conflicts, with both rows and how each was settled.';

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

REVOKE ALL ON FUNCTION inflow.preflight, inflow.migrate, inflow.cut_over, inflow.cut_back, inflow.finish_migration FROM PUBLIC;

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
REVOKE ALL ON FUNCTION inflow.table_counts, inflow.probe_findings, inflow.health, inflow.reset_counts FROM PUBLIC;
GRANT EXECUTE ON FUNCTION inflow.table_counts, inflow.probe_findings, inflow.health TO PUBLIC;

ALTER FUNCTION inflow.sync_sequences RENAME TO sync_sequences_0_1_0;
CREATE FUNCTION inflow.sync_sequences(name text, all_sequences boolean DEFAULT false, margin bigint DEFAULT 0)
RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME', 'inflow_sync_sequences';
COMMENT ON FUNCTION inflow.sync_sequences IS
    'Moves the subscribed tables'' sequences up to the provider''s. Returns how many moved.';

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
