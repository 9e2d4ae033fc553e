{{- /* For the Prometheus operator: every pod's metrics, labelled with its role and release. */ -}}
{{- if .Values.serviceMonitor.enabled }}
{{- $it := list . "metrics" }}
apiVersion: v1
kind: Service
metadata: {{- include "cleave.metadata" $it | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "cleave.release" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "cleave.name" . }}-metrics
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge (include "cleave.selector" $it | fromYaml) .Values.serviceMonitor.labels (include "cleave.labels" $it | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "cleave.selector" $it | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], targetLabel: component}
        - {targetLabel: job, replacement: {{ printf "%s/%s" .Release.Namespace (include "cleave.name" .) | quote }}}
{{- end }}
