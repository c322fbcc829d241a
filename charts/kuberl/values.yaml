images:
  # Holds kuberl-operator, kuberl-cpu and kuberl-cuda. None is published: `make images push REGISTRY=...`.
  registry: localhost
  # Unset: the chart's appVersion.
  tag: ""

# The namespaces whose RLJobs this release runs, and the only ones where it has rights. Empty: all.
namespaces: []

crd:
  # False for a second release in one cluster. The CRD is upgraded with the chart, and stays after an uninstall.
  install: true

operator:
  # How often every job is looked at, whether or not anything has changed.
  resyncSeconds: 300
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 512Mi}
  # As in a pod.
  imagePullSecrets: []
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""
