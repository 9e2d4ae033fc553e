{{- /* The secrets that the chart draws, and those of outside services that were given as values. */ -}}
{{- if not .Values.auth.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "cleave.secret" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata: {{- include "cleave.metadata" (list . "secrets") | nindent 2 }}
data:
  {{- /* The drawn key is kept apart, so that keys taken out of the values stop working. */}}
  {{- $data := dict }}
  {{- range list "cluster-secret" "redis-password" "drawn-api-key" }}
  {{- $_ := set $data . (get $kept . | default (randAlphaNum 40 | b64enc)) }}
  {{- end }}
  {{- $_ := set $data "api-key" (join "," .Values.auth.apiKeys | b64enc | default (get $data "drawn-api-key")) }}
  {{- with .Values.auth.adminApiKeys }}{{ $_ := set $data "admin-api-key" (join "," . | b64enc) }}{{ end }}
  {{- toYaml $data | nindent 2 }}
{{- end }}
{{- if or .Values.redis.url .Values.hub.token }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "cleave.metadata" (list . "outside") | nindent 2 }}
data:
  {{- with .Values.redis.url }}
  url: {{ trim . | b64enc | quote }}
  {{- end }}
  {{- with .Values.hub.token }}
  token: {{ trim . | b64enc | quote }}
  {{- end }}
{{- end }}
