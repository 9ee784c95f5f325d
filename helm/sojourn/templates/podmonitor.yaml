{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "sojourn.metadata" (list . "" .Values.podMonitor.labels) }}
spec:
  selector:
    matchLabels: {{- include "sojourn.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      scheme: {{ include "sojourn.scheme" . }}
      interval: {{ .Values.podMonitor.interval }}
      {{- with .Values.podMonitor.tlsConfig }}
      tlsConfig: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if dig "http" "token_for_metrics" false (.Values.config | default dict) }}
      authorization:
        credentials: {{- toYaml .Values.http.tokenSecret | nindent 10 }}
      {{- end }}
      relabelings:
        # So that a node's series go on when its agent is replaced.
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        - {action: labeldrop, regex: pod|container|namespace}
{{- end }}
