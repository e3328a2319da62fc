{{- /* A pod cannot tell an uninstall from its own deletion, so this Job tells each. */ -}}
{{- $name := include "gpuhook.name" . -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "gpuhook.beforeUninstall" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "gpuhook.beforeUninstall" . | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [{{ $name }}, {{ $name }}-canary]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "gpuhook.beforeUninstall" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-leave}
subjects: [{kind: ServiceAccount, name: {{ $name }}-leave, namespace: {{ .Release.Namespace | quote }}}]
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "gpuhook.beforeUninstall" . | nindent 2 }}
spec:
  backoffLimit: 2
  activeDeadlineSeconds: 280
  template:
    spec:
      serviceAccountName: {{ $name }}-leave
      restartPolicy: Never
      enableServiceLinks: false
      dnsPolicy: Default
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      tolerations: {{ toJson .Values.tolerations }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      containers:
        - name: leave
          image: {{ include "gpuhook.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [leave, {{ $name }}-canary, {{ $name }}]
          securityContext:
            {{- if not (include "gpuhook.openshift" .) }}
            runAsUser: 65534
            {{- end }}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
