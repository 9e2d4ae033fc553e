{{- /* A Deployment and a disruption budget for each role, and of a model's roles for each model. */ -}}
{{- $name := include "cleave.name" . }}
{{- range include "cleave.services" . | fromJsonArray }}
{{- $role := first . }}
{{- $own := set (omit $ "Values") "Values" (last . | default $.Values) }}
{{- $it := list $own $role }}
{{- $values := get $own.Values $role }}
{{- $settings := include "cleave.settings" $it | fromJson }}
{{- $isController := eq $role "controller" }}
{{- $isWorker := has $role (list "prefill" "decode") }}
{{- $hasDiskTier := and $isWorker $own.Values.kvTiers.disk.enabled }}
{{- /* NCCL's buffers do not fit the 64 MiB that a container has by default. */}}
{{- $usesNccl := and $values.gpus (gt (dig "tensor-parallel-size" 1 $settings | int) 1) }}
{{- $sharedMemory := $values.sharedMemory | default (empty $usesNccl | ternary "" "1Gi") }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "cleave.metadata" $it | nindent 2 }}
spec:
  {{- /* What the controller scales has no count here, or an upgrade would undo its work. */}}
  {{- if not (and $isWorker $.Values.controller.enabled) }}
  replicas: {{ int $values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ int $.Values.rolloutDeadlineSeconds }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ toJson $values.rollout }}
  selector:
    matchLabels: {{- include "cleave.selector" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "cleave.podLabels" $it | nindent 8 }}
      {{- /* A secret given in the values restarts the pods that read it when it changes. */}}
      {{- $given := list $.Values.redis.url (eq $role "gateway" | ternary (list $.Values.auth.apiKeys $.Values.auth.adminApiKeys) "") (empty $settings.model | ternary "" $.Values.hub.token) }}
      annotations: {{- merge (dict "checksum/secrets" (toJson $given | sha256sum | trunc 12)) ($values.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      {{- include "cleave.pod" $it | nindent 6 }}
      serviceAccountName: {{ $isController | ternary (printf "%s-controller" $name) (include "cleave.account" $) | quote }}
      automountServiceAccountToken: {{ $isController }}
      {{- /* The delay and the drain, and time to say goodbye to clients and Redis. */}}
      terminationGracePeriodSeconds: {{ addf (dig "shutdown-delay" 0 $settings) (dig "grace-period" 20 $settings) 10 | ceil | int }}
      {{- with $.Values.spreadOver }}
      topologySpreadConstraints:
        {{- range . }}
        - topologyKey: {{ quote . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {{- include "cleave.selector" $it | nindent 14 }}
        {{- end }}
      {{- end }}
      {{- with include "cleave.addedContainers" (append $it "initContainers") }}
      initContainers: {{- trim . | nindent 8 }}
      {{- end }}
      containers:
        - name: {{ $role }}
          image: {{ include "cleave.image" $it }}
          {{- include "cleave.container" $ | nindent 10 }}
          command: [cleave]
          args: [{{ $role }}]
          env: {{- include "cleave.environment" $it | nindent 12 }}
          {{- with include "cleave.added" (append $it "envFrom") | fromJsonArray }}
          envFrom: {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            {{- range $flag, $port := dict "port" "http" "grpc-port" "grpc" "bind-port" "peers" "kv-port" "kv" "metrics-port" "metrics" }}
            {{- with get $settings $flag }}
            - {name: {{ $port }}, containerPort: {{ int . }}}
            {{- end }}
            {{- end }}
          {{- include "cleave.probes" $it | nindent 10 }}
          {{- $resources := deepCopy ($values.resources | default dict) }}
          {{- with $values.gpus }}
          {{- $_ := merge $resources (dict "limits" (dict $.Values.gpuResource .)) }}
          {{- end }}
          {{- with $more := include "cleave.hostTierBytes" $it | int64 }}
          {{- range $resources }}
          {{- if .memory }}{{ $_ := set . "memory" (include "cleave.bytes" .memory | add $more | toString) }}{{ end }}
          {{- end }}
          {{- end }}
          resources: {{- toYaml $resources | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $settings.model }}
            - {name: cache, mountPath: /cache}
            {{- end }}
            {{- if $hasDiskTier }}
            - {name: kv-tier, mountPath: /kv}
            {{- end }}
            {{- if $sharedMemory }}
            - {name: shm, mountPath: /dev/shm}
            {{- end }}
            {{- if and $.Values.volumeMounts (not $isController) }}
            {{- toYaml $.Values.volumeMounts | nindent 12 }}
            {{- end }}
        {{- with include "cleave.addedContainers" (append $it "sidecars") }}
        {{- trim . | nindent 8 }}
        {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $settings.model }}
        - name: cache
          {{- if or $.Values.cache.existingClaim $.Values.cache.persistent }}
          persistentVolumeClaim: {claimName: {{ $.Values.cache.existingClaim | default (printf "%s-cache" $name) | quote }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- end }}
        {{- if $hasDiskTier }}
        - name: kv-tier
          {{- include "cleave.diskTierVolume" $own | nindent 10 }}
        {{- end }}
        {{- with $sharedMemory }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ toJson . }}}
        {{- end }}
        {{- if and $.Values.volumes (not $isController) }}
        {{- toYaml $.Values.volumes | nindent 8 }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "cleave.metadata" $it | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $values.maxDisrupted }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "cleave.selector" $it | nindent 6 }}
{{- end }}
