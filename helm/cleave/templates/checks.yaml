{{- /* Values that are each well formed, and do not work together. */ -}}
{{- if not .Values.model }}
  {{- fail "model is needed: --set model=HuggingFaceTB/SmolLM2-135M-Instruct" }}
{{- end }}
{{- if not (regexMatch "^[a-z]" (include "cleave.name" .)) }}
  {{- fail "A Service's name begins with a letter: choose another release name, or set nameOverride." }}
{{- end }}
{{- $workers := include "cleave.workers" . | fromJsonArray }}
{{- if not $workers }}
  {{- fail "prefill.enabled and decode.enabled are both false, so nothing would run the model." }}
{{- end }}
{{- range $role := $workers }}
  {{- $gpus := int (get $.Values $role).gpus }}
  {{- $ranks := include "cleave.settings" (list $ $role) | fromJson | dig "tensor-parallel-size" 1 | int }}
  {{- if and $gpus (gt $ranks $gpus) }}
    {{- fail (printf "%s.gpus is %d, but its tensor-parallel-size of %d needs a GPU for each rank." $role $gpus $ranks) }}
  {{- end }}
{{- end }}
{{- if .Values.controller.enabled }}
  {{- $gpus := 0 }}
  {{- range $role := $workers }}
    {{- $fleet := get $.Values $role }}
    {{- if gt (int $fleet.replicas) (int $fleet.maxReplicas) }}
      {{- fail (printf "%s.replicas is above %s.maxReplicas." $role $role) }}
    {{- end }}
    {{- $gpus = mul $fleet.replicas $fleet.gpus | add $gpus }}
  {{- end }}
  {{- with include "cleave.settings" (list . "controller") | fromJson | dig "gpu-budget" 0 }}
    {{- if not $gpus }}
      {{- fail "controller.settings.gpu-budget has no effect unless prefill.gpus or decode.gpus is set." }}
    {{- else if gt $gpus (int .) }}
      {{- fail (printf "controller.settings.gpu-budget is less than the %d GPUs of the fewest workers." $gpus) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if and .Values.auth.apiKeys (or .Values.auth.existingSecret (not .Values.auth.enabled)) }}
  {{- fail "auth.apiKeys has no effect with auth.existingSecret, or without auth.enabled." }}
{{- end }}
{{- if and .Values.auth.adminApiKeys .Values.auth.existingSecret }}
  {{- fail "auth.adminApiKeys has no effect with auth.existingSecret: put `admin-api-key` in that Secret." }}
{{- end }}
{{- if and .Values.redis.url .Values.redis.existingSecret }}
  {{- fail "Give redis.url or redis.existingSecret, not both." }}
{{- end }}
{{- if and .Values.hub.token .Values.hub.existingSecret }}
  {{- fail "Give hub.token or hub.existingSecret, not both." }}
{{- end }}
{{- if and .Values.httpRoute.enabled (not .Values.httpRoute.parentRefs) }}
  {{- fail "httpRoute.parentRefs is needed: the Gateway that the route attaches to." }}
{{- end }}
{{- if and .Values.ingress.enabled .Values.ingress.tlsSecret (not .Values.ingress.host) }}
  {{- fail "ingress.tlsSecret needs ingress.host." }}
{{- end }}
