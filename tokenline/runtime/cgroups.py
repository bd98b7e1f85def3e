"""Finds the cgroups that this process is in. The limits of every one of them apply to it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

Version = Literal[1, 2]


class Cgroup(NamedTuple):
    version: Version
    # A container may hide a level, so the folder may not exist.
    folder: Path


class _Mount(NamedTuple):
    # The cgroup that appears at the mount point. In a container, that may be the container's own.
    top_cgroup: Path
    mount_point: Path


def enclosing_cgroups(controller: str, root: Path) -> Iterator[Cgroup]:
    """This process's own cgroup and those above it, in each hierarchy that may have the controller."""
    for line in _read_lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        version: Version = 1 if controllers else 2
        for mount in _mounts(version, controller, root):
            top_folder = root / mount.mount_point.relative_to("/")
            is_visible = Path(path).is_relative_to(mount.top_cgroup)
            innermost = Path(path).relative_to(mount.top_cgroup) if is_visible else Path()
            for level in (innermost, *innermost.parents):
                yield Cgroup(version, top_folder / level)


def _mounts(version: Version, controller: str, root: Path) -> list[_Mount]:
    """Where the hierarchy is mounted, or else its usual place."""
    mounts = []
    for line in _read_lines(root / "proc/self/mountinfo"):
        mount_text, _, filesystem_text = line.partition(" - ")
        filesystem, *_, options = filesystem_text.split(" ")
        is_v1_of_controller = filesystem == "cgroup" and controller in options.split(",")
        if is_v1_of_controller if version == 1 else filesystem == "cgroup2":
            top_cgroup, mount_point = map(_unescape_path, mount_text.split(" ")[3:5])
            mounts.append(_Mount(top_cgroup, mount_point))
    usual_mount_point = Path("/sys/fs/cgroup", controller if version == 1 else "")
    return mounts or [_Mount(Path("/"), usual_mount_point)]


def _unescape_path(text: str) -> Path:
    """The kernel writes spaces and backslashes in octal."""
    return Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text))


def _read_lines(path: Path) -> list[str]:
    try:
        return [line for line in path.read_text(errors="surrogateescape").split("\n") if line]
    except OSError:
        return []
