# docs/kubernetes.md explains how to build the image and install this chart.

image:
  # The name that `make image` gives the image. It is in no public registry, so push it to yours and set that name here.
  repository: localhost/sojourn
  # The default is the chart's appVersion.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  # Such as [{name: my-registry}].
  pullSecrets: []

# Each key that ends in Secret refers to an existing Kubernetes Secret, as in {name: grafana-cloud, key: token}.
# The agent picks up a rotated Secret without a restart.
pyroscope:
  # Such as http://pyroscope.monitoring:4040.
  url: ""
  tenant: ""
  username: ""
  passwordSecret: {}
  bearerTokenSecret: {}
  # A Secret with extra request headers, as lines of `Name: value`.
  headersSecret: {}
  caSecret: {}
  certSecret: {}
  keySecret: {}

otlp:
  # Such as http://collector.monitoring:4318.
  endpoint: ""
  # http/protobuf or grpc.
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
  # A bearer token for reading profiles from other pods. Without it, only `kubectl port-forward` reaches them.
  tokenSecret: {}

# Which pods are profiled. By default all are, except those with the annotation sojourn/profile: "false".
selection:
  namespaces: []
  excludeNamespaces: []
  # A label selector, as for `kubectl --selector`.
  podSelector: ""
  # opt_out, opt_in (a pod needs the annotation sojourn/profile: "true"), or ignore (the annotation has no effect).
  consent: opt_out
  # Whether to profile processes outside any pod, such as the kubelet and kernel threads.
  hostProcesses: true

# Any of the agent's settings, as `sojourn config example` prints them, such as {labels: {cluster: prod}}.
config: {}

# Extra environment variables for the agent's container.
env: []

# The hostPath for each node's export queues, local history and pod metadata. Each release has a subfolder.
hostFolder: /var/lib/sojourn-kubernetes

resources:
  requests:
    cpu: 20m
    memory: 128Mi
  # There is no CPU limit: the agent limits its own overhead, and would lose samples while throttled.
  limits:
    memory: 128Mi

security:
  # The agent starts with SYS_ADMIN, and drops it once its perf events are open. Debian's and Ubuntu's kernels and
  # CRI-O's seccomp profile refuse perf events without it.
  sysAdminAtStart: true
  # Capabilities to add, which the agent does not drop. Probes need SYS_ADMIN.
  extraCapabilities: []
  seccompProfile:
    type: RuntimeDefault
  # A container runtime's default profile forbids reading the processes of the host or of a privileged pod.
  appArmorProfile:
    type: Unconfined
  # The default type, container_t, may use neither BPF nor perf events.
  seLinuxOptions:
    type: spc_t

# For a canary, name a label that only one node has.
nodeSelector: {}
# Fargate and virtual nodes are always left out, as no DaemonSet can run there.
affinity: {}
tolerations:
  - operator: Exists
# The name of an existing PriorityClass. If unset, the chart creates one with the value `priority`, so that a full node
# evicts a pod of lower priority to make room. With `priority: 0` it creates none, and a full node gets no agent.
priorityClassName: ""
priority: 1000
podLabels: {}
podAnnotations: {}

rollout:
  # How many nodes to upgrade at a time, such as 2 or 10%. auto allows a tenth of the ready nodes plus all unready ones.
  maxUnavailable: auto
  # How long a new agent must be ready before the next node follows.
  minReadySeconds: 15

serviceAccount:
  # The name of an existing service account that may list and watch all pods. If set, the chart creates nothing outside
  # its namespace, and no account or role.
  existing: ""

# podMonitor and alerts need the Prometheus Operator. Give them the labels that your Prometheus selects.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
  # The PodMonitor's tlsConfig, for use with config.http.tls, such as
  # {serverName: sojourn, ca: {secret: {name: tls, key: ca.crt}}}.
  tlsConfig: {}
alerts:
  enabled: false
  labels: {}

# Creates a ConfigMap with the dashboard, for Grafana's sidecar to load.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

networkPolicy:
  enabled: false
  # The NetworkPolicy peers that may reach the agent's port. If empty, no pod may.
  from: []
  # Egress rules. If any are set, they must allow the API server, DNS and the backends.
  egress: []
