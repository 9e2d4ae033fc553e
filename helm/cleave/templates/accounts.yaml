{{- /* The services have no rights at all. The controller has those of its calls, by name where RBAC allows. */ -}}
{{- $name := include "cleave.name" . }}
{{- $account := .Values.serviceAccount | default dict }}
{{- if dig "create" true $account }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "cleave.account" . | quote }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "cleave.labels" (list . "services") | nindent 4 }}
  {{- with $account.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
{{- end }}
{{- if .Values.controller.enabled }}
{{- $metadata := include "cleave.metadata" (list . "controller") | nindent 2 }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- $metadata }}
---
# Made here, so that the controller needs no right to create Leases and none outlives the release.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata: {{- $metadata }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- $metadata }}
rules:
  - apiGroups: [apps]
    resources: [deployments/scale]
    resourceNames:
      {{- range include "cleave.fleets" . | fromJsonArray }}
      - {{ .deployment }}
      {{- end }}
    verbs: [get, patch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}-controller]
    verbs: [get, update]
  # The patch marks the idlest pods for removal.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-controller}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-controller, namespace: {{ quote .Release.Namespace }}}
{{- end }}
