apiVersion: 1
providers:
  - name: Bidsight
    type: file
    options:
      path: /etc/grafana/dashboards
