{{- /* The model cache that all pods share. */ -}}
{{- if and .Values.cache.persistent (not .Values.cache.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "cleave.metadata" (list . "cache") | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [{{ quote .Values.cache.accessMode }}]
  {{- with .Values.cache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ toJson .Values.cache.size }}}
{{- end }}
