"""Starts the server, and stops it on a signal."""

import ipaddress
import os
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import uvicorn

from genrec_deploy.core.errors import InputError
from genrec_deploy.core.family import Predictor
from genrec_deploy.core.logging import log_info
from genrec_deploy.server.application import Endpoints, build_application
from genrec_deploy.server.metrics import ServerMetrics
from genrec_deploy.server.models import ModelStore

TOKEN_VARIABLE = "GENREC_DEPLOY_TOKEN"
DRAIN_TIMEOUT_SECONDS = 60
KEEP_ALIVE_SECONDS = 75  # longer than a load balancer's usual 60, so that it closes an idle connection first


def read_token(token_path: Path | None) -> str | None:
    """Return the token in `token_path` or else in `TOKEN_VARIABLE`, or None if neither is set.

    Raises:
        InputError: If the token is empty, which must not disable authentication, or no header could hold it.
    """
    token = token_path.read_text(encoding="utf-8-sig", errors="replace") if token_path else os.getenv(TOKEN_VARIABLE)
    if token is None:
        return None
    token = token.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise InputError(f"{token_path or TOKEN_VARIABLE} must hold one line of ASCII text, which is the token.")
    return token


def run_server(
    paths: Sequence[Path],
    load_model: Callable[[Path], Predictor],
    host: str,
    port: int,
    token: str | None,
    max_queue: int,
) -> None:
    """Serve the bundles at `paths` until SIGTERM or SIGINT, and return once the accepted calls are answered.

    It listens only after every bundle has loaded, and then prints its URL to standard output.
    """
    with _bind_socket(host, port) as listener:
        metrics = ServerMetrics()
        store = ModelStore(paths, load_model, metrics.record_reload)
        config = uvicorn.Config(
            build_application(Endpoints(store, metrics, token, max_queue)),
            lifespan="on",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=DRAIN_TIMEOUT_SECONDS,
        )
        server = uvicorn.Server(config)
        listener.listen(config.backlog)
        _announce_server(listener, list(store.models), bool(token))

        stop_event = threading.Event()
        watcher = threading.Thread(target=store.watch_paths, args=[stop_event], daemon=True)
        watcher.start()
        try:
            _run_until_signal(server, listener)
        finally:
            stop_event.set()
            watcher.join()


def _run_until_signal(server: uvicorn.Server, listener: socket.socket) -> None:
    """Run `server`. After it has drained, uvicorn raises the signal again, which must not end the process."""
    if threading.current_thread() is not threading.main_thread():
        server.run([listener])
        return
    previous_handlers = {
        number: signal.signal(number, server.handle_exit) for number in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        server.run([listener])
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _bind_socket(host: str, port: int) -> socket.socket:
    """Return a socket that is bound but not listening. Raise InputError if the address is invalid or in use."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}. Change --host or --port.") from None
    return listener


def _announce_server(listener: socket.socket, model_names: list[str], has_token: bool) -> None:
    address, port, *_ = listener.getsockname()
    if not (has_token or ipaddress.ip_address(address).is_loopback):
        log_info(f"any host that reaches {address} may call this server. To prevent that, set {TOKEN_VARIABLE}.")
    host = f"[{address}]" if ":" in address else address
    print(f"Serving {', '.join(model_names)} at http://{host}:{port}", flush=True)
