groups:
  - name: sojourn
    rules:
      - alert: SojournDown
        expr: up{job=~".*sojourn.*"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} can't be scraped."
      - alert: SojournStalled
        expr: increase(sojourn_agent_windows_total[2h]) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} has produced no profiles for two hours. Restart it."
      - alert: SojournSignalDown
        expr: sojourn_agent_signal_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The signal {{ $labels.signal }} is not being captured on {{ $labels.instance }}. Run `sojourn doctor` there."
      - alert: SojournPodsNotWatched
        expr: sojourn_agent_kubernetes_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} can't watch its node's pods. Its log has the cause."
      - alert: SojournExportsStuck
        expr: >-
          rate(sojourn_agent_exports_total{result="retried"}[10m]) > 0
          unless ignoring (result) rate(sojourn_agent_exports_total{result="succeeded"}[10m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Exports to {{ $labels.exporter }} keep failing on {{ $labels.instance }}, and its queue is filling. The agent's log has the cause."
      - alert: SojournLosesExports
        expr: increase(sojourn_agent_exports_total{result=~"dropped|rejected|corrupt"}[15m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} is losing data for {{ $labels.exporter }} ({{ $labels.result }}). Its log has the cause."
      - alert: SojournLosesHeldData
        expr: increase(sojourn_agent_lost_total{cause="unknown_pod"}[15m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} discarded the profiles of a pod that the API server never listed."
      - alert: SojournShedsSignals
        expr: sojourn_agent_shed_level >= 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} is near its memory limit, and has stopped tracing system calls. Raise the limit."
      - alert: SojournConfigRefused
        expr: sojourn_agent_config_ok == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} failed to reload its config, and still runs the previous one. Its log has the cause."
  # Each expression gives an average number of threads or tasks. `sojourn report` on that node names the function.
  - name: sojourn-workloads
    rules:
      - alert: SojournWorkloadContended
        expr: >-
          sum by (instance, k8s_namespace_name, k8s_pod_name, service_name)
          (rate(sojourn_offcpu_seconds_total{reason=~"lock|gil", idle="false"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | printf "%.1f" }} threads of {{ $labels.service_name }} wait for a lock or a pool on {{ $labels.instance }}.'
      - alert: SojournWorkloadContendedTasks
        expr: >-
          sum by (instance, k8s_namespace_name, k8s_pod_name, service_name)
          (rate(sojourn_task_wait_seconds_total{reason="lock", idle="false"}[5m])) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | printf "%.1f" }} goroutines or tasks of {{ $labels.service_name }} wait for a lock on {{ $labels.instance }}.'
      - alert: SojournWorkloadOomKilled
        expr: >-
          sum by (instance, k8s_namespace_name, k8s_pod_name, service_name)
          (increase(sojourn_oom_kills_total[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: 'A process of {{ $labels.service_name }} was OOM-killed on {{ $labels.instance }}.'
      - alert: SojournWorkloadThrottled
        expr: >-
          sum by (instance, k8s_namespace_name, k8s_pod_name, service_name)
          (rate(sojourn_offcpu_seconds_total{reason="throttled"}[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | printf "%.1f" }} threads of {{ $labels.service_name }} are throttled by its CPU limit on {{ $labels.instance }}.'
      - alert: SojournWorkloadQueued
        expr: >-
          sum by (instance, k8s_namespace_name, k8s_pod_name, service_name)
          (rate(sojourn_offcpu_seconds_total{reason="runqueue"}[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | printf "%.1f" }} threads of {{ $labels.service_name }} wait for a CPU on {{ $labels.instance }}.'
