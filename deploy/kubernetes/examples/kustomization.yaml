# The MLflow server and one example job. The job needs a Secret named s3, and the data in place.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - cpu-job.yaml # or gpu-job.yaml
images:
  - name: distsess
    newName: registry.example.com/distsess
    newTag: latest
