apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "kuberl.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kuberl.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "kuberl.uniqueName" . }}:election
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kuberl.labels" . | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "kuberl.name" . }}]
    verbs: [get, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "kuberl.uniqueName" . }}:election
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kuberl.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "kuberl.uniqueName" . }}:election
subjects:
  - kind: ServiceAccount
    name: {{ include "kuberl.name" . }}
    namespace: {{ .Release.Namespace }}
{{- range $namespace := .Values.namespaces | default (list "") }}
{{- $kind := ternary "ClusterRole" "Role" (eq $namespace "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ include "kuberl.uniqueName" $ }}:operator
  {{- with $namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "kuberl.labels" $ | nindent 4 }}
rules: {{- include "kuberl.rules" $ | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ include "kuberl.uniqueName" $ }}:operator
  {{- with $namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "kuberl.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ include "kuberl.uniqueName" $ }}:operator
subjects:
  - kind: ServiceAccount
    name: {{ include "kuberl.name" $ }}
    namespace: {{ $.Release.Namespace }}
{{- end }}
{{- if .Values.crd.install }}
---
# Whoever may make pods in a namespace may make RLJobs there, and whoever may see them may see these.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "kuberl.uniqueName" . }}:edit
  labels:
    {{- include "kuberl.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [kuberl.dev]
    resources: [rljobs, rljobs/scale]
    verbs: [create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "kuberl.uniqueName" . }}:view
  labels:
    {{- include "kuberl.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [kuberl.dev]
    resources: [rljobs, rljobs/scale, rljobs/status]
    verbs: [get, list, watch]
{{- end }}
