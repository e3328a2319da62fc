{{- $wanted := .Values.monitoring | default dict }}
{{- $labels := merge (include "gpuhook.labels" . | fromYaml) ($wanted.labels | default dict) }}
{{- $metadata := dict "name" (include "gpuhook.name" .) "namespace" .Release.Namespace "labels" $labels }}
{{- if $wanted.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ toJson $metadata }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpuhook}
  podMetricsEndpoints:
    - port: metrics
      honorLabels: true  # `pod` is the pod that holds a GPU, and not ours
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {replacement: gpuhook, targetLabel: job}
{{- end }}
{{- if $wanted.alerts }}
{{- $rules := .Files.Get "files/alerts.yaml" | fromYaml }}
{{- range (first $rules.groups).rules }}
{{- $_ := set .annotations "runbook_url" (printf "%s/alerts.md#%s" ($wanted.manualUrl | default "docs") (lower .alert)) }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ toJson $metadata }}
spec: {{- toYaml $rules | nindent 2 }}
{{- end }}
{{- if $wanted.dashboard }}
{{- $_ := set $labels "grafana_dashboard" "1" }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{ toJson $metadata }}
data:
  gpuhook.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
