# The run outlives any worker but not the head, so the head stays off the spot nodes.
spec:
  nodeSelector:
    karpenter.sh/capacity-type: on-demand
  containers:
    - name: head
      resources:
        requests: {cpu: 2, memory: 6Gi}
        limits: {cpu: 2, memory: 6Gi}
