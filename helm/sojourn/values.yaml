# docs/kubernetes.md leads from the build of the image to the whole cluster.

image:
  # The name that `make image` gives it. No registry holds it: push it to yours, and name that here.
  repository: localhost/sojourn
  # Unset, it is the chart's appVersion.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  # Such as [{name: my-registry}].
  pullSecrets: []

# Each key that ends in Secret refers to one that you made, as in {name: grafana-cloud, key: token}. It may rotate.
pyroscope:
  # Such as http://pyroscope.monitoring:4040.
  url: ""
  tenant: ""
  username: ""
  passwordSecret: {}
  bearerTokenSecret: {}
  # Lines of `Name: value`.
  headersSecret: {}
  caSecret: {}
  certSecret: {}
  keySecret: {}

otlp:
  # Such as http://collector.monitoring:4318.
  endpoint: ""
  # Or grpc.
  protocol: http/protobuf
  tenant: ""
  username: ""
  passwordSecret: {}
  bearerTokenSecret: {}
  headersSecret: {}
  caSecret: {}
  certSecret: {}
  keySecret: {}

http:
  port: 9464
  # Without it, profiles are served only through `kubectl port-forward`.
  tokenSecret: {}

# Which pods are profiled. By default it is all, except those with the annotation sojourn/profile: "false".
selection:
  namespaces: []
  excludeNamespaces: []
  # As for `kubectl --selector`.
  podSelector: ""
  # With opt_in, a pod needs the annotation sojourn/profile: "true". Or ignore.
  consent: opt_out
  # The kubelet, the kernel's threads and all else outside a pod.
  hostProcesses: true

# Any of the agent's settings, as `sojourn config example` prints them, such as {labels: {cluster: prod}}.
config: {}

# More variables for the agent's container.
env: []

# Each node keeps its queues, its recent windows and its pods' names here, in a folder named after the release.
hostFolder: /var/lib/sojourn-kubernetes

resources:
  requests:
    cpu: 20m
    memory: 128Mi
  # There is none for the CPU: the agent keeps its own budget, and loses samples while it is throttled.
  limits:
    memory: 128Mi

security:
  # The agent starts with SYS_ADMIN, and gives it up once its perf events are open. Debian's and Ubuntu's kernels and
  # CRI-O's seccomp profile refuse those without it.
  sysAdminAtStart: true
  # The agent keeps these. Probes need SYS_ADMIN.
  extraCapabilities: []
  seccompProfile:
    type: RuntimeDefault
  # A runtime's own profile lets no container read the processes of the host or of a privileged pod.
  appArmorProfile:
    type: Unconfined
  # The type of other containers may use neither BPF nor perf events.
  seLinuxOptions:
    type: spc_t

# For a canary, name a label that only one node has.
nodeSelector: {}
# Fargate and virtual nodes are always left out, as no DaemonSet can run there.
affinity: {}
tolerations:
  - operator: Exists
# A PriorityClass of yours. Unset, the chart makes one of this value, so that a full node makes room by evicting a pod
# of lower priority. With 0 it makes none, and a full node goes without an agent.
priorityClassName: ""
priority: 1000
podLabels: {}
podAnnotations: {}

rollout:
  # How many nodes at a time, as a number or as in 10%. With auto, a tenth of them, besides those that aren't ready.
  maxUnavailable: auto
  # How long a new agent must be ready before the next node follows.
  minReadySeconds: 15

serviceAccount:
  # An account of yours that may list and watch all pods. With it, the chart makes nothing outside its
  # namespace, and no account or role.
  existing: ""

# These two need the Prometheus Operator. Give them the labels that your Prometheus selects.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
  # For config.http.tls, as a PodMonitor's own, such as {serverName: sojourn, ca: {secret: {name: tls, key: ca.crt}}}.
  tlsConfig: {}
alerts:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

networkPolicy:
  enabled: false
  # Who may reach the port, as a NetworkPolicy's peers. With none, no pod may.
  from: []
  # If there are any, they must allow the API server, DNS and the backends.
  egress: []
