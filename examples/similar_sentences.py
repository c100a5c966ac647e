"""Text in, similar sentences out.

    pip install transformers 'tritonclient[http]'
    fuseline serve &
    python examples/similar_sentences.py "How do I get my money back?"

The first run downloads MiniLM (90 MB) and uploads it to the server.
"""

import argparse
from pathlib import Path

import httpx
import numpy as np
import tritonclient.http as triton
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "Refunds are paid to the original card within five days.",
    "Parcels usually arrive in two to four working days.",
    "You can reset your password from the sign-in page.",
    "Our shop in Lisbon is open from nine until six.",
    "The warranty covers faulty parts for two years.",
]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("query")
parser.add_argument("--sentences", type=Path, help="a file with one sentence on each line")
parser.add_argument("--server", default="127.0.0.1:8000")
arguments = parser.parse_args()
sentences = arguments.sentences.read_text().splitlines() if arguments.sentences else SENTENCES

if not httpx.get(f"http://{arguments.server}/v2/models/minilm/ready").is_success:
    with Path(hf_hub_download(REPOSITORY, "onnx/model.onnx")).open("rb") as model:
        httpx.put(f"http://{arguments.server}/api/models/minilm", content=model, timeout=None).raise_for_status()

tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
tensors = tokenizer([arguments.query, *sentences], padding=True, truncation=True, return_tensors="np")
inputs = [triton.InferInput(name, value.shape, "INT64").set_data_from_numpy(value) for name, value in tensors.items()]
with triton.InferenceServerClient(arguments.server) as client:
    tokens = client.infer("minilm", inputs).as_numpy("last_hidden_state")

# A sentence's vector is the mean of its tokens', scaled to length 1.
vectors = (tokens * tensors["attention_mask"][..., None]).sum(axis=1)
vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
for similarity, sentence in sorted(zip(vectors[1:] @ vectors[0], sentences, strict=True), reverse=True)[:3]:
    print(f"{similarity:5.2f}  {sentence}")
