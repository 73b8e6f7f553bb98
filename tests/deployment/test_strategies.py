"""Several devices and several processes give the weights of one."""

import json
import socket
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from tests.support import run_python, start_python, wait_for_output

pytestmark = [pytest.mark.tensorflow, pytest.mark.integration]
PROGRAM = Path(__file__).with_name("distributed.py").read_text()


def find_free_local_addresses(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


def test_strategies_give_the_single_device_weights(native, tmp_path):
    run_python(PROGRAM, "local", "single", "mirrored", cwd=tmp_path)
    cluster = {"worker": find_free_local_addresses(2)}
    with ExitStack() as stack:
        workers = []
        for index in range(2):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            workers.append(start_python(PROGRAM, index, "workers", cwd=tmp_path, TF_CONFIG=config))
            stack.callback(workers[-1].kill)
        list(map(wait_for_output, workers))

    def load_weights(name):
        return np.concatenate([w.ravel() for w in np.load(tmp_path / f"{name}.npz").values()])

    assert np.mean(abs(load_weights("local-single") - load_weights("local-start")) > 1e-4) > 0.9
    for name in ("local-mirrored", "0-workers", "1-workers"):
        np.testing.assert_allclose(load_weights(name), load_weights("local-single"), atol=1e-5)
