# Sojourn's settings, each at its default. Use it with `sojourn run --config FILE`.
#
# A flag overrides an environment variable, which overrides this file. Each key has a variable, named
# SOJOURN_ and the key's path in capitals, such as SOJOURN_STORE_MAX_SIZE.
# A running agent reloads this file after a change within seconds, or at once on SIGHUP.

# The signals to capture. If one can't start, the agent logs why and runs the others.
signals: [cpu, offcpu, syscalls, tasks, memory]

# On-CPU samples per second on each busy CPU: 1 to 10000. A prime number avoids sampling in lockstep with timers.
frequency: 19

# Up to four more perf events to sample, such as [page-faults]. Each gets a profile of its own.
# They are sampled at `frequency`, unless they have a period, as in "cache-misses/period=100000/".
events: []

# Up to six perf events to count for each workload. Events in one pair of braces are counted as a group, so
# their ratio is exact. Page faults and context switches are always counted.
counters: ["{cycles,instructions}", "{cache-misses,branch-misses}"]

# Up to 16 tracepoints, functions and USDT markers to count and time for each workload, written as for `sojourn probe`,
# such as ["fsync=kernel:vfs_fsync_range", "gc=usdt:python3:gc__start..gc__done by arg1"].
probes: []

# The agent's overhead limit, as a share of the host and of each CPU: 0.1% to 100%, or off. Past it, the costly signals
# are sampled less or traced only part of the time, and their results are scaled up.
budget: 1%

# The length of a profiling window: 1s to 1h. At the end of each, profiles are stored and exported and metrics update.
interval: 10s

# The folder for the local history and the export queues. The default is /var/lib/sojourn for root, and
# ~/.local/state/sojourn for other users.
data_dir:

# The address of the web page, /metrics and the API.
listen: 127.0.0.1:9464

# What to profile. If neither key is set, the agent profiles every process that it can see.
target:
  # Profile only these processes and their descendants, such as [1234, 5678].
  pids: []
  # Profile only this cgroup and those below it, such as /sys/fs/cgroup/system.slice/nginx.service.
  cgroup:

# If set, only processes that match one of these rules are profiled. A rule has one or more of `executable`,
# `cgroup` and `labels`, such as [{cgroup: /system.slice}, {labels: {service_name: "shop-*"}}].
include: []

# Processes that match one of these rules are not profiled, such as [{executable: sshd}].
exclude: []

# Steps in the form of Prometheus's relabel_configs, which are applied to the labels of each process, such as
# [{source_labels: [service_name], regex: "(.*)-[0-9]+", target_label: service_name}].
relabel: []

# Up to 12 labels to add to everything that is exported or scraped, such as {cluster: prod}.
labels: {}

containers:
  # The state folders of Docker and podman, from which the agent reads container names. Rootless containers are looked
  # up in their user's home folder.
  state_dirs: [/var/lib/docker, /var/lib/containers/storage]

kubernetes:
  # This node's name. With it, the agent watches the node's pods and labels their processes. The chart sets it.
  node_name:
  # The path of a kubeconfig, for an agent that runs outside a pod.
  kubeconfig:
  # If set, only the pods of these namespaces are profiled.
  namespaces: []
  # The pods of these namespaces are not profiled.
  exclude_namespaces: []
  # If set, only pods that match this label selector are profiled. It has kubectl's syntax, such as
  # "app=shop,tier in (web,db)".
  pod_selector:
  # How the pod annotation sojourn/profile is used. opt_out profiles a pod unless it is "false", opt_in profiles a pod
  # only if it is "true", and ignore disregards it.
  consent: opt_out
  # Whether processes outside any pod are profiled, such as the kubelet and the kernel's threads.
  host_processes: true
  # Whether the pod labels app.kubernetes.io/instance, /name and /version name the service and its version.
  use_app_labels: false
  # The keys of pod labels and annotations to export, such as [team]. With `labels`, there may be 10 in all.
  pod_labels: []
  pod_annotations: []

capture:
  # Whether BPF programs copy user stacks: auto, always or never. Doing so can freeze kernels 5.19 to 6.3.9,
  # which `auto` avoids. Choose `always` only if your vendor's kernel has the fix, commit d319f344561d.
  user_memory: auto
  # About how many stacks of waits to capture per second, over the whole host. Off-CPU totals are exact at any rate.
  wait_stacks_per_second: 100
  # Whether to also sample the stacks of the threads that wake blocked threads, for the type `wakeups`.
  wakers: true
  # Whether the slowest waits and system calls record their file path or peer address, which can be sensitive.
  subjects: false
  # Whether to record Java (HotSpot) allocations for the type `alloc`. That puts two uprobes into each JVM's library.
  java_allocations: false
  # Whether to drop CAP_SYS_ADMIN once capture has started. On kernels whose perf events need it, the agent then exits
  # when a CPU comes online or the capture settings change, and its supervisor must restart it.
  drop_sys_admin: false

# An idle wait is a wait for work to arrive. These keys add to the built-in rules that recognize them.
idle:
  # A sleep, or a wait on a pipe, a poll or a child, counts as idle after this long if no other rule classifies it.
  after: 1m
  # Waits are idle under a function whose name contains one of these, such as [wait_for_job].
  functions: []
  # Waits are never idle under a function whose name contains one of these, such as ["Pool::acquire"].
  never_functions: []

symbols:
  # debuginfod servers to ask for debug files that aren't installed. Each server learns those binaries' build ids.
  debuginfod_urls: []
  # The folder for downloaded debug files. The default is /var/cache/sojourn for root, and ~/.cache/sojourn for others.
  cache_dir:
  # The size limit of that folder of debug files.
  cache_size: 1GiB
  # Whether to symbolize interpreted and JIT-compiled code, such as Python, Java and Node.js. That reads those
  # processes' memory.
  runtimes: true

store:
  # The local store merges old windows, and finally drops them, to stay within both max_size and max_age.
  max_size: 256MiB
  max_age: 24h

metrics:
  # The limit on series, counting each classic histogram bucket: 200 or more. To stay within it, the least important
  # system calls are summed under syscall="[other]", and then whole workloads under service_name="[overflow]".
  max_series: 30000
  # How long a workload's series stay after its last process exits. Keep it at twice the scrape interval or more.
  expiry: 2m

http:
  # Members of this group may read profiles and the status over loopback without a token. So may root, the agent's user,
  # and the user who started it with sudo.
  group: sojourn-readers
  # A file with a bearer token, which remote clients and other local users need to read profiles and the status.
  token_file:
  # Whether every loopback client needs the token too.
  token_on_loopback: false
  # Whether /metrics needs the token too.
  token_for_metrics: false
  tls:
    # With a certificate and its key in PEM form, the listener speaks only HTTPS.
    cert_file:
    key_file:

delivery:
  # The size limit of each destination's queue on disk. Past it, the oldest request is dropped.
  max_size: 128MiB
  # After an outage, how many queued windows to send per interval, besides the newest one: 1 to 10000.
  catch_up: 2
  # Whether to spread a fleet's requests over the interval, by an offset that is derived from each node's name.
  stagger: true

# Sends profiles and metrics as OTLP. Files with secrets and certificates may be replaced at any time.
otlp:
  # A base URL, such as http://127.0.0.1:4318, or http://127.0.0.1:4317 for gRPC. With https it uses TLS.
  endpoint:
  # The OTLP transport: http/protobuf or grpc.
  protocol: http/protobuf
  # The compression of requests: gzip or none.
  compression: gzip
  # The timeout of each request.
  timeout: 10s
  # Extra request headers, such as {x-team: shop}.
  headers: {}
  # A file with more request headers, as lines of `Name: value`.
  headers_file:
  # The tenant id, which is sent as the header X-Scope-OrgID.
  tenant:
  # For basic authentication: a name, and a password or a file that holds it.
  username:
  password:
  password_file:
  # A bearer token, or a file that holds it.
  bearer_token:
  bearer_token_file:
  tls:
    # The CA certificates to trust in place of the system's, in PEM form.
    ca_file:
    # The agent's certificate and its key, for mutual TLS.
    cert_file:
    key_file:
  # Attributes to add to every resource, such as {deployment.environment.name: prod}. Those that start with `service.`
  # apply only to the agent's own metrics.
  resource_attributes: {}
  # `profiles` and `metrics` may each override the keys from `endpoint` to `tls`. Their own endpoint is a full URL,
  # with its path.
  profiles:
    # Whether profiles are sent.
    enabled: true
  metrics:
    # Whether metrics are sent. Turn this off for Pyroscope, which accepts no metrics.
    enabled: true
  health:
    # Whether the agent's own metrics are sent, to the same endpoint as the other metrics.
    enabled: true
    # How often the agent's own metrics are sent: 1s to 24h.
    interval: 1m

# Pushes profiles to Pyroscope. Files with secrets and certificates may be replaced at any time.
pyroscope:
  # A base URL, such as http://127.0.0.1:4040.
  url:
  # The timeout of each request.
  timeout: 10s
  # Extra request headers, such as {x-team: shop}.
  headers: {}
  # A file with more request headers, as lines of `Name: value`.
  headers_file:
  # The tenant id, which is sent as the header X-Scope-OrgID.
  tenant:
  # For basic authentication. Grafana Cloud takes the stack's user id, and a token as the password.
  username:
  password:
  password_file:
  # A bearer token, or a file that holds it.
  bearer_token:
  bearer_token_file:
  tls:
    # The CA certificates to trust in place of the system's, in PEM form.
    ca_file:
    # The agent's certificate and its key, for mutual TLS.
    cert_file:
    key_file:
