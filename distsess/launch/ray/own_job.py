"""What a job's entrypoint can ask of the cluster that it runs on, which RAY_ADDRESS names."""

from ray.job_submission import JobSubmissionClient
from ray.util.state import list_nodes

_MOST_NODES = 10_000  # Ray's own limit on a listing


def cpus_by_node() -> dict[str, float]:
    """Of the nodes that are alive."""
    nodes = list_nodes(filters=[("state", "=", "ALIVE")], limit=_MOST_NODES)
    return {node.node_id: node.resources_total.get("CPU", 0) for node in nodes}


def stop_job(job_id: str) -> None:
    JobSubmissionClient().stop_job(job_id)
