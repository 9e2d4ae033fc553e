{{- /* Each port admits only the roles that call it: the gateways, and those of its own model. */ -}}
{{- if .Values.networkPolicy.enabled }}
{{- $services := include "cleave.services" . | fromJsonArray }}
{{- $callers := dict
  "preprocessor" (dict "peers" (list "gateway" "prefill"))
  "postprocessor" (dict "peers" (list "gateway"))
  "decode" (dict "peers" (list "gateway" "postprocessor" "prefill" "decode") "kv" (list "prefill" "decode"))
  "prefill" (dict "peers" (list "gateway" "prefill" "decode") "kv" (list "prefill" "decode"))
}}
{{- $everyone := list }}
{{- range $services }}
  {{- $everyone = append $everyone (include "cleave.component" (list (dict "Values" (last . | default dict)) (first .))) }}
{{- end }}
{{- range include "cleave.ownRedis" . | empty | ternary $services (append $services (list "redis" nil)) }}
{{- $role := first . }}
{{- $own := set (omit $ "Values") "Values" (last . | default $.Values) }}
{{- $it := list $own $role }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "cleave.metadata" $it | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "cleave.selector" $it | nindent 6 }}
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
    {{- range $port, $roles := eq $role "redis" | ternary (dict "redis" $everyone) (get $callers $role | default dict) }}
    {{- $from := list }}
    {{- range $roles }}{{ $from = append $from (include "cleave.component" (list (eq . "gateway" | ternary $ $own) .)) }}{{ end }}
    {{- /* NIXL listens on ports of its own choice. */}}
    {{- if and (eq $port "kv") (eq (include "cleave.settings" $it | fromJson | dig "kv-transport" "") "nixl") }}
    - ports: [{protocol: TCP}]
    {{- else }}
    - ports: [{port: {{ $port }}}]
    {{- end }}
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
