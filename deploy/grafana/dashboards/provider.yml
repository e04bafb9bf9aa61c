apiVersion: 1

providers:
  - name: burstgate
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
