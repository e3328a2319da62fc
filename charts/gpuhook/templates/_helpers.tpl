{{- define "gpuhook.name" -}}
{{ ternary .Release.Name (printf "%s-gpuhook" .Release.Name) (contains "gpuhook" .Release.Name) }}
{{- end }}

{{- define "gpuhook.selector" -}}
app.kubernetes.io/name: gpuhook
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpuhook.labels" -}}
{{ include "gpuhook.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "gpuhook.openshift" -}}
{{ if or .Values.openshift (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}yes{{ end }}
{{- end }}

{{/* The kubelet would expand $(NAME) in an argument or a variable. */}}
{{- define "gpuhook.text" -}}
{{ replace "$" "$$" . | quote }}
{{- end }}
