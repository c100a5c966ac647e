global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: fuseline
    authorization:
      credentials_file: /run/secrets/fuseline_api_key
    static_configs:
      - targets: [fuseline:8000]
