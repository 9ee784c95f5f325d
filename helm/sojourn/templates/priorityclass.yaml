{{- with include "sojourn.priorityClass" . }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ . }}
  labels: {{- include "sojourn.labels" $ | nindent 4 }}
value: {{ int $.Values.priority }}
description: Gets Sojourn's agent a place on a full node.
{{- end }}
