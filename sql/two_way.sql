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
