{{- /* GKE admits pods of a system priority outside kube-system only under such a quota. */ -}}
{{- $isSystem := hasPrefix "system-" .Values.priorityClassName -}}
{{- if and $isSystem (or .Values.priorityQuota (contains "-gke" .Capabilities.KubeVersion.Version)) }}
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "gpuhook.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuhook.labels" . | nindent 4 }}
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ .Values.priorityClassName | quote }}]}
{{- end }}
