{{- /* How clients reach the gateways. The other roles have no Service: members dial one another's pods. */ -}}
{{- $it := list . "gateway" }}
{{- $service := printf "%s-gateway" (include "cleave.name" .) }}
apiVersion: v1
kind: Service
metadata:
  {{- include "cleave.metadata" $it | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "cleave.selector" $it | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http, appProtocol: {{ include "cleave.scheme" . }}}
    - {name: grpc, port: {{ int .Values.service.grpcPort }}, targetPort: grpc}
{{- with .Values.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "cleave.metadata" $it | nindent 2 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}
  {{- end }}
  rules:
    - http:
        paths:
          - path: {{ .path | default "/" | quote }}
            pathType: {{ .pathType | default "Prefix" }}
            backend:
              service: {name: {{ $service }}, port: {name: http}}
      {{- with .host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}
{{- end }}
{{- if .Values.httpRoute.enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{- include "cleave.metadata" $it | nindent 2 }}
spec:
  parentRefs: {{- toYaml .Values.httpRoute.parentRefs | nindent 4 }}
  {{- with .Values.httpRoute.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - backendRefs:
        - {name: {{ $service }}, port: {{ int .Values.service.port }}}
      # No limit: some proxies would otherwise end a stream after 15 seconds.
      timeouts: {request: 0s}
{{- end }}
