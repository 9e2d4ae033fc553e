{{- /* Each port admits only the roles that call it. */ -}}
{{- if .Values.networkPolicy.enabled }}
{{- $roles := include "cleave.roles" . | fromJsonArray }}
{{- $callers := dict
  "preprocessor" (dict "peers" (list "gateway" "prefill"))
  "postprocessor" (dict "peers" (list "gateway"))
  "decode" (dict "peers" (list "postprocessor"))
  "prefill" (dict "peers" (list "gateway" "decode") "kv" (list "decode"))
  "redis" (dict "redis" $roles)
}}
{{- range $role := append $roles (include "cleave.ownRedis" . | empty | ternary "" "redis") | compact }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "cleave.metadata" (list $ $role) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "cleave.selector" (list $ $role) | nindent 6 }}
  policyTypes: [Ingress{{ if eq $role "redis" }}, Egress{{ end }}]
  ingress:
    {{- if eq $role "gateway" }}
    - ports: [{port: http}, {port: grpc}]
      {{- with $.Values.networkPolicy.clients }}
      from:
        {{- toYaml . | nindent 8 }}
        - podSelector:
            matchLabels: {{- include "cleave.selector" (list $ "test") | nindent 14 }}
      {{- end }}
    {{- end }}
    {{- range $port, $from := get $callers $role | default dict }}
    - ports: [{port: {{ $port }}}]
      from:
        - podSelector:
            matchLabels: {{- include "cleave.release" $ | nindent 14 }}
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: {{ toJson $from }}}
    {{- end }}
    {{- if and (ne $role "redis") $.Values.networkPolicy.monitors }}
    - ports: [{port: metrics}]
      from: {{- toYaml $.Values.networkPolicy.monitors | nindent 8 }}
    {{- end }}
{{- end }}
{{- end }}
