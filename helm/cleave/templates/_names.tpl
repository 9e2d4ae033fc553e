{{/* Names, labels, and which parts a release has. A template that takes a role takes (list $ role). */}}

{{/* Short enough for "-postprocessor" to follow. */}}
{{- define "cleave.name" -}}
{{- $name := contains "cleave" .Release.Name | ternary .Release.Name (printf "%s-cleave" .Release.Name) -}}
{{- .Values.nameOverride | default $name | replace "." "-" | trunc 49 | trimSuffix "-" -}}
{{- end -}}

{{- define "cleave.release" -}}
app.kubernetes.io/name: cleave
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* A selector cannot change, so pods of `models` differ from those of `model` in a label that both have. */}}
{{- define "cleave.component" -}}
{{- (first .).Values.prefix | default "" }}{{ last . -}}
{{- end -}}

{{- define "cleave.selector" -}}
{{ include "cleave.release" (first .) }}
app.kubernetes.io/component: {{ include "cleave.component" . }}
{{- end -}}

{{- define "cleave.labels" -}}
{{- $ := first . -}}
{{- $chart := printf "%s-%s" $.Chart.Name $.Chart.Version | replace "+" "_" -}}
{{- $own := dict "app.kubernetes.io/version" $.Chart.AppVersion "app.kubernetes.io/managed-by" $.Release.Service "helm.sh/chart" $chart -}}
{{- merge (include "cleave.selector" . | fromYaml) $own ($.Values.commonLabels | default dict) | toYaml -}}
{{- end -}}

{{/* Pods do not carry the versions, so that a new chart restarts only what it changes. */}}
{{- define "cleave.podLabels" -}}
{{- $values := (first .).Values -}}
{{- merge (include "cleave.selector" . | fromYaml) ((get $values (last .)).podLabels | default dict) ($values.commonLabels | default dict) | toYaml -}}
{{- end -}}

{{- define "cleave.metadata" -}}
name: {{ include "cleave.name" (first .) }}-{{ include "cleave.component" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "cleave.labels" . | nindent 2 }}
{{- end -}}

{{- define "cleave.ownRedis" -}}
{{- if not (or .Values.redis.url .Values.redis.existingSecret) }}true{{ end -}}
{{- end -}}

{{- define "cleave.secret" -}}
{{- .Values.auth.existingSecret | default (printf "%s-secrets" (include "cleave.name" .)) -}}
{{- end -}}

{{- define "cleave.account" -}}
{{- (.Values.serviceAccount).name | default (printf "%s-services" (include "cleave.name" .)) -}}
{{- end -}}

{{- define "cleave.scheme" -}}
{{- (include "cleave.settings" (list . "gateway") | fromJson | dig "ssl-certfile" "") | empty | ternary "http" "https" -}}
{{- end -}}
