{{- /* The model cache that all pods share, and the disk tier that each model's workers do. */ -}}
{{- define "cleave.claim" -}}
accessModes: [{{ quote .accessMode }}]
{{- with .storageClass }}
storageClassName: {{ quote . }}
{{- end }}
resources:
  requests: {storage: {{ toJson .size }}}
{{- end -}}

{{- if and .Values.cache.persistent (not .Values.cache.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "cleave.metadata" (list . "cache") | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec: {{- include "cleave.claim" .Values.cache | nindent 2 }}
{{- end }}
{{- range $model := include "cleave.models" . | fromJsonArray }}
{{- $disk := $model.kvTiers.disk }}
{{- if and $disk.enabled $disk.persistent (not $disk.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "cleave.metadata" (list (set (omit $ "Values") "Values" $model) "kv") | nindent 2 }}
spec: {{- include "cleave.claim" $disk | nindent 2 }}
{{- end }}
{{- end }}
