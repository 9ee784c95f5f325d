{{- $secrets := include "sojourn.secrets" . | fromYaml }}
{{- $hasAppArmorField := semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
{{- $annotations := dict "checksum/config" (include "sojourn.config" . | sha256sum) }}
{{- with and (not $hasAppArmorField) .Values.security.appArmorProfile }}
  {{- $names := dict "Unconfined" "unconfined" "RuntimeDefault" "runtime/default" "Localhost" (print "localhost/" .localhostProfile) }}
  {{- $_ := set $annotations "container.apparmor.security.beta.kubernetes.io/agent" (get $names .type) }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
{{ include "sojourn.metadata" (list . "" nil) }}
spec:
  selector:
    matchLabels: {{- include "sojourn.selector" . | nindent 6 }}
  minReadySeconds: {{ int .Values.rollout.minReadySeconds }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ include "sojourn.maxUnavailable" . | trim }}
      # Two agents can't share the node's data folder, so the old one stops first.
      maxSurge: 0
  template:
    metadata:
      labels: {{- merge (include "sojourn.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations: {{- merge $annotations (.Values.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ .Values.serviceAccount.existing | default (include "sojourn.name" .) }}
      automountServiceAccountToken: true
      hostPID: true
      enableServiceLinks: false
      {{- $nodes := dict "kubernetes.io/os" "linux" }}
      nodeSelector: {{- merge $nodes (.Values.nodeSelector | default dict) | toYaml | nindent 8 }}
      affinity: {{- include "sojourn.affinity" . | trim | nindent 8 }}
      {{- with .Values.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.priorityClassName | default (include "sojourn.priorityClass" .) }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: agent
          {{- with .Values.image }}
          image: "{{ .repository }}:{{ .tag | default $.Chart.AppVersion | toJson | trimAll "\"" }}{{ with .digest }}@{{ . }}{{ end }}"
          imagePullPolicy: {{ .pullPolicy }}
          {{- end }}
          env:
            - name: SOJOURN_CONFIG
              value: /etc/sojourn/sojourn.yaml
            - name: SOJOURN_KUBERNETES_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: {{ int .Values.http.port }}
          {{- $scheme := include "sojourn.scheme" . | upper }}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 30
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            # Kubernetes gives added capabilities to root alone.
            runAsUser: 0
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add:
                - BPF # Loads the programs that time waits and system calls.
                - PERFMON # Samples every CPU, and attaches those programs.
                - SYS_PTRACE # Reads other containers' mappings, files and stacks.
                - DAC_READ_SEARCH # Reads other users' environment variables and private files.
                - SYSLOG # Reads the kernel's addresses, to symbolize kernel frames.
                - CHECKPOINT_RESTORE # Opens libraries that were deleted.
                {{- if include "sojourn.dropsSysAdmin" . }}
                # The agent drops this capability once its perf events are open.
                - SYS_ADMIN
                {{- end }}
                {{- range .Values.security.extraCapabilities }}
                - {{ trimPrefix "CAP_" . }}
                {{- end }}
            {{- range $key, $value := omit .Values.security "sysAdminAtStart" "extraCapabilities" (ternary "" "appArmorProfile" $hasAppArmorField) }}
            {{- with $value }}
            {{ $key }}: {{- toYaml . | nindent 14 }}
            {{- end }}
            {{- end }}
          volumeMounts:
            # A subPath never changes, so a new config reaches each node at the rollout's pace and not at once.
            - {name: config, mountPath: /etc/sojourn/sojourn.yaml, subPath: sojourn.yaml, readOnly: true}
            - {name: data, mountPath: /var/lib/sojourn}
            - {name: tmp, mountPath: /tmp}
            {{- if $secrets }}
            - {name: secrets, mountPath: /etc/sojourn/secrets, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "sojourn.name" . }}
        - name: data
          hostPath:
            path: {{ print (clean .Values.hostFolder) "/" (include "sojourn.globalName" .) | quote }}
            type: DirectoryOrCreate
        # For `sojourn record`.
        - name: tmp
          emptyDir: {}
        {{- with $secrets }}
        - name: secrets
          projected:
            defaultMode: 256
            sources:
              {{- range $path, $secret := . }}
              - secret:
                  name: {{ $secret.name | quote }}
                  items: [{key: {{ $secret.key | quote }}, path: {{ $path }}}]
              {{- end }}
        {{- end }}
