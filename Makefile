# PG_CONFIG chooses the server, as in: make install PG_CONFIG=/usr/lib/postgresql/16/bin/pg_config
# EXAMPLE has make install take an extension from examples/, as in: make install EXAMPLE=json_feed
export PG_CONFIG DESTDIR EXAMPLE

.PHONY: demo test test-all test-old-providers install package bench soak lint fuzz test-assertions setup

demo soak: setup
	@scripts/$@

install package:
	@scripts/setup --build && scripts/$@

test: setup
	@scripts/test $(ARGS)

test-all:
	@for major in 14 15 16 17 18; do \
		config=$$(scripts/find-postgres $$major) && $(MAKE) test PG_CONFIG=$$config || exit 1; \
	done
	@$(MAKE) test-old-providers

test-old-providers:
	@for major in 10 11 12 13; do \
		old=$$(scripts/find-postgres $$major) && config=$${PG_CONFIG:-$$(scripts/find-postgres 18)} && \
		INFLOW_OLD_PG_CONFIG=$$old $(MAKE) test PG_CONFIG=$$config ARGS='-n 2 tests -m any_provider' || exit 1; \
	done

bench:
	@PG_CONFIG=$${PG_CONFIG:-$$(scripts/find-postgres 18)} && scripts/setup && scripts/bench $(ARGS)

lint: setup
	@scripts/lint

fuzz: setup
	@scripts/fuzz $(ARGS)

test-assertions:
	@config=$$(scripts/build-with-assertions) && $(MAKE) test PG_CONFIG=$$config

setup:
	@scripts/setup
