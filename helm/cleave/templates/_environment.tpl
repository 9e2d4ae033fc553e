{{/* A role's settings, as the variables of its container. */}}

{{/* As JSON, by flag: the chart's own, then those of `settings` that the role reads, then the role's. */}}
{{- define "cleave.settings" -}}
{{- $ := first . -}}
{{- $role := last . -}}
{{- $values := get $.Values $role -}}
{{- $name := include "cleave.name" $ -}}
{{- $settings := dict "cluster-name" (printf "%s.%s" $name $.Release.Namespace) "metrics-port" 9090 -}}
{{- if eq $role "gateway" -}}
  {{- $_ := merge $settings (dict "host" "0.0.0.0" "port" 8000 "grpc-port" 8001) -}}
  {{- if $.Values.models }}{{ $_ := set $settings "default-model" (include "cleave.models" $ | fromJsonArray | first).name }}{{ end -}}
{{- else if eq $role "controller" -}}
  {{- $_ := merge $settings (dict "namespace" $.Release.Namespace "lease" (printf "%s-controller" $name) "fleet" (include "cleave.fleets" $ | fromJsonArray)) -}}
{{- else -}}
  {{- $_ := merge $settings (dict "model" $.Values.model "revision" $.Values.revision "bind-port" 8100) -}}
{{- end -}}
{{- if has $role (list "prefill" "decode") -}}
  {{- $_ := set $settings "kv-port" 8101 -}}
  {{- with include "cleave.hostTierBytes" . | int64 }}{{ $_ := set $settings "kv-host-bytes" . }}{{ end -}}
  {{- /* The volume's root is not the worker's own, and a tenth is left for the file system and for writes under way. */ -}}
  {{- if $.Values.kvTiers.disk.enabled -}}
    {{- $_ := merge $settings (dict "kv-disk-dir" "/kv/blocks" "kv-disk-bytes" (div (include "cleave.bytes" $.Values.kvTiers.disk.size | mul 9) 10)) -}}
  {{- end -}}
{{- end -}}
{{- $readers := $.Files.Get "files/readers.yaml" | fromYaml -}}
{{- range $given := list $.Values.settings $values.settings -}}
  {{- range $flag, $value := $given -}}
    {{- if has $role (get $readers $flag) }}{{ $_ := set $settings $flag $value }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- /* A list of hosts does not shut out the names that the chart itself gives the gateways. */ -}}
{{- with get $settings "allowed-hosts" -}}
  {{- $service := printf "%s-gateway" $name -}}
  {{- $full := printf "%s.%s" $service $.Release.Namespace -}}
  {{- $hosts := concat . (list $service $full (printf "%s.svc" $full) (printf "%s.svc.cluster.local" $full)) -}}
  {{- if $.Values.ingress.enabled }}{{ $hosts = append $hosts $.Values.ingress.host }}{{ end -}}
  {{- if $.Values.httpRoute.enabled }}{{ $hosts = concat $hosts $.Values.httpRoute.hostnames }}{{ end -}}
  {{- $_ := set $settings "allowed-hosts" (compact $hosts | uniq) -}}
{{- end -}}
{{- toJson $settings -}}
{{- end -}}

{{/* Takes (list variable secret key). */}}
{{- define "cleave.fromSecret" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 }}}
{{- end -}}

{{- define "cleave.environment" -}}
{{- $ := first . -}}
{{- $role := last . -}}
{{- $values := get $.Values $role -}}
{{- $name := include "cleave.name" $ -}}
{{- $secret := include "cleave.secret" $ -}}
{{- $settings := include "cleave.settings" . | fromJson -}}
- name: CLEAVE_BIND_HOST
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
{{- range $flag, $value := $settings }}
{{- $text := kindIs "string" $value | ternary $value (toJson $value) }}
{{- if and (kindIs "slice" $value) (not (contains "{" $text)) }}{{ $text = join "," $value }}{{ end }}
{{- if and $text (not (kindIs "invalid" $value)) }}
- name: CLEAVE_{{ $flag | upper | replace "-" "_" }}
  {{- /* Kubernetes would expand $(NAME), secrets included. */}}
  value: {{ $text | replace "$" "$$" | toJson }}
{{- end }}
{{- end }}
{{- if and (has $role (list "prefill" "decode")) (not $settings.threads) (ne (toString $settings.device) "gpu") (dig "resources" "requests" "cpu" "" $values) }}
- name: CLEAVE_THREADS
  valueFrom:
    resourceFieldRef: {resource: requests.cpu, divisor: "1"}
{{- end }}
{{- if include "cleave.ownRedis" $ }}
{{ include "cleave.fromSecret" (list "CLEAVE_REDIS_PASSWORD" $secret "redis-password") }}
- name: CLEAVE_REDIS_URL
  value: redis://{{ $name }}-redis:6379
{{- else }}
{{ include "cleave.fromSecret" (list "CLEAVE_REDIS_URL" ($.Values.redis.existingSecret | default (printf "%s-outside" $name)) "url") }}
{{- end }}
{{- if ne $role "controller" }}
{{ include "cleave.fromSecret" (list "CLEAVE_CLUSTER_SECRET" $secret "cluster-secret") }}
{{- end }}
{{- if and (eq $role "gateway") $.Values.auth.enabled }}
{{ include "cleave.fromSecret" (list "CLEAVE_API_KEY" $secret "api-key") }}
{{- end }}
{{- if and (eq $role "gateway") (or $.Values.auth.adminApiKeys $.Values.auth.existingSecret) }}
- name: CLEAVE_ADMIN_API_KEY
  valueFrom:
    secretKeyRef: {name: {{ quote $secret }}, key: admin-api-key, optional: true}
{{- end }}
{{- if $settings.model }}
- {name: HOME, value: /cache}
- {name: HF_HOME, value: /cache/huggingface}
{{- if or $.Values.hub.token $.Values.hub.existingSecret }}
{{ include "cleave.fromSecret" (list "HF_TOKEN" ($.Values.hub.existingSecret | default (printf "%s-outside" $name)) "token") }}
{{- end }}
{{- end }}
{{- with include "cleave.added" (append . "env") | fromJsonArray }}
{{ toYaml . }}
{{- end }}
{{- end -}}
