# A job on spot GPUs behind a Kueue queue, in the namespace ml. The node labels are Karpenter's:
# put your own pools' into queue.yaml and both pod files, then make job.yaml by its first line.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - queue.yaml
  - job.yaml
images:
  - name: distsess
    newName: registry.example.com/distsess
    newTag: latest
