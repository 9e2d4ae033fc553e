{{- /* Values that are each well formed, and do not work together. */ -}}
{{- if not (or .Values.model .Values.models) }}
  {{- fail "model is needed: --set model=HuggingFaceTB/SmolLM2-135M-Instruct" }}
{{- end }}
{{- if not (regexMatch "^[a-z]" (include "cleave.name" .)) }}
  {{- fail "A Service's name begins with a letter: choose another release name, or set nameOverride." }}
{{- end }}
{{- if not .Values.model }}
  {{- range $flag := .Files.Get "files/of_one_model.yaml" | fromYamlArray }}
    {{- range list $.Values $.Values.preprocessor $.Values.postprocessor $.Values.prefill $.Values.decode }}
      {{- if or (get (.settings | default dict) $flag) (get . $flag) }}
        {{- fail (printf "%s describes one model: move it into an entry of models." $flag) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $gpus := 0 }}
{{- $names := list }}
{{- $prefixes := list }}
{{- $hasDiskTier := false }}
{{- $hasKvVolume := false }}
{{- range $model := include "cleave.models" . | fromJsonArray }}
  {{- $own := set (omit $ "Values") "Values" $model }}
  {{- $about := empty $.Values.models | ternary "" (printf "%s: " $model.name) }}
  {{- range include "cleave.settings" (list $own "preprocessor") | fromJson | dig "served-model-name" list | default (list $model.model) | uniq }}
    {{- if has . $names }}{{ fail (printf "Two models are called %s. Give each a name of its own." .) }}{{ end }}
    {{- $names = append $names . }}
  {{- end }}
  {{- if has $model.prefix (append $prefixes "-") }}
    {{- fail (printf "%sgive it a name whose last part has letters or digits that no other model's has, to name its pods by." $about) }}
  {{- end }}
  {{- $prefixes = append $prefixes $model.prefix }}
  {{- range $role := include "cleave.workers" $own | fromJsonArray }}
    {{- $fleet := get $model $role }}
    {{- $settings := include "cleave.settings" (list $own $role) | fromJson }}
    {{- $ranks := dig "tensor-parallel-size" 1 $settings | int }}
    {{- if and $fleet.gpus (gt $ranks (int $fleet.gpus)) }}
      {{- fail (printf "%s%s.gpus is %d, but its tensor-parallel-size of %d needs a GPU for each rank." $about $role (int $fleet.gpus) $ranks) }}
    {{- end }}
    {{- if and $.Values.controller.enabled (gt (int $fleet.replicas) (int $fleet.maxReplicas)) }}
      {{- fail (printf "%s%s.replicas is above %s.maxReplicas." $about $role $role) }}
    {{- end }}
    {{- $gpus = mul $fleet.replicas $fleet.gpus | add $gpus }}
  {{- else }}
    {{- fail (printf "%sprefill.enabled and decode.enabled are both false, so nothing would run the model." $about) }}
  {{- end }}
  {{- $hasDiskTier = or $hasDiskTier $model.kvTiers.disk.enabled }}
  {{- $hasKvVolume = or $hasKvVolume $model.kvTiers.disk.persistent $model.kvTiers.disk.existingClaim }}
{{- end }}
{{- if and $hasKvVolume (not $hasDiskTier) }}
  {{- fail "The volume of kvTiers.disk has no effect without kvTiers.disk.enabled." }}
{{- end }}
{{- if .Values.controller.enabled }}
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
{{- with .Values.serviceAccount }}
  {{- if and (not (dig "create" true .)) (or .annotations (not .name)) }}
    {{- fail "With serviceAccount.create=false, give the name of your own account, and annotate that yourself." }}
  {{- end }}
{{- end }}
{{- $pinned := dict }}
{{- range include "cleave.services" . | fromJsonArray }}
  {{- $it := list (dict "Values" (last . | default $.Values)) (first .) }}
  {{- if include "cleave.commonDigest" $it }}{{ $_ := set $pinned (include "cleave.repository" $it) true }}{{ end }}
{{- end }}
{{- if gt (len $pinned) 1 }}
  {{- fail (printf "image.digest names one image, but the roles run %s. Give them ROLE.image.digest." (keys $pinned | sortAlpha | join " and ")) }}
{{- end }}
