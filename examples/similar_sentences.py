"""Text in, similar sentences out.

pip install openai numpy
fuseline serve hf:Xenova/all-MiniLM-L6-v2 --name minilm &
python examples/similar_sentences.py "How do I get my money back?"
"""

import argparse
from pathlib import Path

import numpy as np
from openai import OpenAI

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
sentences = arguments.sentences.read_text("utf-8-sig").splitlines() if arguments.sentences else SENTENCES

client = OpenAI(base_url=f"http://{arguments.server}/v1", api_key="unused")
answer = client.embeddings.create(model="minilm", input=[arguments.query, *sentences])
query, *others = (np.array(item.embedding) for item in answer.data)
for similarity, sentence in sorted(zip(others @ query, sentences, strict=True), reverse=True)[:3]:
    print(f"{similarity:5.2f}  {sentence}")
