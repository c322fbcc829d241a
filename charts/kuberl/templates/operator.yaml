{{- $registry := .Values.images.registry }}
{{- $tag := .Values.images.tag | default .Chart.AppVersion }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "kuberl.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kuberl.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.operator.replicas | default 2 }}
  # Two versions never act at once. Jobs train on while the operator is away.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "kuberl.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kuberl.labels" . | nindent 8 }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      serviceAccountName: {{ include "kuberl.name" . }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "kuberl.selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
      {{- with get $.Values.operator $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: operator
          image: {{ printf "%s/kuberl-operator:%s" $registry $tag | quote }}
          command: [kuberl-operator]
          args:
            - {{ printf "--cpu-image=%s/kuberl-cpu:%s" $registry $tag | quote }}
            - {{ printf "--cuda-image=%s/kuberl-cuda:%s" $registry $tag | quote }}
            - {{ printf "--sglang-image=%s/kuberl-sglang:%s" $registry $tag | quote }}
            - --own-namespace={{ .Release.Namespace }}
            - --resync-seconds={{ .Values.operator.resyncSeconds }}
            - --lease={{ include "kuberl.name" . }}
            - --host=$(POD_IP)
            {{- range .Values.namespaces }}
            - --namespace={{ . }}
            {{- end }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: USER, value: kuberl}
          ports:
            - {name: metrics, containerPort: 8080}
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.operator.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
# For a default-deny namespace. No policy can name the API server, so egress is open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "kuberl.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kuberl.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kuberl.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress: [{ports: [{port: metrics}]}]
  egress: [{}]
