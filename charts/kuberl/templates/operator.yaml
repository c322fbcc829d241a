{{- $registry := .Values.images.registry }}
{{- $tag := .Values.images.tag | default .Chart.AppVersion }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "kuberl.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kuberl.labels" . | nindent 4 }}
spec:
  # There is no leader election. Jobs train on while the operator is away.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "kuberl.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kuberl.labels" . | nindent 8 }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      serviceAccountName: {{ include "kuberl.name" . }}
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
            - --own-namespace={{ .Release.Namespace }}
            - --resync-seconds={{ .Values.operator.resyncSeconds }}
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
