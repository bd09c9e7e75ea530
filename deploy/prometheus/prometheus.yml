# The alerts and dashboards rely on these two job names.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: temper-controller
    static_configs:
      - targets: ["controller:7471"]
  - job_name: temper-worker
    static_configs:
      - targets: ["worker:7472"]
