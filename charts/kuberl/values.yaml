images:
  # Holds kuberl-operator, kuberl-cpu, kuberl-cuda and kuberl-sglang.
  # None is published: `make images push REGISTRY=...`.
  registry: localhost
  # Unset: the chart's appVersion.
  tag: ""

# The namespaces whose RLJobs this release runs, and the only ones where it has rights.
# Empty: all. The right to make pods in every namespace amounts to being the cluster's admin.
namespaces: []

crd:
  # False for a second release in one cluster. The CRD is upgraded with the chart, and stays after an uninstall.
  install: true

operator:
  # One acts, and another takes over within half a minute if it is lost.
  replicas: 2
  # How often the operator makes up for watches that broke off. It looks at every job once in 24 times this.
  resyncSeconds: 300
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 512Mi}
  # As in a pod.
  imagePullSecrets: []
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

monitoring:
  # A ConfigMap with the label that Grafana's sidecar looks for.
  dashboards: true
  # These two are made only in a cluster that has the Prometheus Operator's resources.
  podMonitor: true
  alerts: true
  # How long a job may go without a step before it is called stalled.
  stalledAfter: 30m
  # For all three, such as the `release` label by which kube-prometheus-stack selects them.
  labels: {}
