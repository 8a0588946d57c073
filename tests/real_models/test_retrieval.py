"""What FP8 does to a search: 200 paragraphs, 20 queries, against sentence-transformers in FP32."""

import numpy as np
import pytest
from pretrained import EMBEDDER, RERANKER, download, load, paragraphs, tokenizer
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from serving import Server

QUERIES = [
    "how do I catch an exception",
    "what does the with statement do",
    "when is an object garbage collected",
    "difference between a list and a tuple",
    "how are default argument values evaluated",
    "what is a metaclass",
    "how to format a number in a string",
    "rules for comparing objects of different types",
    "how does import find a module",
    "what is the scope of a local variable",
    "how do generators resume",
    "can dictionary keys be mutable",
    "setting a breakpoint in the debugger",
    "how does pattern matching bind names",
    "what happens when an attribute is missing",
    "integer division and remainder of negative numbers",
    "how do slices work",
    "what is a coroutine",
    "how to overload an arithmetic operator",
    "escape sequences in string literals",
]
DOCUMENTS = paragraphs()[:200]
SETTINGS = {
    "No FP8": ["--linear-dtype=keep"],
    "`per_token` (default)": [],
    "`per_token`, `channel`": ["--weight-granularity=channel"],
    "`per_token`, `block`": ["--weight-granularity=block"],
    "`delayed`": ["--recipe=delayed"],
    "`none`": ["--recipe=none"],
}


def unit_rows(vectors):
    vectors = vectors.astype(np.float64)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def best_ten(queries, documents):
    return np.argsort(-queries @ documents.T)[:, :10]


@pytest.fixture(scope="module")
def exact():
    model = SentenceTransformer(str(download(EMBEDDER)), device="cpu")
    return unit_rows(model.encode(QUERIES)), unit_rows(model.encode(DOCUMENTS))


@pytest.fixture(scope="module")
def reranking(exact):
    """For each query: its ten best paragraphs as pairs of texts, and their scores in FP32."""
    model, tokenize = load(RERANKER), tokenizer(RERANKER)
    batches = [
        tokenize([query] * 10, [DOCUMENTS[i] for i in found], padding=True, return_tensors="pt")
        for query, found in zip(QUERIES, best_ten(*exact), strict=True)
    ]
    return batches, np.stack([model(**batch).logits[:, 0] for batch in batches])


@pytest.mark.parametrize("setting", SETTINGS)
def test_embeddings(setting, exact, figures):
    tokenize = tokenizer(EMBEDDER)
    with Server(f"m={download(EMBEDDER)}", *SETTINGS[setting]) as server:

        def embed(texts):
            inputs = tokenize(texts, padding=True, return_tensors="np")
            return unit_rows(server.infer("m", dict(inputs)).as_numpy("embedding"))

        alone = embed(QUERIES[:1])[0]
        queries, documents = embed(QUERIES), embed(DOCUMENTS)
        later = embed(QUERIES[:1])[0]
    cosines = (np.vstack([queries, documents]) * np.vstack(exact)).sum(-1)
    pairs = zip(best_ten(queries, documents), best_ten(*exact), strict=True)
    overlap = np.mean([len(set(ours) & set(theirs)) / 10 for ours, theirs in pairs])
    stability = alone @ queries[0], alone @ later
    figures(
        ["Setting", "Mean cosine", "Lowest", "Top-10 overlap", "Alone, batched", "Alone, later"],
        setting,
        *(f"{cosine:.5f}" for cosine in (cosines.mean(), cosines.min())),
        f"{overlap:.3f}",
        *(f"{cosine:.6f}" for cosine in stability),
    )
    assert cosines.min() >= (1 - 1e-8 if setting == "No FP8" else 0.99)
    assert overlap >= 0.9
    if "default" in setting:
        assert cosines.mean() >= 0.995
    if setting != "`delayed`":
        np.testing.assert_array_equal(later, alone)


@pytest.mark.parametrize("setting", SETTINGS)
def test_reranking(setting, reranking, figures):
    batches, exact = reranking
    with Server(f"m={download(RERANKER)}", *SETTINGS[setting]) as server:
        replies = [server.infer("m", {k: v.numpy() for k, v in b.items()}) for b in batches]
    scores = np.stack([reply.as_numpy("logits")[:, 0] for reply in replies])
    correlations = [spearmanr(*pair).statistic for pair in zip(scores, exact, strict=True)]
    same_winner = (scores.argmax(-1) == exact.argmax(-1)).sum()
    figures(
        ["Setting", "Mean rank correlation", "Lowest", "Same first result", "Largest score change"],
        setting,
        f"{np.mean(correlations):.3f}",
        f"{min(correlations):.3f}",
        f"{same_winner} of {len(QUERIES)}",
        float(np.abs(scores - exact).max()),
    )
    assert np.mean(correlations) >= 0.95
    if setting == "No FP8":
        np.testing.assert_allclose(scores, exact, atol=1e-3)
