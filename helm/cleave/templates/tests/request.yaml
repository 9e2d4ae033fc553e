{{- /* `helm test`: files/smoke.py, from a pod beside the cluster. */ -}}
apiVersion: v1
kind: Pod
metadata:
  {{- include "cleave.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "cleave.pod" (list . "gateway") | nindent 2 }}
  serviceAccountName: {{ include "cleave.account" . | quote }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: test
      image: {{ include "cleave.image" (list . "gateway") }}
      {{- include "cleave.container" . | nindent 6 }}
      command: [python, -c, {{ .Files.Get "files/smoke.py" | toJson }}]
      env:
        - name: URL
          value: {{ include "cleave.scheme" . }}://{{ include "cleave.name" . }}-gateway:{{ int .Values.service.port }}
        {{- $generates := dict }}
        {{- range $model := include "cleave.models" . | fromJsonArray }}
        {{- $names := include "cleave.settings" (list (set (omit $ "Values") "Values" $model) "preprocessor") | fromJson | dig "served-model-name" list }}
        {{- $_ := set $generates (first $names | default $model.model) $model.decode.enabled }}
        {{- end }}
        - {name: GENERATES, value: {{ toJson $generates | replace "$" "$$" | toJson }}}
        {{- if .Values.auth.enabled }}
        {{- include "cleave.fromSecret" (list "CLEAVE_API_KEY" (include "cleave.secret" .) "api-key") | nindent 8 }}
        {{- end }}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {memory: 256Mi}
