apiVersion: v2
name: kuberl
description: The KubeRL operator, which runs RLJobs
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.31.0-0"
