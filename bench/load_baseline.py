"""The baseline for one client: a plain FastAPI route that calls onnxruntime in process, with the same binary tensors.

python -m bench.load_baseline MODEL.onnx PORT
"""

import json
import sys

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI, Request, Response


def main() -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(sys.argv[1], options)
    app = FastAPI()

    @app.post("/v2/models/tiny/infer")
    async def infer(request: Request) -> Response:
        body, split = await request.body(), int(request.headers["Inference-Header-Content-Length"])
        (tensor,) = json.loads(body[:split])["inputs"]
        (y,) = session.run(None, {tensor["name"]: np.frombuffer(body[split:], np.float32).reshape(tensor["shape"])})
        output = {"name": "y", "datatype": "FP32", "shape": y.shape, "parameters": {"binary_data_size": y.nbytes}}
        header = json.dumps({"model_name": "tiny", "outputs": [output]}).encode()
        return Response(header + y.tobytes(), headers={"Inference-Header-Content-Length": str(len(header))})

    uvicorn.run(app, port=int(sys.argv[2]), log_level="warning", access_log=False)


if __name__ == "__main__":
    main()
