"""The launchers of one job find each other at its rendezvous, and free the port again before torch needs it.

The user's own address and port are the only ones that are known to be open between the machines. Nothing else is
listened on or connected to.
"""

import errno
import ipaddress
import socket
import time
from collections.abc import Collection
from contextlib import ExitStack, closing, suppress

from grpo_launch.checks.ports import PORT_IN_USE
from grpo_launch.config.job import Job
from grpo_launch.config.rendezvous import Rendezvous, rendezvous_of, why_no_rendezvous
from grpo_launch.errors import BadValueError, ExitStatus, LaunchError
from grpo_launch.findings import Rule, Severity
from grpo_launch.run.multinode.link import (
    GREETING_BYTES,
    MESSAGE_BYTES,
    Abort,
    Hello,
    Link,
    LinkLostError,
    Roster,
    Welcome,
    wait_for_any,
)
from grpo_launch.run.multinode.node_group import TICK_SECONDS, Deadline, NodeGroup, Say, StoppedError, ended_by
from grpo_launch.units import plural

NO_RENDEZVOUS = Rule(
    "no-rendezvous",
    Severity.ERROR,
    cause="A job on several machines names no address at which they meet.",
    fix="Run the command on every machine with --main_process_ip set to the first one's address. In a Slurm job, "
    "start it with srun.",
)
MACHINES_NOT_MET = Rule(
    "machines-not-met",
    Severity.ERROR,
    cause="Not every machine's launcher came to the rendezvous in time.",
    fix="Start grpo-launch on every machine, with the same --num_machines and an address of machine 0 that the others "
    "reach. With --ignore machines-not-met on all of them, each plans alone.",
)

_CONNECT_SECONDS = 3.0
_WELCOME_SECONDS = 15.0  # a launcher that listens answers at once
_MOST_UNIDENTIFIED = 64  # connections beyond the job's own that have not yet said who they are


def meet(job: Job, ignored: Collection[str], say: Say) -> NodeGroup | None:
    """None if this launcher plans alone."""
    is_waived = {MACHINES_NOT_MET.code, NO_RENDEZVOUS.code}.intersection(ignored)
    if reason := ("--ignore says so" if is_waived else why_no_rendezvous(job)):
        say(f"warning: this machine plans without the others, since {reason}; --fix none keeps their recipes alike")
        return None
    rendezvous = rendezvous_of(job)
    if rendezvous is None:
        message = f"the job is for {job.num_machines:,} machines, but names no address at which they meet"
        raise BadValueError(NO_RENDEZVOUS.found(message, place=job.places.get("launch.num_machines")))
    hello = Hello(name=socket.gethostname(), rank=job.launcher_config.machine_rank, machines=job.num_machines)
    return _Rendezvous(rendezvous, hello, say).run()


class _Rendezvous:
    def __init__(self, rendezvous: Rendezvous, hello: Hello, say: Say) -> None:
        self._rendezvous, self._hello, self._say = rendezvous, hello, say
        self._deadline = Deadline(rendezvous.timeout_seconds, say)
        self._has_been_welcomed = False

    def run(self) -> NodeGroup:
        """A name may not resolve, and an address not exist, until its machine is up: both roles are tried anew."""
        may_host = self._hello.rank == 0 or not self._rendezvous.is_static
        free_at, obstacle = time.monotonic(), ""
        while True:
            hosting_errno = None
            try:
                if may_host:
                    return self._host(self._listen())
            except (OSError, UnicodeError) as error:
                hosting_errno = getattr(error, "errno", None)
            try:
                return self._join()
            except LinkLostError:
                obstacle = "no launcher answers there"
            except (OSError, UnicodeError) as error:
                obstacle = getattr(error, "strerror", None) or str(error)
            if hosting_errno == errno.EADDRNOTAVAIL and self._rendezvous.is_static:
                obstacle += "; this machine has rank 0, but not that address"
            if hosting_errno != errno.EADDRINUSE or self._has_been_welcomed:
                free_at = time.monotonic()
            if time.monotonic() - free_at > _WELCOME_SECONDS:
                raise BadValueError(PORT_IN_USE.found(f"{self._rendezvous} is already in use by another program"))
            if not self._deadline.lasts(f"the launcher at {self._rendezvous} ({obstacle})"):
                raise self._not_met(f"no launcher was reached ({obstacle})")
            time.sleep(TICK_SECONDS)

    def _listen(self) -> socket.socket:
        found = socket.getaddrinfo(self._rendezvous.host, self._rendezvous.port, type=socket.SOCK_STREAM)
        # The others try each address of the name in turn. IPv4 first, since they may have no route to the rest.
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=self._hello.machines + _MOST_UNIDENTIFIED)

    def _host(self, listener: socket.socket) -> NodeGroup:
        connections: dict[Link, Hello | None] = {}
        peers: dict[Link, Hello] = {}
        try:
            peers = self._accept_peers(listener, connections)
        except LaunchError as error:
            abort = Abort(name=self._hello.name, exit_status=error.exit_status, reason=error.finding.message)
            for link in filter(connections.get, connections):
                link.send(abort)
            raise
        finally:
            listener.close()
            for link in connections.keys() - peers.keys():
                link.close()
        # The user's numbers are kept where they make sense. Often every machine is given 0.
        ranked = dict(enumerate(sorted(peers, key=lambda link: (peers[link].rank, peers[link].name)), start=1))
        names = [self._hello.name, *(peers[link].name for link in ranked.values())]
        for rank, link in ranked.items():
            link.send(Roster(names=names, rank=rank))
        return NodeGroup(names, 0, ranked, self._say)

    def _accept_peers(self, listener: socket.socket, connections: dict[Link, Hello | None]) -> dict[Link, Hello]:
        listener.setblocking(False)
        remark = _loopback_remark(self._rendezvous.host, listener.getsockname()[0])
        while True:
            wait_for_any([listener, *connections], TICK_SECONDS)
            with suppress(OSError):
                connections[Link(listener.accept()[0], GREETING_BYTES)] = None
            peers: dict[Link, Hello] = {}
            for link in list(connections):
                if len(peers) < self._hello.machines - 1 and (hello := self._identify(link, connections)):
                    peers[link] = hello
            if not (missing := self._hello.machines - 1 - len(peers)):
                return peers
            unidentified = [link for link in connections if link not in peers]
            for link in unidentified[: -missing - _MOST_UNIDENTIFIED]:
                del connections[link]
                link.close()
            present = f"here so far: {', '.join(each.name for each in (self._hello, *peers.values()))}{remark}"
            if not self._deadline.lasts(f"{plural(missing, 'more machine')} at {self._rendezvous}; {present}"):
                raise self._not_met(f"{plural(missing, 'machine')} did not come; {present}")

    def _identify(self, link: Link, connections: dict[Link, Hello | None]) -> Hello | None:
        """Who is at the other end. One that has left is forgotten, and may be started again."""
        try:
            message = link.receive()
        except LinkLostError:
            del connections[link]
            link.close()
            return None
        if isinstance(message, Hello):
            connections[link], link.most_bytes = message, MESSAGE_BYTES
            if message.machines != self._hello.machines:
                counts = f"{self._hello.machines:,} machines, and {message.name} for {message.machines:,}"
                raise BadValueError(MACHINES_NOT_MET.found(f"{self._hello.name} was started for {counts}"))
            link.send(Welcome())
        return connections[link]

    def _join(self) -> NodeGroup:
        address = (self._rendezvous.host, self._rendezvous.port)
        with ExitStack() as on_failure:
            link = Link(socket.create_connection(address, _CONNECT_SECONDS), MESSAGE_BYTES)
            on_failure.enter_context(closing(link))
            link.send(self._hello)
            called_at, self._has_been_welcomed = time.monotonic(), False
            while True:
                message = link.receive()
                if isinstance(message, Roster) and message.rank < len(message.names):
                    on_failure.pop_all()
                    return NodeGroup(message.names, message.rank, {0: link}, self._say)
                if isinstance(message, Abort):
                    raise ended_by(message)
                self._has_been_welcomed |= isinstance(message, Welcome)
                if not self._has_been_welcomed and time.monotonic() - called_at > _WELCOME_SECONDS:
                    raise LinkLostError
                if not self._deadline.lasts(f"the other machines to come to {self._rendezvous}"):
                    raise self._not_met("not all machines came")
                wait_for_any([link], TICK_SECONDS)

    def _not_met(self, what_happened: str) -> StoppedError:
        message = f"after {self._rendezvous.timeout_seconds:,} s at {self._rendezvous}, {what_happened}"
        return StoppedError(MACHINES_NOT_MET.found(message), ExitStatus.STOPPED)


def _loopback_remark(host: str, address: str) -> str:
    """Debian's /etc/hosts gives a machine's own name a loopback address."""
    if host in ("localhost", address) or not ipaddress.ip_address(address).is_loopback:
        return ""
    return f"; here {host} means {address}, which no other machine reaches, so give its network address instead"
