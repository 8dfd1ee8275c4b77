"""Sends JSON Lines from standard input to a model, and prints its responses. Written by `genrec-deploy package`.

pip install 'tritonclient[http,grpc]'
echo '{"history": ["17", "4"], "k": 5}' | python client.py MODEL
"""

import argparse
import json
import sys
from importlib import import_module
from typing import Any

import numpy as np
from tritonclient.utils import InferenceServerException

DEFAULT_HTTP_URL = "localhost:8000"
DEFAULT_GRPC_URL = "localhost:8001"


class Client:
    """A connection to one model on a Triton Inference Server. It is not thread-safe: create one for each thread.

    Args:
        model: The model's name in the repository.
        url: The server's host and port. The default is localhost, at Triton's default port for the protocol.
        grpc: Whether to use gRPC instead of HTTP.
        version: The model version to call. The default is the latest.
    """

    def __init__(self, model: str, url: str | None = None, grpc: bool = False, version: str = "") -> None:
        self.model = model
        self.version = version
        self.api = import_module("tritonclient.grpc" if grpc else "tritonclient.http")
        default_url = DEFAULT_GRPC_URL if grpc else DEFAULT_HTTP_URL
        self.server = self.api.InferenceServerClient(url or default_url)

    def predict(self, requests: list[Any]) -> list[Any]:
        """Return one response for each request.

        Raises:
            InferenceServerException: If any of the requests is invalid.
        """
        tensor = self.api.InferInput("request", [len(requests), 1], "BYTES")
        tensor.set_data_from_numpy(np.array([[json.dumps(request)] for request in requests], object))
        result = self.server.infer(self.model, [tensor], self.version)
        return [json.loads(text) for text in result.as_numpy("response").ravel()]


def main() -> None:
    """Send each non-blank line of standard input as one request, and print each response as one line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--url", help="default: localhost:8000, or 8001 for gRPC")
    parser.add_argument("--grpc", action="store_true")
    parser.add_argument("--version", default="")
    arguments = parser.parse_args()

    client = Client(arguments.model, arguments.url, arguments.grpc, arguments.version)
    try:
        for line in sys.stdin:
            if line.strip():
                response = client.predict([json.loads(line)])[0]
                print(json.dumps(response), flush=True)
    except (InferenceServerException, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
