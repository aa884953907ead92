-- What keeps connection strings and rows' values from leaving by a side door, and an owner from being dropped.
--
-- A FOR ALL TABLES publication takes every permanent table, ours too. So a connection string is stored encrypted, and
-- the key is in a materialized view, which no publication takes and which pg_upgrade and clones carry along.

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
