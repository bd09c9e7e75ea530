{{- define "temper.image" -}}
{{ required "set image.repository" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* Takes a list of the root context and the component's name. */}}
{{- define "temper.labels" -}}
app.kubernetes.io/name: temper
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "temper.tokenSecret" -}}
{{ .Values.worker.tokenSecret | default (printf "%s-worker" .Release.Name) }}
{{- end }}

{{/* One for each node that matches, unless the values say. Without a cluster to ask, one. */}}
{{- define "temper.workerCount" -}}
{{- $count := 0 }}
{{- if kindIs "invalid" .Values.worker.replicas }}
{{- range $node := (lookup "v1" "Node" "" "").items }}
{{- $matches := true }}
{{- range $label, $value := $.Values.worker.nodeSelector }}
{{- $matches = and $matches (eq (get $node.metadata.labels $label) $value) }}
{{- end }}
{{- if $matches }}{{ $count = add1 $count }}{{ end }}
{{- end }}
{{- max 1 $count }}
{{- else }}
{{- int .Values.worker.replicas }}
{{- end }}
{{- end }}

{{/* Ends inside securityContext. It has no fsGroup, which would re-own every file of the share. */}}
{{- define "temper.pod" -}}
automountServiceAccountToken: false
# Else a Service called temper-controller would add variables that look like Temper's own.
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
securityContext:
  runAsNonRoot: {{ ne (int .Values.user) 0 }}
  runAsUser: {{ int .Values.user }}
  runAsGroup: {{ int .Values.group }}
  supplementalGroups: {{ toJson .Values.supplementalGroups }}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Takes the list of capabilities to add. */}}
{{- define "temper.confinement" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    add: {{ toJson . }}
{{- end }}

{{/* A scrape takes the daemon's main lock, so it fails if the daemon hangs. */}}
{{- define "temper.liveness" -}}
startupProbe:
  httpGet: {path: /metrics, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 60
livenessProbe:
  httpGet: {path: /metrics, port: metrics}
  periodSeconds: 30
  timeoutSeconds: 10
  failureThreshold: 6
{{- end }}

{{- define "temper.sharedVolume" -}}
- name: shared
  persistentVolumeClaim:
    claimName: {{ required "set shared.claim to a ReadWriteMany claim" .Values.shared.claim | quote }}
{{- end }}
