# Sojourn's settings, each at its default. Use it with `sojourn run --config FILE`.
#
# A flag overrides a variable, and a variable overrides this file. Each key has a variable:
# SOJOURN_ and the key's path in capitals, such as SOJOURN_STORE_MAX_SIZE.
# A running agent takes up a change to this file within seconds, or at once on SIGHUP.

# What to capture. A signal that can't start is reported, and the others run.
signals: [cpu, offcpu, syscalls, tasks, memory]

# On-CPU samples a second, on each busy CPU: 1 to 10000. A prime doesn't fall in step with timers.
frequency: 19

# Up to four more perf events to take stacks on, each for a profile of its own, such as [page-faults].
# They keep to the frequency above, or to a period as in "cache-misses/period=100000/".
events: []

# Up to six perf events to count for each workload. Those in one pair of braces are on the CPU at the same time, so
# their ratio is exact. Page faults and context switches are always counted.
counters: ["{cycles,instructions}", "{cache-misses,branch-misses}"]

# Up to 16 tracepoints, functions and USDT markers to count and time for each workload, written as for `sojourn probe`,
# such as ["fsync=kernel:vfs_fsync_range", "gc=usdt:python3:gc__start..gc__done by arg1"].
probes: []

# The share of the host, and of each CPU, that the agent may take: 0.1% to 100%, or off. Above it, the costly signal is
# thinned or runs in time slices, and its results are scaled.
budget: 1%

# The length of a window: 1s to 1h. Profiles are stored and sent, and metrics move, once a window.
interval: 10s

# Where windows are kept. Unset, it is /var/lib/sojourn for root, and ~/.local/state/sojourn for others.
data_dir:

# The address of /metrics and the other routes.
listen: 127.0.0.1:9464

# Whom to profile. With neither key, it is every process that the agent can see.
target:
  # These processes and their descendants, such as [1234, 5678].
  pids: []
  # This cgroup and those below it, such as /sys/fs/cgroup/system.slice/nginx.service.
  cgroup:

# If there are any, only processes that match one of these rules are profiled. A rule has one or more of `executable`,
# `cgroup` and `labels`, such as [{cgroup: /system.slice}, {labels: {service_name: "shop-*"}}].
include: []

# Processes that match one of these rules aren't, such as [{executable: sshd}].
exclude: []

# Prometheus's relabelling steps, for the labels of each process, such as
# [{source_labels: [service_name], regex: "(.*)-[0-9]+", target_label: service_name}].
relabel: []

# Up to 12 labels for all that is sent or scraped, such as {cluster: prod}.
labels: {}

containers:
  # Where Docker and podman keep their state, which names their containers. Rootless ones are found in their user's home.
  state_dirs: [/var/lib/docker, /var/lib/containers/storage]

kubernetes:
  # This node's name. With it, the agent watches the node's pods and labels their processes. The chart sets it.
  node_name:
  # How to reach the API server from outside a pod.
  kubeconfig:
  # If there are any, only the pods of these namespaces are profiled.
  namespaces: []
  # The pods of these aren't.
  exclude_namespaces: []
  # Only the pods with these labels are, in kubectl's syntax, such as "app=shop,tier in (web,db)".
  pod_selector:
  # What the annotation sojourn/profile does: with opt_out a pod may set it to "false", and with opt_in it must set it
  # to "true". Or ignore.
  consent: opt_out
  # Whether processes outside any pod are profiled, such as the kubelet and the kernel's threads.
  host_processes: true
  # Whether the labels app.kubernetes.io/instance, /name and /version name the service and its version.
  use_app_labels: false
  # Keys of a pod's labels and annotations to export, such as [team]. Together with `labels`, up to 10.
  pod_labels: []
  pod_annotations: []

capture:
  # Whether BPF programs copy user stacks: auto, always or never. Doing so can freeze kernels 5.19 to 6.3.9,
  # which `auto` avoids. Choose `always` only if your vendor's kernel has the fix, commit d319f344561d.
  user_memory: auto
  # About how many stacks of waits to take each second, over the whole host. Totals stay exact at any rate.
  wait_stacks_per_second: 100
  # Whether some of those stacks are of the threads that end the waits.
  wakers: true
  # Whether the slowest waits and system calls name their file or peer address. These can be sensitive.
  subjects: false
  # Whether the type `alloc` has HotSpot's allocations too. That puts two uprobes into each JVM's library.
  java_allocations: false
  # Whether to give up CAP_SYS_ADMIN for good once capture has started. Where perf events need it, the agent then exits
  # for a new CPU or new settings of capture, and its supervisor must start it again.
  drop_sys_admin: false

# Which further waits count as waiting for work.
idle:
  # A sleep, pipe, poll or child that has lasted this long, if nothing else says what it holds up.
  after: 1m
  # Waits under a function whose name holds one of these, such as [wait_for_job].
  functions: []
  # Those that are never idle, whatever else holds, such as ["Pool::acquire"].
  never_functions: []

symbols:
  # Servers to ask for the debug files of binaries that have none here. Each learns those binaries' build ids.
  debuginfod_urls: []
  # Where their files are kept. Unset, it is /var/cache/sojourn for root, and ~/.cache/sojourn for others.
  cache_dir:
  cache_size: 1GiB
  # Name the functions of Python, Java, Node.js and other compilers. That reads those processes' memory.
  runtimes: true

store:
  # The local store merges old windows, and at last drops them, to stay within both max_size and max_age.
  max_size: 256MiB
  max_age: 24h

metrics:
  # The most series, counting each classic bucket: 200 and up. Lesser system calls add up under syscall="[other]" to
  # keep within it, and past that, whole workloads under service_name="[overflow]".
  max_series: 30000
  # How long a workload's series stay after its last process. Keep it at twice the scrape interval or more.
  expiry: 2m

http:
  # Over loopback, root, the agent's user, whoever started it with sudo, and this group may read profiles and status.
  group: sojourn-readers
  # A file with a bearer token. All other clients need it for those.
  token_file:
  # Whether those users need it too.
  token_on_loopback: false
  # Whether /metrics needs it too.
  token_for_metrics: false
  tls:
    # With a certificate and its key in PEM form, the listener speaks only HTTPS.
    cert_file:
    key_file:

delivery:
  # The bound of each destination's queue on disk. Past it, the oldest request goes.
  max_size: 128MiB
  # How many windows of a backlog to send in the time of one, beside the fresh one: 1 to 10000.
  catch_up: 2
  # Whether each node sends at its own moment of the interval, which follows from its name.
  stagger: true

# Sends profiles and metrics as OTLP. Files with secrets and certificates may be replaced at any time.
otlp:
  # A base URL, such as http://127.0.0.1:4318, or http://127.0.0.1:4317 for gRPC. With https it uses TLS.
  endpoint:
  # http/protobuf or grpc.
  protocol: http/protobuf
  # gzip or none.
  compression: gzip
  # For each request.
  timeout: 10s
  # Such as {x-team: shop}.
  headers: {}
  # A file with more of them, as lines of `Name: value`.
  headers_file:
  # Sent as X-Scope-OrgID.
  tenant:
  # For basic authentication: a name, and a password or a file that holds it.
  username:
  password:
  password_file:
  # A bearer token, or a file that holds it.
  bearer_token:
  bearer_token_file:
  tls:
    # The authorities to trust in place of the system's, in PEM form.
    ca_file:
    # The agent's certificate and its key, for mutual TLS.
    cert_file:
    key_file:
  # For every resource, such as {deployment.environment.name: prod}. Those under `service.` name the agent alone.
  resource_attributes: {}
  # Each signal also takes the keys from `endpoint` to `tls`, for itself. Its own endpoint is a whole URL, with the path.
  profiles:
    # Whether profiles are sent.
    enabled: true
  metrics:
    # Whether metrics are sent. Pyroscope takes none.
    enabled: true
  health:
    # Whether the agent's own metrics go where the others do.
    enabled: true
    # How often: 1s to 24h.
    interval: 1m

# Pushes profiles to Pyroscope. Files with secrets and certificates may be replaced at any time.
pyroscope:
  # A base URL, such as http://127.0.0.1:4040.
  url:
  # For each request.
  timeout: 10s
  # Such as {x-team: shop}.
  headers: {}
  # A file with more of them, as lines of `Name: value`.
  headers_file:
  # Sent as X-Scope-OrgID.
  tenant:
  # For basic authentication. Grafana Cloud takes the stack's user id, and a token as the password.
  username:
  password:
  password_file:
  # A bearer token, or a file that holds it.
  bearer_token:
  bearer_token_file:
  tls:
    # The authorities to trust in place of the system's, in PEM form.
    ca_file:
    # The agent's certificate and its key, for mutual TLS.
    cert_file:
    key_file:
