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

{{- define "gpuhook.image" -}}
{{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
{{- end }}

{{- define "gpuhook.beforeUninstall" -}}
name: {{ include "gpuhook.name" . }}-leave
namespace: {{ .Release.Namespace | quote }}
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
