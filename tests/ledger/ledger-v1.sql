-- A ledger as schema version 1 wrote it. Every later release must read it, so never edit it.
PRAGMA application_id = 2003192903;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE alerts (
            id TEXT PRIMARY KEY, time_s REAL NOT NULL, last_s REAL NOT NULL, resolved_s REAL,
            kind TEXT NOT NULL, workspace TEXT NOT NULL, model TEXT NOT NULL,
            cause TEXT, path TEXT, pattern TEXT, symptom TEXT NOT NULL, fix TEXT NOT NULL
        );
CREATE TABLE exchanges (
            id INTEGER PRIMARY KEY AUTOINCREMENT, uid INTEGER NOT NULL,
            source TEXT NOT NULL, provider TEXT NOT NULL, model TEXT NOT NULL,
            workspace TEXT NOT NULL, conversation TEXT NOT NULL,
            start_s REAL NOT NULL, first_token_s REAL, status INTEGER, stop_reason TEXT,
            markers INTEGER, rejection TEXT, ping INTEGER NOT NULL, ping_saved_usd REAL NOT NULL,
            billed INTEGER NOT NULL,
            uncached_tokens INTEGER NOT NULL, read_tokens INTEGER NOT NULL,
            short_write_tokens INTEGER NOT NULL, long_write_tokens INTEGER NOT NULL,
            output_tokens INTEGER NOT NULL,
            predicted TEXT, estimated INTEGER NOT NULL,
            input_usd REAL, output_usd REAL, no_cache_input_usd REAL, break_even_tokens REAL,
            finding TEXT, cause TEXT, place TEXT, path TEXT, char_offset INTEGER, pattern TEXT,
            lost_tokens INTEGER, lost_usd REAL, fix TEXT,
            text_before TEXT, text_after TEXT, outline TEXT
        );
INSERT INTO "exchanges" VALUES(1,1811649495517573578,'proxy','anthropic','claude-sonnet-4-5','acme','c1',1800000000.0,1800000000.5,200,'end_turn',1,'Found 5.',1,0.25,1,10,0,2000,0,100,'[10,0,2000,0,0]',1,0.00753,0.0015,0.00603,5.5555555555555554293e+02,'478d3e7c7b09','system_changed','system.0.text','system.0.text',14,'timestamp',2000,0.0069,'Move it below the last marker.','at 10:15','at 10:16 ✓','[["system.0","system","text",1,2000,300,true,false,true,true]]');
CREATE TABLE findings (
            step_s INTEGER, bucket INTEGER, finding TEXT, workspace TEXT, model TEXT,
            requests, lost_tokens, priced_requests, lost_usd, last_s, last_id,
            PRIMARY KEY (step_s, bucket, finding, workspace, model)
        ) WITHOUT ROWID;
CREATE TABLE totals (
            step_s INTEGER, bucket INTEGER, workspace TEXT, model TEXT,
            requests, unpriced_requests, misses,
            uncached_tokens, read_tokens, written_tokens, output_tokens, lost_tokens,
            cost_usd, uncached_cost_usd, lost_usd, priced_written_tokens, break_even_tokens,
            timed_hits, hit_wait_s, timed_misses, miss_wait_s,
            pings, missed_pings, ping_cost_usd, ping_saved_usd,
            PRIMARY KEY (step_s, bucket, workspace, model)
        ) WITHOUT ROWID;
INSERT INTO "totals" VALUES(60,30000000,'acme','claude-sonnet-4-5',0.0,0.0,0.0,0.0,0.0,0.0,0.0,0.0,0.00903,0.0,0.0,0.0,0.0,0.0,0.0,0.0,0.0,1.0,1.0,0.00903,0.25);
INSERT INTO "totals" VALUES(1800,1000000,'acme','claude-sonnet-4-5',0.0,0.0,0.0,0.0,0.0,0.0,0.0,0.0,0.00903,0.0,0.0,0.0,0.0,0.0,0.0,0.0,0.0,1.0,1.0,0.00903,0.25);
INSERT INTO "totals" VALUES(10800,166666,'acme','claude-sonnet-4-5',0.0,0.0,0.0,0.0,0.0,0.0,0.0,0.0,0.00903,0.0,0.0,0.0,0.0,0.0,0.0,0.0,0.0,1.0,1.0,0.00903,0.25);
CREATE UNIQUE INDEX exchanges_by_time ON exchanges (start_s, uid);
CREATE INDEX exchanges_by_workspace ON exchanges (workspace, start_s, model);
CREATE INDEX exchanges_by_model ON exchanges (model, start_s);
CREATE INDEX exchanges_by_finding ON exchanges (finding, start_s, workspace, model)
            WHERE finding IS NOT NULL;
CREATE INDEX alerts_by_time ON alerts (last_s);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('exchanges',1);
COMMIT;
