{{- define "gpuhook.daemonset" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "gpuhook.name" . }}{{ .suffix }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuhook.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gpuhook.selector" . | nindent 6 }}
  minReadySeconds: {{ .Values.minReadySeconds | default 0 }}
  # A node's new pod must be ready before the next node's turn, so a mistake stops at the first.
  updateStrategy:
    rollingUpdate:
      maxSurge: {{ ternary (.Values.maxSurge | default 1) 0 (empty .Values.maxUnavailable) }}
      maxUnavailable: {{ .Values.maxUnavailable | default 0 }}
  template:
    metadata:
      labels:
        {{- merge (include "gpuhook.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- $annotations := dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString .Values.port) }}
      {{- if include "gpuhook.openshift" . }}
      {{- $_ := set $annotations "openshift.io/required-scc" "privileged" }}
      {{- end }}
      annotations: {{- mergeOverwrite $annotations .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "gpuhook.name" . }}
      automountServiceAccountToken: {{ .Values.events }}
      enableServiceLinks: false
      dnsPolicy: Default
      hostPID: true
      terminationGracePeriodSeconds: 45
      priorityClassName: {{ .Values.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      tolerations: {{ toJson .Values.tolerations }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ include "gpuhook.affinity" . }}
      containers:
        - name: gpuhook
          image: {{ include "gpuhook.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - pod
            - "--"
            - --mode=$(MODE)
            {{- range .Values.cdiHookPaths }}
            - {{ include "gpuhook.text" (print "--cdi-hook=" .) }}
            {{- end }}
            - {{ include "gpuhook.text" (print "--socket=" .Values.nriSocket) }}
            - --metrics-address=$(POD_IP)
            - --metrics-port={{ .Values.port }}
            - --node=$(NODE_NAME)
            - --pod
            - $(POD_NAMESPACE)/$(POD_NAME)
            - $(POD_UID)
          env:
            - name: MODE
              value: {{ include "gpuhook.mode" . }}
            - name: GPUHOOK_HOST_FOLDER
              value: {{ include "gpuhook.text" .Values.hostFolder }}
            - name: GPUHOOK_SETTINGS
              value: {{ include "gpuhook.text" (toToml .Values.settings) }}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
          ports:
            - {name: metrics, containerPort: {{ .Values.port }}}
          securityContext:
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 15
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
{{- end }}
{{- /* The same twice: for the nodes with the canary's label, and for all others. */ -}}
{{- $canary := mergeOverwrite (deepCopy .Values) (.Values.canary | default dict) }}
{{- range $suffix, $values := dict "" .Values "-canary" $canary }}
---
{{ include "gpuhook.daemonset" (dict "suffix" $suffix "Values" $values "Release" $.Release "Chart" $.Chart "Capabilities" $.Capabilities) }}
{{- end }}
