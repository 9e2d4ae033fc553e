{{/* Which image a role runs. Each template takes (list $ role). */}}

{{/* The release's digest, unless the role names a tag or digest of its own. */}}
{{- define "cleave.commonDigest" -}}
{{- $values := (first .).Values -}}
{{- $image := (get $values (last .)).image -}}
{{- if not (or $image.digest $image.tag) }}{{ $values.image.digest | default "" }}{{ end -}}
{{- end -}}

{{/* A digest names one image, and the workers' has every service. */}}
{{- define "cleave.repository" -}}
{{- $values := get (first .).Values (last .) -}}
{{- if $values.image.repository }}{{ $values.image.repository }}
{{- else if $values.gpus }}cleave-gpu
{{- else if or (has (last .) (list "prefill" "decode")) (include "cleave.commonDigest" .) }}cleave
{{- else }}cleave-frontend
{{- end -}}
{{- end -}}

{{- define "cleave.image" -}}
{{- $ := first . -}}
{{- $image := (get $.Values (last .)).image -}}
{{- $repository := list (trimSuffix "/" $.Values.image.registry) (include "cleave.repository" .) | compact | join "/" -}}
{{- with $image.digest | default (include "cleave.commonDigest" .) -}}
{{- printf "%s@%s" $repository . | quote -}}
{{- else -}}
{{- printf "%s:%s" $repository ($image.tag | default $.Values.image.tag | default $.Chart.AppVersion) | quote -}}
{{- end -}}
{{- end -}}
