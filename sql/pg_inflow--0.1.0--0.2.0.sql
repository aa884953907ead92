-- Updates a database from version 0.1.0.
--
-- Users may have granted our functions, and built views over our views. So no view is dropped here, and a function
-- that must be made anew gets the grants that it had.

\echo Use "ALTER EXTENSION pg_inflow UPDATE" to load this file. \quit
