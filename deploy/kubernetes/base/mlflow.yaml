# An MLflow server at http://mlflow:5000. It has no login: any pod that can reach it can use it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mlflow
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 20Gi
---
apiVersion: v1
kind: Service
metadata:
  name: mlflow
spec:
  selector:
    app.kubernetes.io/name: mlflow
  ports:
    - name: http
      port: 5000
      targetPort: http
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mlflow
spec:
  replicas: 1
  strategy:
    type: Recreate # SQLite takes one server at a time
  selector:
    matchLabels:
      app.kubernetes.io/name: mlflow
  template:
    metadata:
      labels:
        app.kubernetes.io/name: mlflow
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # the Service would set MLFLOW_PORT to a URL
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: mlflow
          image: distsess:latest
          workingDir: /mlflow
          command:
            - mlflow
            - server
            - --host=0.0.0.0
            - --port=5000
            - --workers=1
            - --backend-store-uri=sqlite:///mlflow.db
            - --artifacts-destination=artifacts
            # Any other Host header gets 403, although /health would still pass.
            - --allowed-hosts=mlflow:5000,mlflow.$(NAMESPACE):5000,mlflow.$(NAMESPACE).svc:5000,mlflow.$(NAMESPACE).svc.cluster.local:5000,localhost:*,127.0.0.1:*
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION # more processes, for features not used here
              value: "false"
            - name: MLFLOW_MODEL_CATALOG_URI # a price list that it would fetch from the internet
              value: ""
          ports:
            - name: http
              containerPort: 5000
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: state
              mountPath: /mlflow
      volumes:
        - name: state
          persistentVolumeClaim:
            claimName: mlflow
