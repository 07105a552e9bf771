# Each kind of pod gets the flavor that agrees with its nodeSelector.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: on-demand
spec:
  nodeLabels:
    karpenter.sh/capacity-type: on-demand
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: spot-gpu
spec:
  nodeLabels:
    karpenter.sh/capacity-type: spot
  nodeTaints:
    - {key: nvidia.com/gpu, effect: NoSchedule}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: training
spec:
  namespaceSelector:
    matchLabels:
      kubernetes.io/metadata.name: ml
  preemption:
    withinClusterQueue: LowerPriority
  resourceGroups:
    - coveredResources: [cpu, memory, nvidia.com/gpu]
      flavors:
        - name: on-demand # heads and submitters
          resources:
            - {name: cpu, nominalQuota: 12}
            - {name: memory, nominalQuota: 32Gi}
            - {name: nvidia.com/gpu, nominalQuota: 0}
        - name: spot-gpu
          resources:
            - {name: cpu, nominalQuota: 96}
            - {name: memory, nominalQuota: 512Gi}
            - {name: nvidia.com/gpu, nominalQuota: 16}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: training
  namespace: ml
spec:
  clusterQueue: training
