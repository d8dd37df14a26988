# docs/operations.md gives each alert's remedy.
# Every replica reports the same learning figures, so those are joined with max, never sum.
groups:
  - name: bidsight-ratios
    rules:
      - record: job:bidsight_scored_rows:rate5m
        expr: sum by (job) (rate(bidsight_scored_rows_total[5m]))
      - record: job_route:bidsight_request_errors:rate5m
        expr: sum by (job, route) (rate(bidsight_request_errors_total[5m]))
      # A route has no durations until its first success.
      - record: job_route:bidsight_request_errors:ratio5m
        expr: |
          job_route:bidsight_request_errors:rate5m / (
            job_route:bidsight_request_errors:rate5m
              + sum by (job, route) (rate(bidsight_request_duration_seconds_count[5m]))
            or job_route:bidsight_request_errors:rate5m
          )
      - record: job_feature_kind:bidsight_unknown_features:ratio5m
        expr: |
          sum by (job, feature, kind) (rate(bidsight_unknown_features_total[5m]))
            / on (job) group_left () (job:bidsight_scored_rows:rate5m > 0)
      - record: job_type:bidsight_join_received:rate5m
        expr: max by (job, type) (rate(bidsight_join_received_total[5m]))
      - record: job:bidsight_outcomes_observed:per_expected
        expr: max by (job) (bidsight_recent_outcomes_observed / (bidsight_recent_outcomes_expected > 50))
      - record: job:bidsight_wins_observed:per_expected
        expr: max by (job) (bidsight_recent_wins_observed / (bidsight_recent_wins_expected > 50))

  - name: bidsight-scoring
    rules:
      - alert: BidsightDown
        expr: up{job=~"bidsight.*"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
      - alert: BidsightNoTraffic
        expr: job:bidsight_scored_rows:rate5m == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Nothing is being scored.
      - alert: BidsightScoringErrors
        expr: job_route:bidsight_request_errors:ratio5m{route=~"score|openrtb|infer"} > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.route }} requests fail."
      - alert: BidsightSlowScoring
        expr: |
          histogram_quantile(0.99, sum by (job, instance, le) (
            rate(bidsight_request_duration_seconds_bucket{route=~"score|openrtb|infer"}[5m])
          )) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The p99 of {{ $labels.instance }} is {{ $value | humanizeDuration }}."
      - alert: BidsightWorkersDying
        expr: |
          bidsight_worker_starts_total - bidsight_workers
            - (bidsight_worker_starts_total offset 15m - bidsight_workers offset 15m) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} workers of {{ $labels.instance }} died in 15 minutes."

  - name: bidsight-model
    rules:
      - alert: BidsightUnknownFeatures
        expr: |
          job_feature_kind:bidsight_unknown_features:ratio5m{kind="unseen"} > 0.25
          or job_feature_kind:bidsight_unknown_features:ratio5m > 0.999
          or job_feature_kind:bidsight_unknown_features:ratio5m
            > 0.25 + avg_over_time(job_feature_kind:bidsight_unknown_features:ratio5m[1d])
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.feature }} is {{ $labels.kind }} in {{ $value | humanizePercentage }} of rows.
      - alert: BidsightLowSupport
        expr: |
          sum by (job) (rate(bidsight_support_bucket{le="0.01"}[5m]))
            / sum by (job) (rate(bidsight_support_count[5m])) > 0.25
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of rows are of a kind that the log hardly won."
      - alert: BidsightOutcomesMispredicted
        expr: |
          avg_over_time(job:bidsight_outcomes_observed:per_expected[30m]) < 0.75
          or avg_over_time(job:bidsight_outcomes_observed:per_expected[30m]) > 1.33
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "Outcomes are {{ $value | humanizePercentage }} of what the model expects."
      - alert: BidsightWinsMispredicted
        expr: |
          avg_over_time(job:bidsight_wins_observed:per_expected[30m]) < 0.75
          or avg_over_time(job:bidsight_wins_observed:per_expected[30m]) > 1.33
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Wins are {{ $value | humanizePercentage }} of what the model expects."
      - alert: BidsightLargeCorrection
        expr: |
          max by (job) (bidsight_online_largest_outcome_shift) > 0.7
          or max by (job) (bidsight_online_largest_price_shift) > 0.4
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: The market has moved far from the training log.
      - alert: BidsightBundleRefused
        expr: bidsight_bundle_refused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused a new bundle, and serves the old one."
      - alert: BidsightModelStale
        expr: max by (job) (bidsight_model_age_seconds) > 7 * 86400
        labels: {severity: warning}
        annotations:
          summary: The model is over a week old.

  - name: bidsight-learning
    rules:
      - alert: BidsightRedisDown
        expr: bidsight_redis_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} can't reach Redis."
      - alert: BidsightLearnerDown
        expr: max by (job) (bidsight_learner_up == 0 and bidsight_redis_up == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No learner is active for the model that is served.
      - alert: BidsightLearnerBehind
        expr: max by (job) (bidsight_learner_lag_seconds and bidsight_learner_up == 1) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The learner is {{ $value | humanizeDuration }} behind."
      - alert: BidsightLearningFrozen
        expr: max by (job, correction) (bidsight_online_frozen) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A broken feed has frozen the {{ $labels.correction }} correction."
      - alert: BidsightNoWins
        expr: |
          max by (job) (job_type:bidsight_join_received:rate5m{type="win"}) == 0
          and on (job) job_type:bidsight_join_received:rate5m{type="decision"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Requests are scored, but no win is reported.
      - alert: BidsightEventsRefused
        expr: job_route:bidsight_request_errors:ratio5m{route=~"events|notice"} > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.route }} requests fail."
      # Outcomes are few, so lost ones are measured against outcomes alone.
      - alert: BidsightEventsDiscarded
        expr: |
          max by (job, reason) (rate(bidsight_events_discarded_total{reason!~"duplicate|not_outbid"}[5m]))
            / on (job) group_left () sum by (job) (job_type:bidsight_join_received:rate5m{type!="decision"})
            > 0.05
          or max by (job, reason) (rate(bidsight_events_discarded_total{reason=~"late_outcome|outcome_without_win"}[5m]))
            / on (job) group_left () job_type:bidsight_join_received:rate5m{type="outcome"}
            > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Many events are discarded as {{ $labels.reason }}."
      - alert: BidsightLearningMemoryHigh
        expr: max by (job) (bidsight_learning_memory_ratio) > 0.6
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Learning uses {{ $value | humanizePercentage }} of its memory."
      - alert: BidsightDecisionsDropped
        expr: sum by (job, reason) (rate(bidsight_decisions_dropped_total[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Decisions don't reach Redis: {{ $labels.reason }}."
