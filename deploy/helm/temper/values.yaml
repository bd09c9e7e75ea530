image:
  # Required: where you pushed the image that deploy/docker/Dockerfile builds.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  pullSecrets: []

# Required: a ReadWriteMany claim for models, data and outputs.
shared:
  claim: ""
  path: /shared

# The user and group of every process, and so of every file in the shared volume.
user: 10001
group: 10001

# Required: a Secret with tls.crt, tls.key and ca.crt, whose certificate names RELEASE-controller.
tlsSecret: ""
# Run without tlsSecret, so that tokens and data cross the network in the clear.
insecure: false

# Required, and as in the controller's file: [{name: search, folders: [/shared/search], quota: 16}].
teams: []
limits: {}

controller:
  storage:
    size: 10Gi
    className: ""
  serviceType: ClusterIP
  # A Secret of hub tokens. A team names its key as `hub_token_file: /etc/temper/hub/KEY`.
  hubTokensSecret: ""
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  nodeSelector: {}
  extraArgs: []

worker:
  # One worker runs on each node that matches, and takes this many of its GPUs.
  gpus: 8
  nodeSelector:
    nvidia.com/gpu.present: "true"
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # A Secret whose key `token` holds a worker's token. Default: RELEASE-worker.
  tokenSecret: ""
  requests: {cpu: "8", memory: 64Gi}
  # NCCL passes data through /dev/shm.
  sharedMemory: 16Gi
  # Time for the ranks to save when the pod is stopped.
  graceSeconds: 600
  hostNetwork: false
  rdma:
    # The device plugin's resource, such as rdma/hca. Empty: no RDMA.
    resource: ""
    count: 1
  podAnnotations: {}
  # Such as {name: NCCL_IB_HCA, value: mlx5}.
  env: []
  extraArgs: []
