# Prometheus alert rules for warmfront. They sum each replica's own traffic (origin="local"), so
# scrape every replica.
groups:
  - name: warmfront
    rules:
      - alert: WarmfrontReadsAtZero
        expr: |
          sum by (job, model) (increase(warmfront_tokens_total{origin="local", kind="read"}[10m])) == 0
          and
          sum by (job, model) (increase(warmfront_misses_total{origin="local", cause!~"expired|concurrent_write|below_minimum"}[10m])) >= 5
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model }} reads nothing from the cache although its prompts repeat"

      - alert: WarmfrontReadRatioDropped
        expr: |
          (
            sum by (job, model) (rate(warmfront_tokens_total{origin="local", kind="read"}[6h] offset 15m))
            / sum by (job, model) (rate(warmfront_tokens_total{origin="local", kind!="output"}[6h] offset 15m))
            -
            sum by (job, model) (rate(warmfront_tokens_total{origin="local", kind="read"}[15m]))
            / sum by (job, model) (rate(warmfront_tokens_total{origin="local", kind!="output"}[15m]))
          ) > 0.25
          and
          sum by (job, model) (increase(warmfront_misses_total{origin="local", cause!~"expired|concurrent_write"}[15m])) >= 5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The share of prompt tokens that {{ $labels.model }} reads has fallen by over 25 points"

      - alert: WarmfrontWritesNotPayingOff
        expr: |
          sum by (job, model) (increase(warmfront_tokens_total{origin="local", kind="read"}[1h]))
          < sum by (job, model) (increase(warmfront_break_even_tokens_total{origin="local"}[1h]))
          and
          sum by (job, model) (increase(warmfront_requests_total{origin="local", result=~"write|miss"}[1h])) >= 20
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Caching costs {{ $labels.model }} more than it saves"

      - alert: WarmfrontMarkersDoNothing
        expr: |
          sum by (job, model) (increase(warmfront_misses_total{origin="local", cause=~"below_minimum|no_marker"}[15m]))
          > sum by (job, model) (increase(warmfront_requests_total{origin="local"}[15m])) / 2
          and
          sum by (job, model) (increase(warmfront_requests_total{origin="local"}[15m])) >= 10
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Most requests to {{ $labels.model }} repeat a prefix that no marker caches"

      - alert: WarmfrontLedgerFailing
        expr: warmfront_ledger_up == 0 or increase(warmfront_ledger_dropped_total[10m]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is not recording every exchange"
