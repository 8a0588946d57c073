global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: fp8serve
    static_configs:
      - targets: ["fp8serve:8002"]
