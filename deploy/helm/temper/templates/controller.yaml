{{- if not (or .Values.tlsSecret .Values.insecure) }}
{{- fail "set tlsSecret, or insecure=true on a network that you trust" }}
{{- end }}
{{- if not .Values.teams }}
{{- fail "set teams to at least one, with a folder in the shared volume" }}
{{- end }}
{{- $name := printf "%s-controller" .Release.Name }}
{{- $labels := include "temper.labels" (list . "controller") }}
# The controller reads this again when it changes, with no restart.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
data:
  controller.yaml: |
    version: 1
    {{- if .Values.tlsSecret }}
    tls: {certificate: /etc/temper/tls/tls.crt, key: /etc/temper/tls/tls.key}
    {{- end }}
    teams: {{ toJson .Values.teams }}
    limits: {{ toJson .Values.limits }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  type: {{ .Values.controller.serviceType }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: grpc, port: 7470, targetPort: grpc}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "temper.pod" . | nindent 6 }}
      {{- if .Values.controller.storage.useFsGroup }}
        fsGroup: {{ int .Values.group }}
        fsGroupChangePolicy: OnRootMismatch
      {{- else }}
      # A new volume belongs to root.
      initContainers:
        - name: own-state
          image: {{ include "temper.image" . | quote }}
          command: [chown, "{{ int .Values.user }}:{{ int .Values.group }}", /var/lib/temper]
          {{- include "temper.confinement" (list "CHOWN") | nindent 10 }}
            runAsNonRoot: false
            runAsUser: 0
          volumeMounts:
            - {name: state, mountPath: /var/lib/temper}
      {{- end }}
      nodeSelector: {{ toJson .Values.controller.nodeSelector }}
      containers:
        - name: controller
          image: {{ include "temper.image" . | quote }}
          command:
            - temper-controller
            - --listen=0.0.0.0:7470
            - --metrics-listen=0.0.0.0:7471
            - --public-metrics
            - --state-dir=/var/lib/temper/controller
            - --config=/etc/temper/config/controller.yaml
            {{- if not .Values.tlsSecret }}
            - --insecure
            {{- end }}
          args: {{ toJson .Values.controller.extraArgs }}
          ports:
            - {name: grpc, containerPort: 7470}
            - {name: metrics, containerPort: 7471}
          {{- include "temper.liveness" . | nindent 10 }}
          # Kubernetes' gRPC probe speaks no TLS.
          readinessProbe:
            tcpSocket: {port: grpc}
          resources: {{ toJson .Values.controller.resources }}
          {{- include "temper.confinement" list | nindent 10 }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/temper}
            - {name: shared, mountPath: {{ .Values.shared.path | quote }}}
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /etc/temper/config, readOnly: true}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /etc/temper/tls, readOnly: true}
            {{- end }}
            {{- if .Values.controller.hubTokensSecret }}
            - {name: hub, mountPath: /etc/temper/hub, readOnly: true}
            {{- end }}
            {{- if .Values.controller.filesSecret }}
            - {name: files, mountPath: /etc/temper/secrets, readOnly: true}
            {{- end }}
      volumes:
        {{- include "temper.sharedVolume" . | nindent 8 }}
        - {name: tmp, emptyDir: {}}
        - {name: config, configMap: {name: {{ $name }}}}
        {{- with .Values.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with .Values.controller.hubTokensSecret }}
        - {name: hub, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with .Values.controller.filesSecret }}
        - {name: files, secret: {secretName: {{ quote . }}}}
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.controller.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.controller.storage.size | quote }}
