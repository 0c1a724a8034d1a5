"""Answer a question from some passages: embed them, rerank the nearest, and write from the best.

python examples/retrieval/ask.py QUESTION [TARGET]
"""

import sys
from typing import Any

from tokenwire import Client

PASSAGES = [
    "The office opens at eight and closes at six, from Monday to Friday.",
    "A lost badge is replaced at the front desk, and costs ten euros.",
    "Visitors get a paper badge, and must return it when they leave.",
    "Laptops are replaced every three years, or sooner if they break.",
    "Bicycles go in the basement, which a badge unlocks.",
    "The canteen serves lunch from noon until two.",
    "Expenses are paid back within thirty days of the claim.",
]
NEAREST = 4


def on(model: str) -> dict[str, Any]:
    """Envoy routes by the header, and the replica refuses a call that is meant for another."""
    return {"model": model, "metadata": {"tokenwire-model": model}, "timeout": 120}


def main(question: str, target: str = "localhost:50051") -> None:
    with Client(target) as client:
        embedded = client.embed([question, *PASSAGES], **on("embedder"))
        asked, *vectors = (each.values for each in embedded.embeddings)
        # The vectors have a length of 1, so their product is their cosine.
        cosines = [sum(a * b for a, b in zip(asked, each, strict=True)) for each in vectors]
        nearest = [text for _, text in sorted(zip(cosines, PASSAGES, strict=True))[-NEAREST:]]

        [best] = client.rerank(question, nearest, top_n=1, **on("reranker")).ranks
        print(f"passage: {nearest[best.index]}")

        prompt = f"{nearest[best.index]}\n\nAnswer from the text above. {question}"
        chat = client.generate(
            messages=[{"role": "user", "content": prompt}],
            temperature=0,
            max_tokens=60,
            **on("writer"),
        )
        print("answer: ", end="")
        for chunk in chat:
            print(chunk.text, end="", flush=True)
        print()


if __name__ == "__main__":
    main(*sys.argv[1:])
