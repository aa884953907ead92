-- What two servers that follow each other must remember of their own writes, once the rows no longer tell.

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
