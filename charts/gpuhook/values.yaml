image:
  # Where you have pushed the image that scripts/package builds.
  repository: localhost/gpuhook
  tag: ""  # the chart's own version
  pullPolicy: IfNotPresent
imagePullSecrets: []

# gpuhook's settings, under the keys of docs/settings.md. They win over a node's /etc/gpuhook.
settings: {}

# Register gpuhook's hook with the engine on nodes that have a GPU, so that no start depends on our
# pod. On containerd that takes one restart, which running containers outlive. Turn it off where all
# GPUs are allocated by CDI.
engineHook: true

# Serve nothing, and only log which running containers would lose their GPU without NVIDIA's toolkit.
auditOnly: false

# How many nodes an upgrade works on at once: a number or a percentage.
maxSurge: 1
# The same, but each node's old pod goes before its new one comes. It takes the place of maxSurge.
maxUnavailable: 0
# How long a node's new pod must have been ready before the upgrade goes on.
minReadySeconds: 0
# `image` and `settings` for the nodes with the label gpuhook/canary, over those above.
canary: {}

# The first two need the Prometheus Operator. The dashboard is a ConfigMap for Grafana's sidecar.
monitoring:
  podMonitor: false
  alerts: false
  dashboard: false
  labels: {}  # those by which your Prometheus selects its monitors and rules
  manualUrl: docs  # where your operators read gpuhook's docs folder; each alert links there

# Where each pod keeps its copy of gpuhook on the host. Programs must be able to run from there,
# and only root may write to it.
hostFolder: /var/lib/gpuhook/pods

# The engine's NRI socket on the host.
nriSocket: /var/run/nri/nri.sock

# Paths on the host at which other tools' CDI specs call NVIDIA's hook, such as
# /usr/bin/nvidia-ctk. Each that is free becomes a link to gpuhook-cdi-hook.
cdiHookPaths: []

# Send Kubernetes events. Without them the pod needs no rights in the cluster.
events: true

# /metrics and the probes, on the pod's own address.
port: 9464

# Let the pod use OpenShift's privileged SCC. Helm sees the need by itself, except in `template`.
openshift: false

# No limit on the CPU: every start on the node would wait for a throttled plugin.
resources:
  requests: {cpu: 20m, memory: 96Mi}
  limits: {memory: 384Mi}

priorityClassName: system-node-critical
# The ResourceQuota that GKE needs for that class. Helm sees the need by itself, except in `template`.
priorityQuota: false
tolerations:
  - operator: Exists
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
podLabels: {}
podAnnotations: {}
