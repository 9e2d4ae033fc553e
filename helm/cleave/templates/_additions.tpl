{{/* What the values add to a role's pods: first the release's, which spare the controller, then the role's own. */}}

{{/* Takes (list $ role field), and gives that list as JSON. */}}
{{- define "cleave.added" -}}
{{- $values := (first .).Values -}}
{{- $role := index . 1 -}}
{{- $common := eq $role "controller" | ternary list (get $values (last .) | default list) -}}
{{- concat $common (get (get $values $role) (last .) | default list) | toJson -}}
{{- end -}}

{{/* Takes (list $ role field). They are as closed as the chart's own, unless they say otherwise. */}}
{{- define "cleave.addedContainers" -}}
{{- $closed := (include "cleave.container" (first .) | fromYaml).securityContext -}}
{{- range include "cleave.added" . | fromJsonArray }}
{{- $security := deepCopy $closed }}
{{- range $field, $value := .securityContext }}{{ $_ := set $security $field $value }}{{ end }}
- {{ set . "securityContext" $security | toJson }}
{{- end }}
{{- end -}}

{{/* Takes (list $ role). /live answers while the model loads, so no download is too slow for these. */}}
{{- define "cleave.probes" -}}
{{- $values := (first .).Values -}}
{{- $role := last . -}}
{{- $probes := dict
  "startupProbe" (dict "httpGet" (dict "path" "/live" "port" "metrics") "periodSeconds" 2 "timeoutSeconds" 5 "failureThreshold" 150)
  "readinessProbe" (dict "httpGet" (dict "path" "/health" "port" "metrics") "periodSeconds" 2 "timeoutSeconds" 5)
  "livenessProbe" (dict "httpGet" (dict "path" "/live" "port" "metrics") "periodSeconds" 10 "timeoutSeconds" 10 "failureThreshold" 6)
-}}
{{- range $kind, $probe := $probes -}}
  {{- range $given := list (eq $role "controller" | ternary dict (get $values $kind)) (get (get $values $role) $kind) | compact -}}
    {{- /* A probe has one handler. */ -}}
    {{- $handlers := list "httpGet" "tcpSocket" "exec" "grpc" -}}
    {{- range $handler := $handlers -}}
      {{- if hasKey $given $handler }}{{ range without $handlers $handler }}{{ $_ := unset $probe . }}{{ end }}{{ end -}}
    {{- end -}}
    {{- $_ := mergeOverwrite $probe (deepCopy $given) -}}
  {{- end -}}
{{- end -}}
{{- toYaml $probes -}}
{{- end -}}
