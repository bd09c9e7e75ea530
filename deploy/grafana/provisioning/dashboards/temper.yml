apiVersion: 1
providers:
  - name: Temper
    folder: Temper
    type: file
    options:
      path: /etc/grafana/dashboards
