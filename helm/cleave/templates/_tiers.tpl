{{/* The KV tiers below a worker's pool. */}}

{{/* A Kubernetes quantity in bytes. */}}
{{- define "cleave.bytes" -}}
{{- $text := kindIs "string" . | ternary . (toJson .) -}}
{{- $units := dict "m" 0.001 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- mulf (regexFind "^[0-9.]+" $text | default 0) (get $units (regexFind "[a-zA-Z]+$" $text) | default 1) | int64 -}}
{{- end -}}

{{/* Takes (list $ role). Only a worker on GPUs has this tier. */}}
{{- define "cleave.hostTierBytes" -}}
{{- $values := (first .).Values -}}
{{- if (get $values (last .)).gpus }}{{ include "cleave.bytes" ($values.kvTiers.hostMemory | default 0) }}{{ end -}}
{{- end -}}

{{/* Takes a model's $. */}}
{{- define "cleave.diskTierVolume" -}}
{{- $disk := .Values.kvTiers.disk -}}
{{- if or $disk.existingClaim $disk.persistent -}}
persistentVolumeClaim: {claimName: {{ $disk.existingClaim | default (printf "%s-%s" (include "cleave.name" .) (include "cleave.component" (list . "kv"))) | quote }}}
{{- else -}}
emptyDir: {sizeLimit: {{ toJson $disk.size }}}
{{- end -}}
{{- end -}}
