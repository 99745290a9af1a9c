"""The daemon's entry point. The thin client starts it with the listening socket as stdin."""

import os
import socket
import sys
from pathlib import Path

lazy from vera_tools.hooks.daemon import Daemon

# A client that kills its hook's process tree must not reach the daemon.
if os.fork():
    os._exit(0)

directory = Path.cwd()
os.chdir("/")
installation, socket_inode = sys.argv[1:]
Daemon(directory, socket.socket(fileno=0), installation, int(socket_inode)).serve_requests()
os._exit(0)  # A thread may be blocked on a relay.
