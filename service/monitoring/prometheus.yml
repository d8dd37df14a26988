global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  # One job for each model, with a name that begins with "bidsight", and one target for each replica.
  - job_name: bidsight
    static_configs:
      - targets: ["service:8000"]
