{{- define "gpuhook.name" -}}
{{ ternary .Release.Name (printf "%s-gpuhook" .Release.Name) (contains "gpuhook" .Release.Name) }}
{{- end }}

{{- define "gpuhook.selector" -}}
app.kubernetes.io/name: gpuhook
app.kubernetes.io/instance: {{ print .Release.Name (get . "suffix") | quote }}
{{- end }}

{{- define "gpuhook.labels" -}}
{{ include "gpuhook.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* `helm upgrade --reuse-values` leaves out each value that the earlier chart did not have. */}}
{{- define "gpuhook.mode" -}}
{{ if .Values.auditOnly }}audit{{ else if eq (toString .Values.engineHook) "false" }}plugin{{ else }}hook{{ end }}
{{- end }}

{{/* The user's affinity, with the canary's label required or ruled out in each of its terms. */}}
{{- define "gpuhook.affinity" -}}
{{- $key := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $ours := dict "key" "gpuhook/canary" "operator" (ternary "DoesNotExist" "Exists" (empty .suffix)) }}
{{- $affinity := deepCopy .Values.affinity }}
{{- $terms := dig "nodeAffinity" $key "nodeSelectorTerms" (list dict) $affinity }}
{{- range $terms }}
{{- $_ := set . "matchExpressions" (append (.matchExpressions | default list) $ours) }}
{{- end }}
{{- mergeOverwrite $affinity (dict "nodeAffinity" (dict $key (dict "nodeSelectorTerms" $terms))) | toJson }}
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
