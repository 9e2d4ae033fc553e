{{/*
The models of a release. Each has values of the same shape as the chart's, so a template that takes (list $ role) serves
any of them, given (set (omit $ "Values") "Values" MODEL) in place of $.
*/}}

{{/* As JSON: the values of `model`, and of each of `models`, with its `name` and the `prefix` of its components. */}}
{{- define "cleave.models" -}}
{{- $common := omit .Values "models" | deepCopy -}}
{{- $_ := set $common "kvTiers" ($common.kvTiers | default (dict "disk" dict)) -}}
{{- $models := list -}}
{{- with .Values.model -}}
  {{- $name := dig "settings" "served-model-name" ($.Values.settings | dig "served-model-name" list) $.Values.preprocessor | first | default . -}}
  {{- $name = dig "settings" "deployment" $.Values.settings.deployment $.Values.preprocessor | default $name -}}
  {{- $models = append $models (set (deepCopy $common) "name" $name) -}}
{{- end -}}
{{- $ofOne := .Files.Get "files/of_one_model.yaml" | fromYamlArray -}}
{{- range $entry := .Values.models -}}
  {{- $given := $entry.settings | default dict -}}
  {{- $names := get $given "served-model-name" | default list | concat (list $entry.name) | compact | uniq | default (list $entry.model) -}}
  {{- $own := pick $entry "preprocessor" "postprocessor" "prefill" "decode" "controller" "kvTiers" | deepCopy | mergeOverwrite (deepCopy $common) -}}
  {{- range $role := list "preprocessor" "postprocessor" "prefill" "decode" -}}
    {{- $settings := dict -}}
    {{- range list $common.settings (get $common $role).settings -}}
      {{- range $flag, $value := . }}{{ if not (has $flag $ofOne) }}{{ $_ := set $settings $flag $value }}{{ end }}{{ end -}}
    {{- end -}}
    {{- range list $given (dig $role "settings" dict $entry) (dict "served-model-name" $names "deployment" (first $names)) -}}
      {{- range $flag, $value := . }}{{ $_ := set $settings $flag $value }}{{ end -}}
    {{- end -}}
    {{- $_ := set (get $own $role) "settings" $settings -}}
  {{- end -}}
  {{- $short := regexReplaceAll "[^a-z0-9]+" (first $names | base | lower) "-" | trimAll "-" | trunc 49 | trimSuffix "-" -}}
  {{- range $key, $value := dict "model" $entry.model "revision" ($entry.revision | default "") "settings" dict "name" (first $names) "prefix" (printf "%s-" $short) -}}
    {{- $_ := set $own $key $value -}}
  {{- end -}}
  {{- $models = append $models $own -}}
{{- end -}}
{{- toJson $models -}}
{{- end -}}

{{/* The roles of one model's workers, and of all its services. */}}
{{- define "cleave.workers" -}}
{{- compact (list (ternary "prefill" "" .Values.prefill.enabled) (ternary "decode" "" .Values.decode.enabled)) | toJson -}}
{{- end -}}

{{- define "cleave.modelRoles" -}}
{{- concat (compact (list "preprocessor" (ternary "postprocessor" "" .Values.decode.enabled))) (include "cleave.workers" . | fromJsonArray) | toJson -}}
{{- end -}}

{{/* All that runs `cleave ROLE`, as pairs of a role and its model's values. The whole cluster's roles have none. */}}
{{- define "cleave.services" -}}
{{- $services := list (list "gateway" nil) -}}
{{- if .Values.controller.enabled }}{{ $services = append $services (list "controller" nil) }}{{ end -}}
{{- range $model := include "cleave.models" . | fromJsonArray -}}
  {{- range include "cleave.modelRoles" (dict "Values" $model) | fromJsonArray -}}
    {{- $services = append $services (list . $model) -}}
  {{- end -}}
{{- end -}}
{{- toJson $services -}}
{{- end -}}

{{/* The workers of each model and role, as the controller's --fleet takes them. */}}
{{- define "cleave.fleets" -}}
{{- $fleets := list -}}
{{- range $model := include "cleave.models" . | fromJsonArray -}}
  {{- range $role := include "cleave.workers" (dict "Values" $model) | fromJsonArray -}}
    {{- $values := get $model $role -}}
    {{- $name := printf "%s-%s" (include "cleave.name" $) (include "cleave.component" (list (dict "Values" $model) $role)) -}}
    {{- $fleet := dict "deployment" $name "role" $role "model" $model.name "min" $values.replicas "max" $values.maxReplicas "gpus" $values.gpus -}}
    {{- range $flag, $value := $model.controller.settings -}}
      {{- if ne (toJson $value) (get $.Values.controller.settings $flag | toJson) }}{{ $_ := set $fleet $flag $value }}{{ end -}}
    {{- end -}}
    {{- $fleets = append $fleets $fleet -}}
  {{- end -}}
{{- end -}}
{{- toJson $fleets -}}
{{- end -}}
