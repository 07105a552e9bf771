# Ray, MLflow and S3 together on one machine, to try them out. docs/ray.md has the commands.
name: distsess

x-credentials: &credentials
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?choose a key for this S3 server}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?choose a secret for this S3 server}

x-environment: &environment
  <<: *credentials
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?make one with openssl rand -hex 32}
  MLFLOW_TRACKING_URI: http://mlflow:5000

x-image: &image
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args: [TORCH_INDEX]
  init: true

services:
  head:
    <<: *image
    command: ray start --block --head --port=6379 --num-cpus=0 --dashboard-host=0.0.0.0 --object-store-memory=200000000
    environment:
      <<: *environment
      RAY_health_check_period_ms: "1000"
      RAY_health_check_timeout_ms: "3000"
      RAY_health_check_failure_threshold: "3"
    shm_size: 1gb
    ports: ["127.0.0.1:8265:8265"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://localhost:8265/api/gcs_healthz"]
      interval: 3s
      retries: 40
    depends_on:
      bucket: {condition: service_completed_successfully}
      mlflow: {condition: service_started}

  worker:
    <<: *image
    command: ray start --block --address=head:6379 --num-cpus=1 --object-store-memory=200000000
    environment:
      <<: *environment
      RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S: "90"
    shm_size: 1gb
    stop_grace_period: 120s
    scale: 2
    depends_on:
      head: {condition: service_healthy}

  mlflow:
    <<: *image
    working_dir: /mlflow
    command: >-
      mlflow server --host=0.0.0.0 --port=5000 --workers=1
      --backend-store-uri=sqlite:///mlflow.db --artifacts-destination=artifacts
      --allowed-hosts=mlflow:5000,localhost:*,127.0.0.1:*
    environment:
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      MLFLOW_MODEL_CATALOG_URI: ""
    ports: ["127.0.0.1:5000:5000"]
    volumes: ["mlflow:/mlflow"]

  s3:
    image: chrislusf/seaweedfs:4.18
    command: server -dir=/data -ip=s3 -ip.bind=0.0.0.0 -s3 -s3.port=8333 -s3.port.iceberg=0 -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=100
    environment: *credentials
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 3s
      retries: 40

  bucket:
    <<: *image
    command:
      - python
      - -c
      - |
        from pyarrow.fs import FileSystem
        FileSystem.from_uri("s3://distsess?allow_bucket_creation=true")[0].create_dir("distsess")
    environment: *environment
    depends_on:
      s3: {condition: service_healthy}

volumes:
  mlflow:
  s3:
