image:
  # No image is published: `make publish` pushes one to your registry, with a chart that names it here.
  repository: numapin
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The agent's configuration file (docs/configuration.md). Agents pick a change up without a restart.
config: {}

# Has the kernel keep the host's processes and interrupts off exclusive CPUs (docs/isolation.md). The agent then mounts
# the cgroups, /proc/irq and parts of /sys writable.
isolation:
  enabled: false

# Pins or refuses new containers while the agent is away (docs/guard.md). It runs as a second, small DaemonSet, and as
# a copy in host.nriPluginDir that the runtime starts before any container.
guard:
  enabled: true
  # If false, a container that may need CPUs of its own starts on the shared ones instead of waiting for the agent.
  refuse: true
  # No limits: the runtime waits for the guard too.
  resources:
    requests:
      cpu: 10m
      memory: 35Mi

# A second kube-scheduler, named numapin, that asks each node's policy before it binds a pod (docs/scheduler.md).
scheduler:
  enabled: false
  # New pods in these namespaces get `schedulerName: numapin`. "*" is every namespace but kube-system.
  namespaces: []
  # Evict a pod that its node has refused for this long, so that its controller replaces it. 0 is never.
  evictRefusedAfterSeconds: 0
  # Evict lower-priority or movable pods for one that only fragmentation has kept waiting for this long. 0 is never.
  makeRoomAfterSeconds: 0
  replicas: 2
  # Of the extender.
  resources:
    requests:
      cpu: 100m
      memory: 200Mi
  kubeScheduler:
    repository: registry.k8s.io/kube-scheduler
    # Empty means the cluster's version, as of the last `helm upgrade`. `helm template` needs this or --kube-version.
    tag: ""
    # Those of the API server that bear on scheduling, as in {DRAConsumableCapacity: true}.
    featureGates: {}
    resources:
      requests:
        cpu: 100m
        memory: 100Mi
  priorityClassName: system-cluster-critical
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  tolerations: []

# platforms/ has these paths for GKE, EKS, AKS, OpenShift, k3s, RKE2, MicroK8s and Talos (docs/platforms.md).
host:
  kubeletDir: /var/lib/kubelet
  # Tells the agent which CPUs the kubelet reserves. Without it, the agent learns only how many. Empty mounts nothing.
  kubeletConfig: /var/lib/kubelet/config.yaml
  # What overrides that file: the kubelet's --config-dir, and a file of its flags such as /etc/default/kubelet.
  kubeletConfigDir: ""
  kubeletFlags: ""
  stateDir: /var/lib/numapin
  cdiDir: /var/run/cdi
  nriSocket: /var/run/nri/nri.sock
  # Where the runtime finds the plugins that it starts. Empty mounts nothing, and installs no guard there.
  nriPluginDir: /opt/nri/plugins
  # Lets a runtime older than NRI 0.12.1 apply a change at once, not at the next container event, and lets the
  # agent restart a container that started without its exclusive CPUs. `auto` finds the socket of containerd,
  # CRI-O, k3s or RKE2. A path mounts only that socket's directory, and empty mounts nothing.
  criSocket: auto
  # With isolation.enabled. irqbalance replaces this directory when it restarts, and the agent then cannot reach it until
  # its own pod is replaced. /run avoids that, but shows the agent the host's other sockets.
  irqbalanceDir: /run/irqbalance
  # Lets the agent lift the CPU quota of a pod's own cgroup, and move a new container's neighbours without the runtime.
  writableCgroups: true

# Confines each agent's API writes to its own node and its own keys.
admissionPolicy:
  enabled: true

# `helm uninstall` first unpins every container and withdraws what the agents published.
releaseOnUninstall:
  enabled: true
  # Go ahead even though pods still hold claims.
  force: false
  # Keep this below the --timeout of `helm uninstall`, which is 5 minutes by default.
  timeoutSeconds: 270

# For runtimes whose NRI validator is on (docs/security.md).
requiredPlugins:
  # Pods in these namespaces are admitted only if they ask the runtime not to start them without numapin.
  namespaces: []
  # The runtime's tolerate_missing_plugins_annotation, if it requires numapin of every pod. The agent needs it to start.
  tolerationAnnotation: ""

monitoring:
  # These two need the Prometheus operator.
  podMonitor: false
  alerts: false
  # A ConfigMap that Grafana's dashboard sidecar finds.
  dashboard: false
  # Added to all three, to match your selectors.
  labels: {}

# No limits: the runtime waits for the agent, so the agent must never be throttled.
resources:
  requests:
    cpu: 100m
    memory: 128Mi

securityContext:
  runAsUser: 0 # the sockets belong to root
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
  seccompProfile:
    type: RuntimeDefault

# Lets the agent and the guard use the privileged security context constraint, and gives them the SELinux type spc_t.
# `auto` does so where the cluster serves security.openshift.io.
openShift: auto

priorityClassName: system-node-critical
# GKE admits pods of a system priority class only into a namespace that has a quota for them.
priorityQuota:
  enabled: true
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
podAnnotations: {}
# How many nodes may be without an agent during an upgrade: a number or a percentage. A broken node counts as one, so
# with 1 it halts the upgrade of all others.
maxUnavailable: 2
