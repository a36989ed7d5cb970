"""Which task a server is, and where it listens."""

import os
from pathlib import Path

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.names import JOB_NAME, parse_task
from eagerly_core.server_def import ServerDef
from eagerly_server import slurm
from eagerly_server.coordinator.routes import listen_address


def default_listen(otherwise: str) -> str:
    """Where to listen if no flag or ServerDef says. An image sets the variable, to be reachable from outside."""
    return os.environ.get("EAGERLY_DEFAULT_LISTEN") or otherwise


def place_of_worker(
    server_def: str | None, job: str | None, task: int | None, listen: str | None, coordinator: str | None
) -> tuple[str, int | None, str]:
    """From a worker's flags and environment: its job, its index if it has one yet, and where it listens."""
    job, task, listed_at = _identity(server_def, job, task, listen, coordinator)
    return job, task, listen or (listen_address(listed_at) if listed_at else default_listen("127.0.0.1:0"))


def _identity(
    path: str | None, job: str | None, task: int | None, listen: str | None, coordinator: str | None
) -> tuple[str, int | None, str | None]:
    """The worker's job, its index if it has one yet, and its address in the ServerDef if there is one."""
    if job is not None and not JOB_NAME.fullmatch(job):
        raise InvalidArgumentError(f"--job {job!r} is not a job name: a letter and then letters, digits, '_' or '-'")
    config = os.environ.get("TF_CONFIG", "").strip()
    if path is None and config in ("", "{}"):
        if listen or coordinator or job or task is not None or not slurm.in_allocation(os.environ):
            return job or "worker", task, None
        cluster = slurm.cluster_of_worker(os.environ)
    else:
        try:
            cluster = ServerDef.parse(Path(path) if path else config)
        except InvalidArgumentError as error:
            raise error if path else InvalidArgumentError(f"TF_CONFIG: {error}") from None
    at_listen = [parse_task(name) for name, address in cluster.tasks.items() if address == listen]
    own_job, index = (cluster.job, cluster.task) if cluster.job or not at_listen else at_listen[0]
    if task is not None or job not in (None, own_job):
        own_job, index = job or own_job or "worker", task
    if own_job is not None:
        index = ServerDef(cluster.jobs, own_job, index).task
        assert index is not None
        return own_job, index, cluster.jobs[own_job][index]
    if listen is None:
        raise InvalidArgumentError(
            f"{path or 'TF_CONFIG'} does not say which task this is; pass --job and --task for one of "
            f"{', '.join(cluster.tasks)}"
        )
    return "worker", None, None
