"""Computing pieces: on this machine's cores, or on the workers of a Dask client."""

import functools
import importlib.metadata
import logging
import uuid
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from types import ModuleType
from typing import TYPE_CHECKING

from ppl_its.errors import InputError
from ppl_its.runtime.compiling import tracing
from ppl_its.runtime.process import library_versions
from ppl_its.simulation.pieces import Piece
from ppl_its.simulation.plan import Job
from ppl_its.simulation.runs import Batch, Runner, concatenated

if TYPE_CHECKING:
    from distributed import Client, Future

Work = Mapping[Job, Sequence[range]]
Pieces = Generator[tuple[Job, Piece], None, None]
_CONNECT_SECONDS = 10


def play_here(work: Work) -> Pieces:
    versions = library_versions()
    for job, ranges in work.items():
        # One stream for the whole job, so that no core waits at the end of a piece.
        wanted = [run for runs in ranges for run in runs]
        with closing(Runner(job.experiment).play(wanted, job.steps)) as batches:
            rows = _rows(batches)
            for runs in ranges:
                yield job, Piece(runs, concatenated(next(rows) for _ in runs), versions)


def play_on_cluster(work: Work, client: "Client") -> Pieces:
    """Dask places the pieces, and computes again those that a lost worker held."""
    distributed = _distributed()
    versions = library_versions()
    name = uuid.uuid4().hex
    _check_workers(client, versions)
    for job in work:
        try:
            distributed.protocol.pickle.dumps(job)
        except Exception as error:
            raise InputError(
                f"{job.place} cannot be sent to the workers ({error}); make your own sampler and "
                "parts picklable"
            ) from None
    waiting: dict[Future, Job] = {}
    try:
        for job, ranges in work.items():
            for runs in ranges:
                # Inside a partial, Dask does not take the job apart.
                task = functools.partial(_play_piece, job, runs, versions)
                order = len(waiting)
                waiting[client.submit(task, key=f"sweep-{name}-{order}", priority=-order)] = job
        for future in distributed.as_completed(list(waiting), loop=client.loop):
            job = waiting[future]
            try:
                piece = future.result()
            except distributed.KilledWorker:
                raise ConnectionError(
                    f"several workers died while playing {job.place}; see their logs and memory"
                ) from None
            except distributed.CancelledError:
                raise ConnectionError(
                    "the scheduler was lost or cancelled the sweep; with out=, a rerun goes on"
                ) from None
            del waiting[future]
            future.release()
            yield job, piece
    finally:
        for future in waiting:
            future.release()


@contextmanager
def connected(executor: "Client | str | None") -> Iterator["Client | None"]:
    """A Dask client, or None. One that is made here from an address is closed afterwards."""
    if executor is None:
        yield None
    elif isinstance(executor, str):
        distributed = _distributed()
        try:
            client = distributed.Client(executor, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"no Dask scheduler answers at {executor!r} ({' '.join(str(error).split())}); "
                "give an address such as tcp://HOST:8786"
            ) from None
        with closing(client):
            yield client
    elif not isinstance(executor, _distributed().Client):
        raise InputError(
            f"executor must be a Dask Client or an address, not {type(executor).__name__}"
        )
    elif executor.status != "running":
        raise InputError(f"the Dask client is {executor.status}; give one that is running")
    else:
        yield executor


def _distributed() -> ModuleType:
    try:
        import distributed
    except ImportError:
        raise InputError("a cluster needs Dask: pip install 'ppl-its[dask]'") from None
    return distributed


def _check_workers(client: "Client", versions: dict[str, str]) -> None:
    if not client.nthreads():  # Usual at first, where a batch system starts them.
        logging.getLogger(__name__).warning("The scheduler has no worker yet; waiting for one.")
    found: dict[str, dict[str, str]] = {}
    for name in versions:
        # A standard function, which even a worker without this package can run.
        answers = client.run(importlib.metadata.version, name, on_error="return")
        for worker, answer in answers.items():
            if isinstance(answer, ModuleNotFoundError):
                raise InputError(f"the worker {worker} lacks {name}; install 'ppl-its[dask]' there")
            if isinstance(answer, str) and name != "ppl_its":  # Each piece checks ours.
                found.setdefault(worker, {})[name] = answer
    for worker, theirs in found.items():
        _require_same(theirs, versions, f"the worker {worker}")


def _require_same(theirs: dict[str, str], ours: dict[str, str], who: str) -> None:
    for name, version in theirs.items():
        if version != ours[name]:
            raise InputError(
                f"{who} has {name} {version} and this machine {ours[name]}, so their numbers "
                "could differ; install the same versions on both"
            )


def _play_piece(job: Job, runs: range, versions: dict[str, str]) -> Piece:
    _require_same(library_versions(), versions, "a worker")  # It may have joined late.
    with tracing:  # The worker's other threads wait for the program, and do not compile it too.
        runner = Runner(job.experiment)
        runner.compile()
    return Piece(runs, concatenated(runner.play(runs, job.steps, threads=1)), versions)


def _rows(batches: Iterator[Batch]) -> Iterator[Batch]:
    for batch in batches:
        for row in range(len(batch["regret"])):
            yield {name: array[row : row + 1] for name, array in batch.items()}
