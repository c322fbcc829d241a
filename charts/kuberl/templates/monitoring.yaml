{{- $monitoring := .Values.monitoring }}
{{- $labels := merge (include "kuberl.labels" . | fromYaml) $monitoring.labels }}
{{- if $monitoring.dashboards }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kuberl.name" . }}-dashboards
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (dict) $labels (dict "grafana_dashboard" "1") | toJson }}
data:
  {{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
  kuberl-{{ base $path }}: {{ $.Files.Get $path | toJson }}
  {{- end }}
{{- end }}
{{- if and $monitoring.podMonitor (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor") }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "kuberl.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "kuberl.selector" . | nindent 6 }}
  podMetricsEndpoints: [{port: metrics}]
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "kuberl.name" . }}-jobs
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  namespaceSelector: {{ ternary (dict "any" true) (dict "matchNames" .Values.namespaces) (empty .Values.namespaces) | toJson }}
  selector:
    matchExpressions: [{key: kuberl.dev/job, operator: Exists}]
  podMetricsEndpoints: [{port: metrics}]
{{- end }}
{{- if and $monitoring.alerts (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PrometheusRule") }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "kuberl.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec: {{ .Files.Get "files/alerts.yaml" | replace "for: 30m" (print "for: " $monitoring.stalledAfter) | fromYaml | toJson }}
{{- end }}
