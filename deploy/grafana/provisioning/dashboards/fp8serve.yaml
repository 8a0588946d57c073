apiVersion: 1
providers:
  - name: fp8serve
    type: file
    options:
      path: /etc/grafana/dashboards
