"""Root file systems to run commands in, with no container engine."""

import os
import subprocess

import pytest
from deployment_files import run, tool
from serving import ROOT

# The mounts belong to a namespace that ends with the command, so a root is always safe to remove.
ENTER = """
set -e
root=$1 mode=$2 user=$3 folder=$4
shift 4
mount --bind "$root" "$root"
mount -o "remount,bind,$mode" "$root"
mount -t proc proc "$root/proc"
mount --rbind /sys "$root/sys"
mount --rbind /dev "$root/dev"
exec chroot --userspec="$user" "$root" env --chdir="$folder" "$@"
"""


def entering(root, mode="rw", user="0:0", folder="/"):
    """The start of a command line; NAME=VALUE words and a command follow."""
    return ["unshare", "--mount", "sh", "-c", ENTER, "enter", root, mode, user, folder]


def bootstrap_debian(root):
    """Debian 12 with its essential packages and apt, and nothing else."""
    if subprocess.run([tool("unshare"), "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs root, with the right to make a mount namespace")
    debootstrap = tool("debootstrap", f"{os.environ['PATH']}:/usr/sbin")
    run("unshare", "--mount", debootstrap, "--variant=minbase", "bookworm", root)
    run(*entering(root), "sh", "-c", "apt-get clean && rm -rf /var/lib/apt/lists/*")


def clone(destination):
    """What is committed, as a user would get it."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    run(tool("git"), "clone", "--quiet", ROOT.as_uri(), destination)
