"""The servers that Fuseline is measured beside. Both speak binary tensors over HTTP, on loopback.

    python -m bench.load.peers fastapi PORT MODEL.onnx THREADS [--concurrent]
    python -m bench.load.peers receive PORT

fastapi  a plain route that calls onnxruntime in process: on the event loop, or on threads if it is concurrent
receive  reads each body straight into one buffer and answers at once. Several processes can share the port.
"""

import argparse
import asyncio
import json
import re
from typing import cast

import uvloop

_HEADER_LENGTH = "Inference-Header-Content-Length"


def serve_fastapi(port: int, model: str, threads: int, concurrent: bool) -> None:
    import numpy as np
    import onnxruntime
    import uvicorn
    from fastapi import FastAPI, Request, Response
    from starlette.concurrency import run_in_threadpool

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options)
    names = [output.name for output in session.get_outputs()]
    dtypes = {"FP32": np.float32, "INT64": np.int64}
    app = FastAPI()

    @app.post("/v2/models/{name}/infer")
    async def infer(request: Request) -> Response:
        body, offset = await request.body(), int(request.headers[_HEADER_LENGTH])
        feed = {}
        for entry in json.loads(body[:offset])["inputs"]:
            data = body[offset : offset + entry["parameters"]["binary_data_size"]]
            feed[entry["name"]] = np.frombuffer(data, dtypes[entry["datatype"]]).reshape(entry["shape"])
            offset += len(data)
        outputs = await run_in_threadpool(session.run, None, feed) if concurrent else session.run(None, feed)
        entries = [
            {"name": name, "datatype": "FP32", "shape": y.shape, "parameters": {"binary_data_size": y.nbytes}}
            for name, y in zip(names, outputs, strict=True)
        ]
        header = json.dumps({"outputs": entries}).encode()
        return Response(b"".join([header, *(y.tobytes() for y in outputs)]), headers={_HEADER_LENGTH: str(len(header))})

    uvicorn.run(app, port=port, log_level="warning", access_log=False)


class _Receiver(asyncio.BufferedProtocol):
    _LENGTH = re.compile(rb"\r\ncontent-length: (\d+).*?\r\n\r\n", re.IGNORECASE | re.DOTALL)
    _ANSWER = b'HTTP/1.1 200 OK\r\ncontent-length: 14\r\n%b: 14\r\n\r\n{"outputs":[]}' % _HEADER_LENGTH.encode()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._buffer = memoryview(bytearray(1 << 20))
        self._filled = self._expected = 0

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        self._filled += nbytes
        if not self._expected and (head := self._LENGTH.search(self._buffer, 0, self._filled)):
            self._expected = head.end() + int(head[1])
        if self._filled == self._expected:
            self._filled = self._expected = 0
            self._transport.write(self._ANSWER)


async def serve_receiver(port: int) -> None:
    loop = asyncio.get_running_loop()
    await (await loop.create_server(_Receiver, "127.0.0.1", port, reuse_port=True, backlog=4096)).serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=("fastapi", "receive"))
    parser.add_argument("port", type=int)
    parser.add_argument("model", nargs="?")
    parser.add_argument("threads", nargs="?", type=int, default=1)
    parser.add_argument("--concurrent", action="store_true")
    arguments = parser.parse_args()
    if arguments.kind == "fastapi":
        serve_fastapi(arguments.port, arguments.model, arguments.threads, arguments.concurrent)
    else:
        uvloop.run(serve_receiver(arguments.port))


if __name__ == "__main__":
    main()
