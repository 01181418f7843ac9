"""`vrampool metrics`."""

import contextlib
import errno
import signal

from vrampool import _core
from vrampool._base.errors import Error
from vrampool._cli.output import say

_ADVICE = {
    errno.EADDRINUSE: "choose another with --port, or stop the program that has it",
    errno.EACCES: "choose a port above 1023 with --port",
}


def metrics(port: int, host: str) -> None:
    try:
        from prometheus_client import CollectorRegistry, start_http_server

        from vrampool._cli.series import Collector
    except ModuleNotFoundError as error:
        raise Error(f"metrics needs prometheus-client ({error}): pip install 'vrampool[metrics]'") from None
    if not 0 <= port <= 65535:
        raise Error(f"--port must be from 0 to 65535, not {port}")
    _core.check_environment()
    registry = CollectorRegistry()
    registry.register(Collector())
    try:
        server, thread = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:  # the second for what can be no host's name
        advice = _ADVICE.get(getattr(error, "errno", 0), "give --host an address of this machine")
        cause = getattr(error, "strerror", error)
        raise Error(f"can't listen on port {port} of {host}: {cause}: {advice}") from None
    # A container's first process would ignore it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        say(f"serving http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics")
        while thread.is_alive():
            thread.join(0.2)  # in steps, since a signal that another thread takes would not end the wait
