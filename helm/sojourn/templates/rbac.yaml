{{- if not .Values.serviceAccount.existing }}
apiVersion: v1
kind: ServiceAccount
{{ include "sojourn.metadata" (list . "" nil) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "sojourn.globalName" . }}
  labels: {{- include "sojourn.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  {{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
  # No other of OpenShift's own constraints admits hostPID together with added capabilities.
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "sojourn.globalName" . }}
  labels: {{- include "sojourn.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "sojourn.globalName" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "sojourn.name" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
