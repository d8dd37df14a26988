# promtool test rules service/monitoring/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
group_eval_order: [bidsight-ratios, bidsight-scoring, bidsight-model, bidsight-learning]

tests:
  - name: a healthy service fires nothing, though a feature is often missing and notices repeat
    interval: 1m
    input_series:
      - {series: 'up{job="bidsight"}', values: 1x60}
      - {series: 'up{job="other"}', values: 0x60}
      - {series: 'bidsight_scored_rows_total{job="bidsight"}', values: 0+1000x60}
      - {series: 'bidsight_request_duration_seconds_count{job="bidsight", route="score"}', values: 0+1000x60}
      - {series: 'bidsight_request_duration_seconds_bucket{job="bidsight", route="score", le="0.001"}', values: 0+999x60}
      - {series: 'bidsight_request_duration_seconds_bucket{job="bidsight", route="score", le="+Inf"}', values: 0+1000x60}
      - {series: 'bidsight_request_errors_total{job="bidsight", route="score", status="400"}', values: 0+1x60}
      - {series: 'bidsight_request_errors_total{job="bidsight", route="events", status="400"}', values: 0x60}
      - {series: 'bidsight_worker_starts_total{job="bidsight"}', values: 2x49 8x10}
      - {series: 'bidsight_workers{job="bidsight"}', values: 2x49 8x10}
      - {series: 'bidsight_unknown_features_total{job="bidsight", feature="age", kind="missing"}', values: 0+600x60}
      - {series: 'bidsight_unknown_features_total{job="bidsight", feature="site", kind="unseen"}', values: 0+50x60}
      - {series: 'bidsight_support_bucket{job="bidsight", le="0.01"}', values: 0+50x60}
      - {series: 'bidsight_support_count{job="bidsight"}', values: 0+1000x60}
      - {series: 'bidsight_recent_outcomes_observed{job="bidsight"}', values: 2x60}
      - {series: 'bidsight_recent_outcomes_expected{job="bidsight"}', values: 6x60}
      - {series: 'bidsight_recent_wins_observed{job="bidsight"}', values: 310x60}
      - {series: 'bidsight_recent_wins_expected{job="bidsight"}', values: 300x60}
      - {series: 'bidsight_bundle_refused{job="bidsight"}', values: 0x60}
      - {series: 'bidsight_model_age_seconds{job="bidsight"}', values: 86400+60x60}
      - {series: 'bidsight_redis_up{job="bidsight"}', values: 1x60}
      - {series: 'bidsight_learner_up{job="bidsight"}', values: 1x60}
      - {series: 'bidsight_learner_lag_seconds{job="bidsight"}', values: 1x60}
      - {series: 'bidsight_online_frozen{job="bidsight", correction="outcome"}', values: 0x60}
      - {series: 'bidsight_join_received_total{job="bidsight", type="decision"}', values: 0+1000x60}
      - {series: 'bidsight_join_received_total{job="bidsight", type="win"}', values: 0+300x60}
      - {series: 'bidsight_join_received_total{job="bidsight", type="outcome"}', values: 0+20x60}
      - {series: 'bidsight_events_discarded_total{job="bidsight", reason="duplicate"}', values: 0+300x60}
      - {series: 'bidsight_events_discarded_total{job="bidsight", reason="late_outcome"}', values: 0+1x60}
      - {series: 'bidsight_learning_memory_ratio{job="bidsight"}', values: 0.3x60}
      - {series: 'bidsight_decisions_dropped_total{job="bidsight", reason="buffer_full"}', values: 0x60}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 60m, exp_samples: []}

  - name: a replica goes down
    interval: 1m
    input_series:
      - {series: 'up{job="bidsight", instance="a"}', values: 1 1 0x5}
      - {series: 'up{job="bidsight", instance="b"}', values: 1x7}
    alert_rule_test:
      - {alertname: BidsightDown, eval_time: 2m, exp_alerts: []}
      - alertname: BidsightDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: bidsight, instance: a}
            exp_annotations: {summary: "a does not answer."}

  - name: traffic stops
    interval: 1m
    input_series:
      - {series: 'bidsight_scored_rows_total{job="bidsight"}', values: 0+100x5 500x15}
    alert_rule_test:
      - {alertname: BidsightNoTraffic, eval_time: 5m, exp_alerts: []}
      - alertname: BidsightNoTraffic
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: bidsight}
            exp_annotations: {summary: "Nothing is being scored."}

  - name: requests fail, on one route from the very first
    interval: 1m
    input_series:
      - {series: 'bidsight_request_errors_total{job="bidsight", route="score", status="503"}', values: 0+10x15}
      - {series: 'bidsight_request_duration_seconds_count{job="bidsight", route="score"}', values: 0+90x15}
      - {series: 'bidsight_request_errors_total{job="bidsight", route="notice", status="403"}', values: 0+10x15}
    alert_rule_test:
      - alertname: BidsightScoringErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: bidsight, route: score}
            exp_annotations: {summary: "10% of score requests fail."}
      - alertname: BidsightEventsRefused
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: bidsight, route: notice}
            exp_annotations: {summary: "100% of notice requests fail."}

  - name: scoring is slow
    interval: 1m
    input_series:
      - {series: 'bidsight_request_duration_seconds_bucket{job="bidsight", instance="a", route="score", le="0.01"}', values: 0+98x15}
      - {series: 'bidsight_request_duration_seconds_bucket{job="bidsight", instance="a", route="score", le="0.05"}', values: 0+100x15}
      - {series: 'bidsight_request_duration_seconds_bucket{job="bidsight", instance="a", route="score", le="+Inf"}', values: 0+100x15}
    alert_rule_test:
      - alertname: BidsightSlowScoring
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: bidsight, instance: a}
            exp_annotations: {summary: "The p99 of a is 30ms."}

  - name: workers keep dying
    interval: 1m
    input_series:
      - {series: 'bidsight_worker_starts_total{job="bidsight", instance="a"}', values: 2x15 3+1x4}
      - {series: 'bidsight_workers{job="bidsight", instance="a"}', values: 2x20}
    alert_rule_test:
      - {alertname: BidsightWorkersDying, eval_time: 17m, exp_alerts: []}
      - alertname: BidsightWorkersDying
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, job: bidsight, instance: a}
            exp_annotations: {summary: "3 workers of a died in 15 minutes."}

  - name: one feature changes its spelling, one is never sent, and one goes missing
    interval: 1m
    input_series:
      - {series: 'bidsight_scored_rows_total{job="bidsight"}', values: 0+100x80}
      - {series: 'bidsight_unknown_features_total{job="bidsight", feature="site", kind="unseen"}', values: 0+40x80}
      - {series: 'bidsight_unknown_features_total{job="bidsight", feature="hour", kind="missing"}', values: 0+100x80}
      - {series: 'bidsight_unknown_features_total{job="bidsight", feature="city", kind="missing"}', values: 0x60 50+50x19}
    alert_rule_test:
      - alertname: BidsightUnknownFeatures
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: critical, job: bidsight, feature: site, kind: unseen}
            exp_annotations: {summary: "site is unseen in 40% of rows."}
          - exp_labels: {severity: critical, job: bidsight, feature: hour, kind: missing}
            exp_annotations: {summary: "hour is missing in 100% of rows."}
          - exp_labels: {severity: critical, job: bidsight, feature: city, kind: missing}
            exp_annotations: {summary: "city is missing in 50% of rows."}

  - name: traffic is unlike the wins of the log
    interval: 1m
    input_series:
      - {series: 'bidsight_support_bucket{job="bidsight", le="0.01"}', values: 0+50x40}
      - {series: 'bidsight_support_count{job="bidsight"}', values: 0+100x40}
    alert_rule_test:
      - alertname: BidsightLowSupport
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: bidsight}
            exp_annotations: {summary: "50% of rows are of a kind that the log hardly won."}

  - name: the model expects too many outcomes and too few wins
    interval: 1m
    input_series:
      - {series: 'bidsight_recent_outcomes_observed{job="bidsight"}', values: 45x30}
      - {series: 'bidsight_recent_outcomes_expected{job="bidsight"}', values: 90x30}
      - {series: 'bidsight_recent_wins_observed{job="bidsight"}', values: 600x30}
      - {series: 'bidsight_recent_wins_expected{job="bidsight"}', values: 300x30}
    alert_rule_test:
      - alertname: BidsightOutcomesMispredicted
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: bidsight}
            exp_annotations: {summary: "Outcomes are 50% of what the model expects."}
      - alertname: BidsightWinsMispredicted
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: bidsight}
            exp_annotations: {summary: "Wins are 200% of what the model expects."}

  - name: a large correction lasts
    interval: 1m
    input_series:
      - {series: 'bidsight_online_largest_outcome_shift{job="bidsight"}', values: 0.1x360}
      - {series: 'bidsight_online_largest_price_shift{job="bidsight"}', values: 0.5x360}
    alert_rule_test:
      - {alertname: BidsightLargeCorrection, eval_time: 5h, exp_alerts: []}
      - alertname: BidsightLargeCorrection
        eval_time: 6h
        exp_alerts:
          - exp_labels: {severity: warning, job: bidsight}
            exp_annotations: {summary: "The market has moved far from the training log."}

  - name: a new bundle is refused while the old one ages
    interval: 1m
    input_series:
      - {series: 'bidsight_bundle_refused{job="bidsight", instance="a"}', values: 1x10}
      - {series: 'bidsight_model_age_seconds{job="bidsight", instance="a"}', values: 604500+60x10}
    alert_rule_test:
      - alertname: BidsightBundleRefused
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: bidsight, instance: a}
            exp_annotations: {summary: "a refused a new bundle, and serves the old one."}
      - {alertname: BidsightModelStale, eval_time: 4m, exp_alerts: []}
      - alertname: BidsightModelStale
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: bidsight}
            exp_annotations: {summary: "The model is over a week old."}

  - name: Redis goes down, which is not blamed on the learner
    interval: 1m
    input_series:
      - {series: 'bidsight_redis_up{job="bidsight", instance="a"}', values: 0x10}
      - {series: 'bidsight_learner_up{job="bidsight", instance="a"}', values: 0x10}
      - {series: 'bidsight_learner_lag_seconds{job="bidsight", instance="a"}', values: 90x10}
    alert_rule_test:
      - alertname: BidsightRedisDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: bidsight, instance: a}
            exp_annotations: {summary: "a can't reach Redis."}
      - {alertname: BidsightLearnerDown, eval_time: 10m, exp_alerts: []}
      - {alertname: BidsightLearnerBehind, eval_time: 10m, exp_alerts: []}

  - name: the learner falls behind, and then dies
    interval: 1m
    input_series:
      - {series: 'bidsight_redis_up{job="bidsight"}', values: 1x15}
      - {series: 'bidsight_learner_up{job="bidsight"}', values: 1x10 0x4}
      - {series: 'bidsight_learner_lag_seconds{job="bidsight"}', values: 90x15}
    alert_rule_test:
      - alertname: BidsightLearnerBehind
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: bidsight}
            exp_annotations: {summary: "The learner is 1m 30s behind."}
      - alertname: BidsightLearnerDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: bidsight}
            exp_annotations: {summary: "No learner is active for the model that is served."}

  - name: win notices stop, and two replicas report it once
    interval: 1m
    input_series:
      - {series: 'bidsight_online_frozen{job="bidsight", instance="a", correction="price"}', values: 1x40}
      - {series: 'bidsight_online_frozen{job="bidsight", instance="b", correction="price"}', values: 1x40}
      - {series: 'bidsight_join_received_total{job="bidsight", type="decision"}', values: 0+100x40}
      - {series: 'bidsight_join_received_total{job="bidsight", type="win"}', values: 7x40}
    alert_rule_test:
      - alertname: BidsightLearningFrozen
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: bidsight, correction: price}
            exp_annotations: {summary: "A broken feed has frozen the price correction."}
      - alertname: BidsightNoWins
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: bidsight}
            exp_annotations: {summary: "Requests are scored, but no win is reported."}

  - name: ids do not match, and outcomes come late
    interval: 1m
    input_series:
      - {series: 'bidsight_join_received_total{job="bidsight", type="win"}', values: 0+1000x20}
      - {series: 'bidsight_join_received_total{job="bidsight", type="outcome"}', values: 0+10x20}
      - {series: 'bidsight_events_discarded_total{job="bidsight", reason="unknown_id"}', values: 0+200x20}
      - {series: 'bidsight_events_discarded_total{job="bidsight", reason="late_outcome"}', values: 0+3x20}
    alert_rule_test:
      - alertname: BidsightEventsDiscarded
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: bidsight, reason: unknown_id}
            exp_annotations: {summary: "Many events are discarded as unknown_id."}
          - exp_labels: {severity: warning, job: bidsight, reason: late_outcome}
            exp_annotations: {summary: "Many events are discarded as late_outcome."}

  - name: learning runs out of memory
    interval: 1m
    input_series:
      - {series: 'bidsight_learning_memory_ratio{job="bidsight"}', values: 0.8x10}
      - {series: 'bidsight_decisions_dropped_total{job="bidsight", reason="memory_limit"}', values: 0+100x10}
    alert_rule_test:
      - alertname: BidsightLearningMemoryHigh
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: bidsight}
            exp_annotations: {summary: "Learning uses 80% of its memory."}
      - alertname: BidsightDecisionsDropped
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: bidsight, reason: memory_limit}
            exp_annotations: {summary: "Decisions don't reach Redis: memory_limit."}
