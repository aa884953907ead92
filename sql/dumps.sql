-- How pg_dump carries our tables.
--
-- pg_dump fails on a registered table that its user cannot read. So only one table is registered, which is always empty
-- and which all may read. Its filter adds the rows of the others, and on a restore its trigger puts them back. Both run
-- with the user's own rights.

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
