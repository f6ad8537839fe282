"""An embedder and a reranker behind the real server."""

import json

import openai
import pytest
import torch
from serving import serving
from support import assert_near
from tiny import text
from tiny_tasks import padding_tokenizer, sentences, with_head

library = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
TEXTS = ["short", *(x[:150] for x in sentences(30))]


def saved(model, folder):
    for part in (model, padding_tokenizer()):
        part.save_pretrained(folder)
    return str(folder)


def test_embeddings(tmp_path):
    parts = (
        modules.Transformer(saved(with_head(""), tmp_path / "bare"), max_seq_length=128),
        modules.Pooling(64, "mean"),
    )
    model = library.SentenceTransformer(
        modules=parts, prompts={"query": "find: ", "document": "keep: "}, device="cpu"
    )
    model.save(str(tmp_path / "whole"))
    with serving(tmp_path / "whole", "--lossless") as server:

        def embedded(texts, **options):
            return torch.tensor(
                [
                    x.embedding
                    for x in server.client.embeddings.create(model="tiny", input=texts, **options).data
                ]
            )

        assert_near(embedded(TEXTS), model.encode_document(TEXTS, convert_to_tensor=True))
        query = embedded("why", encoding_format="float", extra_body={"input_type": "query"})
        assert_near(query, model.encode_query(["why"], convert_to_tensor=True))
        long = embedded(text()[:900], extra_body={"truncate": True})
        assert_near(long, model.encode_document([text()[:900]], convert_to_tensor=True))
        for texts, options, message in [
            (["a", text()[:900]], {}, "input.1 is too long"),
            ("a", {"dimensions": 8}, "64 dimensions"),
            ([[1, 2]], {}, "input"),
            ("", {}, "input"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                embedded(texts, **options)
        assert server.fetch("/v1/completions", {"model": "tiny", "prompt": "a"})[0] == 404


def test_rerank(tmp_path):
    folder = saved(with_head("ForSequenceClassification", num_labels=1), tmp_path)
    expected = library.CrossEncoder(folder, device="cpu").rank("why", TEXTS, top_k=5)
    with serving(folder, "--lossless") as server:
        body = {"model": "tiny", "query": "why", "documents": TEXTS, "top_n": 5, "return_documents": True}
        results = server.client.post("/rerank", body=body, cast_to=object)["results"]
        status, content, _ = server.fetch("/v1/rerank", body | {"documents": [text()[:9000]]})
    assert [(x["index"], x["document"]["text"]) for x in results] == [
        (x["corpus_id"], TEXTS[x["corpus_id"]]) for x in expected
    ]
    assert [x["relevance_score"] for x in results] == pytest.approx([x["score"] for x in expected], abs=1e-5)
    assert (status, json.loads(content)["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize(
    ("head", "message"), [("", "how its tokens are pooled"), ("ForTokenClassification", "is a tagger")]
)
def test_other_models_are_not_served(head, message, cli, tmp_path):
    assert message in cli(f"serve {saved(with_head(head), tmp_path)} --lossless --port 0")[2]
