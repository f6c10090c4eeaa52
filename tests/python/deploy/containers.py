"""Command prefixes that give a program what a container would, with no engine and no privilege.

Each has its own processes, network and mounts, a read-only root, a small /dev/shm and no
capabilities. They share a user namespace, which lets a pair of virtual interfaces join them.
"""

import shlex
import subprocess

from programs import ENVIRONMENT, find

NEW_USER = ["unshare", "--user", "--map-root-user", "--net"]


def first(writable):
    """A container that can write to these folders."""
    return [*NEW_USER, *confined([["mount", "--bind", path, path] for path in writable])]


def beside(pid, subnet, temporary):
    """A container with a link to that of `pid`, and the address that the other has on the link."""
    theirs, ours, link = f"10.0.{subnet}.1", f"10.0.{subnet}.2", f"link{subnet}"
    there = ["nsenter", "--target", pid, "--net"]
    wiring = after(
        ["ip", "link", "add", "name", "eth0", "type", "veth", "peer", "name", link, "netns", pid],
        ["ip", "address", "add", f"{ours}/24", "dev", "eth0"],
        ["ip", "link", "set", "eth0", "up"],
        [*there, "ip", "address", "add", f"{theirs}/24", "dev", link],
        [*there, "ip", "link", "set", link, "up"],
    )
    same_user = ["nsenter", "--target", str(pid), "--user", "--preserve-credentials"]
    inside = confined([["mount", "-t", "tmpfs", "tmpfs", temporary]])
    return [*same_user, "unshare", "--net", *wiring, *inside], theirs


def refusal(folder):
    """What this machine says against such containers, if anything."""
    link = after([find("ip"), "link", "add", "name", "one", "type", "veth", "peer", "name", "two"])
    command = [*NEW_USER, *link, *confined([["mount", "--bind", folder, folder]]), "true"]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=False)
    return done.returncode and (done.stderr or f"status {done.returncode}")


def confined(mounts):
    namespaces = ["unshare", "--pid", "--mount-proc", "--ipc", "--fork", "--kill-child"]
    setting_up = after(
        *mounts,
        ["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", "/dev/shm"],
        ["mount", "-o", "remount,bind,ro", "/"],
        ["test", "!", "-w", "/"],
    )
    return [*namespaces, *setting_up, "setpriv", "--bounding-set=-all", "--no-new-privs"]


def after(*commands):
    """A prefix that runs these commands first."""
    lines = [shlex.join(map(str, command)) for command in commands]
    return ["sh", "-ec", "\n".join([*lines, 'exec "$@"']), "sh"]
