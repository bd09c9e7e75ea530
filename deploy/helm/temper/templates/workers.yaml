{{- $labels := include "temper.labels" (list . "worker") }}
{{- $worker := .Values.worker }}
{{- $confinement := include "temper.confinement" (ternary list (list "IPC_LOCK") (empty $worker.rdma.resource)) }}
{{- $secret := include "temper.tokenSecret" . }}
{{- with lookup "v1" "Secret" .Release.Namespace $secret }}
{{- if not (dig "data" "token" "" . | b64dec | trim) }}
{{- fail (printf "the Secret %s has no token; delete it, and create it again from `temper token create`" $secret) }}
{{- end }}
{{- end }}
# Not a DaemonSet, since `kubectl drain` leaves those running.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-worker
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ include "temper.workerCount" . }}
  # A node's GPUs have room for one worker, so the old one goes first.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{ toJson $worker.podAnnotations }}
    spec:
      {{- include "temper.pod" . | nindent 6 }}
      nodeSelector: {{ toJson $worker.nodeSelector }}
      tolerations: {{ toJson $worker.tolerations }}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- $labels | nindent 18 }}
      terminationGracePeriodSeconds: {{ int $worker.graceSeconds }}
      {{- if $worker.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- if and $worker.rdma.resource (ne (int .Values.user) 0) }}
      # IPC_LOCK has an effect for root alone, and a pod cannot raise its own limit on locked memory.
      initContainers:
        - name: check-locked-memory
          image: {{ include "temper.image" . | quote }}
          command:
            - bash
            - -c
            - >-
              [ "$(ulimit -l)" = unlimited ] || {
              echo "RDMA must lock memory; set LimitMEMLOCK=infinity on this node's container runtime, or user=0";
              exit 1; }
          terminationMessagePolicy: FallbackToLogsOnError
          {{- $confinement | nindent 10 }}
      {{- end }}
      containers:
        - name: worker
          image: {{ include "temper.image" . | quote }}
          command:
            - temper-worker
            - --controller={{ .Release.Name }}-controller:7470
            - --name=$(NODE_NAME)
            - --address=$(POD_IP)
            - --metrics-listen=0.0.0.0:7472
            - --public-metrics
            - --state-dir=/var/lib/temper/worker
            - --cache-dir={{ .Values.shared.path }}/cache
            - {{ if .Values.tlsSecret }}--ca=/etc/temper/tls/ca.crt{{ else }}--insecure{{ end }}
            - --token-file=/etc/temper/token/token
          args: {{ toJson $worker.extraArgs }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: HOME, value: /var/lib/temper}
            {{- range $worker.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 7472}
          {{- include "temper.liveness" . | nindent 10 }}
          resources:
            requests: {{ toJson $worker.requests }}
            limits:
              nvidia.com/gpu: {{ int $worker.gpus }}
              {{- with $worker.rdma.resource }}
              {{ . }}: {{ int $worker.rdma.count }}
              {{- end }}
          {{- $confinement | nindent 10 }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/temper}
            - {name: shared, mountPath: {{ .Values.shared.path | quote }}}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /etc/temper/tls, readOnly: true}
            {{- end }}
            - {name: token, mountPath: /etc/temper/token, readOnly: true}
      volumes:
        {{- include "temper.sharedVolume" . | nindent 8 }}
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ $worker.sharedMemory | quote }}}}
        {{- with .Values.tlsSecret }}
        # Workers get the authority, and never the controller's key.
        - {name: tls, secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}}
        {{- end }}
        - {name: token, secret: {secretName: {{ quote $secret }}, items: [{key: token, path: token}]}}
