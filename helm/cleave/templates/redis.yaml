{{- /* One Redis with no disk: it holds only what the members send again within a heartbeat. */ -}}
{{- if include "cleave.ownRedis" . }}
{{- $it := list . "redis" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "cleave.metadata" $it | nindent 2 }}
spec:
  replicas: 1
  # The cluster serves without Redis, but two behind one Service would each know half of it.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "cleave.selector" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "cleave.podLabels" $it | nindent 8 }}
      {{- with .Values.redis.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "cleave.pod" $it | nindent 6 }}
      serviceAccountName: {{ include "cleave.account" . | quote }}
      automountServiceAccountToken: false
      containers:
        - name: redis
          {{- with .Values.redis.image }}
          image: {{ empty .digest | ternary (printf "%s:%s" .repository .tag) (printf "%s@%s" .repository .digest) | quote }}
          {{- end }}
          {{- include "cleave.container" . | nindent 10 }}
          command: [redis-server]
          args: [--bind, $(POD_IP), --port, "6379", --requirepass, $(REDIS_PASSWORD), --save, "", --appendonly, "no"]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- include "cleave.fromSecret" (list "REDIS_PASSWORD" (include "cleave.secret" .) "redis-password") | nindent 12 }}
          ports:
            - {name: redis, containerPort: 6379}
          startupProbe:
            tcpSocket: {port: redis}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: redis}
          resources: {{- toYaml .Values.redis.resources | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "cleave.metadata" $it | nindent 2 }}
spec:
  selector: {{- include "cleave.selector" $it | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
