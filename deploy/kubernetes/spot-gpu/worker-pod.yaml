spec:
  nodeSelector:
    karpenter.sh/capacity-type: spot
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  terminationGracePeriodSeconds: 100 # within the notice that your cloud gives
