{{- define "sojourn.name" -}}
{{- ternary .Release.Name (print .Release.Name "-sojourn") (contains "sojourn" .Release.Name) | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{/* For what isn't in a namespace. No namespace has a dot, so no two releases share it. */}}
{{- define "sojourn.globalName" -}}
{{ .Release.Namespace }}.{{ .Release.Name }}
{{- end }}

{{- define "sojourn.selector" -}}
app.kubernetes.io/name: sojourn
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "sojourn.labels" -}}
{{ include "sojourn.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the context, a suffix for the name, and more labels. */}}
{{- define "sojourn.metadata" -}}
{{- $top := index . 0 -}}
metadata:
  name: {{ include "sojourn.name" $top }}{{ index . 1 }}
  namespace: {{ $top.Release.Namespace | quote }}
  labels: {{- merge (include "sojourn.labels" $top | fromYaml) (index . 2 | default dict) | toYaml | nindent 4 }}
{{- end }}

{{/* Each secret that is referred to, by the agent's key for its file. */}}
{{- define "sojourn.secrets" -}}
{{- $files := dict "passwordSecret" "password_file" "bearerTokenSecret" "bearer_token_file" "headersSecret" "headers_file"
      "caSecret" "tls.ca_file" "certSecret" "tls.cert_file" "keySecret" "tls.key_file" "tokenSecret" "token_file" }}
{{- $found := dict }}
{{- range $section := list "pyroscope" "otlp" "http" }}
  {{- range $value, $key := $files }}
    {{- with get (get $.Values $section) $value }}{{ $_ := set $found (print $section "." $key) . }}{{ end }}
  {{- end }}
{{- end }}
{{- toYaml $found }}
{{- end }}

{{- define "sojourn.config" -}}
{{- $config := dict "data_dir" "/var/lib/sojourn" "listen" (printf "0.0.0.0:%d" (int .Values.http.port))
      "symbols" (dict "cache_dir" "/var/lib/sojourn/debuginfod") }}
{{- if include "sojourn.dropsSysAdmin" . }}{{ $_ := set $config "capture" (dict "drop_sys_admin" true) }}{{ end }}
{{- with .Values.selection }}
  {{- $_ := set $config "kubernetes" (dict "namespaces" .namespaces "exclude_namespaces" .excludeNamespaces
        "pod_selector" .podSelector "consent" .consent "host_processes" .hostProcesses) }}
{{- end }}
{{- range $section := list "pyroscope" "otlp" }}
  {{- $_ := set $config $section (pick (get $.Values $section) "url" "endpoint" "protocol" "tenant" "username") }}
{{- end }}
{{- range $key, $_ := include "sojourn.secrets" . | fromYaml }}
  {{- $setting := print "/etc/sojourn/secrets/" $key }}
  {{- range splitList "." $key | reverse }}{{ $setting = dict . $setting }}{{ end }}
  {{- $_ := mergeOverwrite $config $setting }}
{{- end }}
{{- mergeOverwrite $config (deepCopy (.Values.config | default dict)) | toYaml }}
{{- end }}

{{- define "sojourn.scheme" -}}
{{- dig "http" "tls" "cert_file" "" (.Values.config | default dict) | empty | ternary "http" "https" }}
{{- end }}

{{/* Not empty if the agent has SYS_ADMIN only while it starts. */}}
{{- define "sojourn.dropsSysAdmin" -}}
{{- $kept := .Values.security.extraCapabilities | default list }}
{{- if and .Values.security.sysAdminAtStart (not (has "SYS_ADMIN" $kept)) (not (has "CAP_SYS_ADMIN" $kept)) }}true{{ end }}
{{- end }}

{{/* The name of the PriorityClass that the chart makes, if it makes one. A class's value can't be changed. */}}
{{- define "sojourn.priorityClass" -}}
{{- if and .Values.priority (not .Values.priorityClassName) (not .Values.serviceAccount.existing) -}}
{{ include "sojourn.globalName" . }}.{{ int .Values.priority }}
{{- end }}
{{- end }}

{{/* The user's affinity, each of whose alternatives also leaves out the nodes that can't run the agent. */}}
{{- define "sojourn.affinity" -}}
{{- $real := list (dict "key" "eks.amazonaws.com/compute-type" "operator" "NotIn" "values" (list "fargate"))
      (dict "key" "type" "operator" "NotIn" "values" (list "virtual-kubelet"))
      (dict "key" "kubernetes.io/arch" "operator" "In" "values" (list "amd64" "arm64")) }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $affinity := deepCopy (.Values.affinity | default dict) }}
{{- $terms := dig "nodeAffinity" $required "nodeSelectorTerms" list $affinity | default (list dict) }}
{{- range $terms }}{{ $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $real) }}{{ end }}
{{- mergeOverwrite $affinity (dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" $terms))) | toYaml }}
{{- end }}

{{/*
A node without a ready agent counts against this limit, so with too low a one a dead node stops every upgrade. Only
`helm install` and `helm upgrade` can see the nodes, and whoever may not make a role may not be allowed to.
*/}}
{{- define "sojourn.maxUnavailable" -}}
{{- if ne (toString .Values.rollout.maxUnavailable) "auto" -}}
  {{ .Values.rollout.maxUnavailable }}
{{- else }}
  {{- $nodes := list }}
  {{- if not .Values.serviceAccount.existing }}{{ $nodes = (lookup "v1" "Node" "" "").items | default list }}{{ end }}
  {{- $ready := 0 }}
  {{- range $nodes }}
    {{- range dig "status" "conditions" list . }}
      {{- if and (eq .type "Ready") (eq .status "True") }}{{ $ready = add1 $ready }}{{ end }}
    {{- end }}
  {{- end }}
  {{- if $nodes }}{{ add (sub (len $nodes) $ready) (div (add $ready 9) 10) }}{{ else }}25%{{ end }}
{{- end }}
{{- end }}
