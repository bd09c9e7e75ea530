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

# The user and group of every process, and so of every file in the shared volume. They must be able
# to write the teams' folders and `cache` there: the chart changes no owner in it.
user: 10001
group: 10001
supplementalGroups: []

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
    # Own this volume through fsGroup, where no init container may run as root. Some storage drivers
    # then re-own all of the shared volume too.
    useFsGroup: false
  serviceType: ClusterIP
  # A Secret of hub tokens. A team names its key as `hub_token_file: /etc/temper/hub/KEY`.
  hubTokensSecret: ""
  # A Secret of other files that teams name, as in `secret_file: /etc/temper/secrets/KEY`.
  filesSecret: ""
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  nodeSelector: {}
  extraArgs: []

worker:
  # At most one runs on a node. Default: as many as there are nodes that match, when Helm runs.
  replicas: null
  # How many of its node's GPUs each takes.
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
