# A Ray cluster on machines of your own, for `ray up deploy/ray-cluster.yaml`.
# Fill in the addresses, the user and the image. Each machine needs Docker and an SSH login.
cluster_name: distsess

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
min_workers: 2
max_workers: 2

auth:
  ssh_user: ubuntu

docker:
  image: registry.example.com/distsess:latest
  container_name: distsess
  run_options:
    - --ulimit nofile=65536:65536
    # Run folders and data: a file system that every machine mounts and user 1000 can write.
    - --volume /shared:/shared

# Ray reads its token from this file, which keeps it out of commands and logs.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

head_start_ray_commands:
  - ray stop
  - >-
    RAY_health_check_period_ms=1000
    RAY_health_check_timeout_ms=3000
    RAY_health_check_failure_threshold=3
    ray start --head --port=6379 --num-cpus=0 --num-gpus=0 --dashboard-host=0.0.0.0
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=90 ray start --address=$RAY_HEAD_IP:6379
