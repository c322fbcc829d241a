{{- define "kuberl.name" -}}
{{ .Release.Name | trunc 54 | trimSuffix "-" }}-operator
{{- end }}

{{/* For cluster-scoped objects, which releases of one name in two namespaces must not share. */}}
{{- define "kuberl.uniqueName" -}}
{{ .Release.Namespace }}:{{ .Release.Name }}
{{- end }}

{{/* Jobs' NetworkPolicies let the operator in by the first of these. */}}
{{- define "kuberl.selector" -}}
app.kubernetes.io/name: kuberl-operator
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "kuberl.labels" -}}
{{ include "kuberl.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "kuberl.rules" -}}
- apiGroups: [kuberl.dev]
  resources: [rljobs]
  verbs: [get, list, watch, delete] # delete is for ttlSecondsAfterFinished
- apiGroups: [kuberl.dev]
  resources: [rljobs/status]
  verbs: [update]
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch, create, delete]
- apiGroups: [""]
  resources: [pods/log]
  verbs: [get]
- apiGroups: [""]
  resources: [services]
  verbs: [get, list, watch, create, patch]
- apiGroups: [""]
  resources: [secrets]
  verbs: [get, create, patch]
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get, list, watch, create, patch]
- apiGroups: [""]
  resources: [events]
  verbs: [list, create]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch, delete]
{{- end }}
