global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: gateway
    static_configs:
      - targets: ["gateway:8000"]

  # By DNS, so that an engine whose profile is off is no target, rather than one that is down.
  - job_name: engine
    dns_sd_configs:
      - { names: [engine, engine-2, vllm], type: A, port: 8000 }
    relabel_configs:
      - { source_labels: [__meta_dns_name], target_label: instance }
