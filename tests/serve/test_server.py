"""A language model behind the real server, driven by the official client."""

import copy
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
import torch
from serving import serving
from tiny import VOCABULARY, chat_tokenizer, text, tiny_model

from twinyoke.attention import Full, Window
from twinyoke.models import apply, save
from twinyoke.serve import schemas

CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
BROKEN_CALL = "<tool_call>{oops</tool_call>"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
SECRET = "my private question"
ENDLESS = {"max_tokens": 60_000, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """The tokenizer has a whole tool call as one token, so that a bias makes a random model call it."""
    tokenizer = chat_tokenizer()
    tokenizer.add_tokens([CALL, BROKEN_CALL])
    tokenizer.chat_template = (
        "{% if tools %}Use <tool_call> for {{ tools | tojson }}<end>{% endif %}"
        "{% for m in messages if m.tool_calls %}{{ m.tool_calls[0].function.arguments.city }}{% endfor %}"
        "{% if messages[-1].role == 'system' %}{{ raise_exception('a user must speak last') }}{% endif %}"
    ) + tokenizer.chat_template
    model = tiny_model(vocab_size=VOCABULARY + 2, max_position_embeddings=65536)
    apply(model, [Window(20, sinks=2), Full(), Window(9), Window(9)])
    save(model, folder := tmp_path_factory.mktemp("model"), tokenizer=tokenizer)
    return folder, model, tokenizer


@pytest.fixture(scope="module")
def server(parts):
    with serving(parts[0]) as running:
        yield running
        assert SECRET not in running.log() and "Traceback" not in running.log()


def ask(server, content=SECRET, **options):
    options = {
        "messages": [{"role": "user", "content": content}],
        "max_tokens": 12,
        "temperature": 0,
    } | options
    return server.client.chat.completions.create(model="tiny", **options)


def fresh(parts, content, count=12):
    _, model, tokenizer = parts
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, return_tensors="pt"
    )
    new = model.generate(inputs["input_ids"], max_new_tokens=count)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True), inputs["input_ids"].shape[1]


def test_an_answer_whole_and_streamed(server, parts):
    expected, prompt_tokens = fresh(parts, SECRET, 70)
    whole = ask(server, max_tokens=70)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (prompt_tokens, 70)
    *chunks, last = ask(server, max_tokens=70, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].choices[0].finish_reason == "length"
    assert last.usage.prompt_tokens_details.cached_tokens == prompt_tokens - 1


def test_a_document_is_read_once(server, parts):
    document = text()[5000:9000]
    first = ask(server, f"{document} Why?")
    ask(server, text()[20_000:22_000])
    second = ask(server, f"{document} How many?")
    assert first.usage.prompt_tokens_details.cached_tokens < 9
    assert second.usage.prompt_tokens - second.usage.prompt_tokens_details.cached_tokens < 20
    assert second.choices[0].message.content == fresh(parts, f"{document} How many?")[0]


def test_many_clients_get_their_own_answers(server, parts):
    questions = [text()[n * 50 : n * 400 + 100] for n in range(20)]
    with ThreadPoolExecutor(20) as pool:
        answers = list(pool.map(lambda question: ask(server, question).choices[0].message.content, questions))
    assert answers == [fresh(parts, question)[0] for question in questions]


def test_completions_and_logprobs(server, parts):
    _, model, tokenizer = parts
    prompts, options = ["The value of", "A class"], {"model": "tiny", "temperature": 0, "max_tokens": 3}
    found = server.client.completions.create(prompt=prompts, logprobs=2, **options)
    for choice, prompt in zip(found.choices, prompts, strict=True):
        tokens = model.generate(torch.tensor([ids := tokenizer.encode(prompt)]), max_new_tokens=3)
        top = model(tokens).logits[0, len(ids) - 1 : -1].log_softmax(1).amax(1)
        assert prompt + choice.text == tokenizer.decode(tokens[0])
        assert choice.logprobs.token_logprobs == pytest.approx(top.tolist(), abs=1e-4)
        assert server.client.completions.create(prompt=ids, **options).choices[0].text == choice.text
    choice = ask(server, logprobs=True, top_logprobs=3, max_tokens=40).choices[0]
    spelled = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
    assert spelled.decode(errors="replace") == choice.message.content
    assert all(
        len(x.top_logprobs) == 3 and x.top_logprobs[0].logprob == x.logprob for x in choice.logprobs.content
    )


def test_sampling_fields(server):
    def said(**options):
        return [choice.message.content for choice in ask(server, **{"temperature": 1.5} | options).choices]

    greedy = said(temperature=0)
    assert said(seed=3, n=2) == said(seed=3, n=2) != said(seed=5, n=2) and len(set(said(seed=3, n=2))) == 2
    assert said(top_p=0) == said(extra_body={"top_k": 1}) == said(extra_body={"min_p": 1}) == greedy != said()
    assert said(logit_bias={"0": 100}) == [""]
    for penalty in ("presence_penalty", "frequency_penalty"):
        choices = [ask(server, logprobs=True, max_tokens=200, **{penalty: x}).choices[0] for x in (-2, 2)]
        repeating, varied = ({tuple(x.bytes) for x in choice.logprobs.content} for choice in choices)
        assert len(repeating) < len(varied)


def test_a_stop_string_that_spans_tokens(server):
    whole = ask(server, max_tokens=40).choices[0].message.content
    stop = whole[20:29]
    chunks = list(ask(server, max_tokens=40, stop=["never", stop], stream=True))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole[: whole.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_tool_calls(server):
    options = {"tools": TOOLS, "logit_bias": {str(VOCABULARY): 100}, "max_tokens": 2}
    message = ask(server, **options).choices[0].message
    assert [(x.function.name, json.loads(x.function.arguments)) for x in message.tool_calls] == [
        ("weather", {"city": "Oslo"})
    ] * 2
    calls = [
        call
        for chunk in ask(server, stream=True, **options)
        for call in chunk.choices[0].delta.tool_calls or ()
    ]
    assert [call.index for call in calls] == [0, 1] and not message.content
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rain"}
    assert ask(server, messages=[{"role": "user", "content": "?"}, message, result], tools=TOOLS).choices
    assert ask(server, **options | {"tool_choice": "none"}).choices[0].message.content == CALL * 2
    assert len(ask(server, parallel_tool_calls=False, **options).choices[0].message.tool_calls) == 1
    assert not ask(server, stop='"Oslo', **options).choices[0].message.tool_calls
    broken = ask(server, **options | {"logit_bias": {str(VOCABULARY + 1): 100}}).choices[0].message
    assert (broken.content, broken.tool_calls) == (BROKEN_CALL * 2, None)


def test_a_special_token_in_a_message_stays_text(server, parts):
    tokenizer = copy.deepcopy(parts[2])
    expected = [
        *tokenizer.encode("user: a<end>b", split_special_tokens=True),
        0,
        *tokenizer.encode("assistant:\n"),
    ]
    assert expected.count(0) == 1
    answer = server.client.completions.create(model="tiny", prompt=expected, temperature=0, max_tokens=12)
    for content in ("a<end>b", [{"type": "text", "text": "a<e"}, {"type": "text", "text": "nd>b"}]):
        found = ask(server, content)
        assert (
            found.usage.prompt_tokens == len(expected)
            and found.choices[0].message.content == answer.choices[0].text
        )


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"model": "/etc/passwd"}, 404, "model"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format.type"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"reasoning_effort": "high"}, 400, "reasoning_effort"),
        ({"chat_template": "{{ 1 }}"}, 400, "chat_template"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, 400, "enable_thinking"),
        ({"temperature": -1}, 400, "temperature"),
        ({"top_logprobs": 2}, 400, "top_logprobs"),
        ({"logit_bias": {"9999": 1}}, 400, "logit_bias"),
        ({"max_tokens": 70_000}, 400, "max_tokens"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "system", "content": SECRET}]}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "\x01" * 70_000}]}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "a" * 5_000_000}]}, 400, "messages"),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x.png"}}]}
                ]
            },
            400,
            "messages.0.content.0.type",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_honoured_is_refused(server, fields, status, param):
    found, body, _ = server.fetch(
        "/v1/chat/completions", {"model": "tiny", "messages": [{"role": "user", "content": SECRET}]} | fields
    )
    error = json.loads(body)["error"]
    assert (found, error["param"], error["type"]) == (
        status,
        param,
        "invalid_request_error",
    ) and SECRET not in body


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"[" * 100_000, b"\xff", rb'{"model": "tiny", "prompt": "\ud800"}'],
    ids=lambda x: str(x[:9]),
)
def test_a_damaged_body(server, body):
    status, content, _ = server.fetch("/v1/completions", body)
    assert status == 400 and json.loads(content)["error"]["message"]


def test_a_million_bad_items_are_one_error():
    with pytest.raises(pydantic.ValidationError) as caught:
        schemas.Completion.model_validate_json(json.dumps({"model": "tiny", "prompt": [1.5] * 1_000_000}))
    assert caught.value.error_count() < 9


def test_other_routes_and_limits(server):
    assert (
        [model.id for model in server.client.models.list()]
        == [server.client.models.retrieve("tiny").id]
        == ["tiny"]
    )
    assert server.fetch("/health")[0] == 200 and server.fetch("/docs")[0] == 404
    assert server.fetch("/v1/completions", b"{}", **{"Content-Length": str(9 << 20)})[0] == 413
    with pytest.raises(openai.NotFoundError):
        server.client.embeddings.create(model="tiny", input="a")
    with pytest.raises(openai.BadRequestError, match="only the tokens 0 to"):
        server.client.completions.create(model="tiny", prompt=[5, -1])
    before = server.metric("twinyoke_tokens_total", kind="generated")
    ask(server, max_tokens=3)
    assert server.metric("twinyoke_tokens_total", kind="generated") == before + 3


def test_a_web_page_cannot_call_it(server):
    body = {"model": "tiny", "prompt": "a"}
    assert server.fetch("/v1/completions", body)[0] == 200
    for header in ({"Origin": "https://example.org"}, {"Origin": "null"}, {"Host": "example.org:8000"}):
        status, _, headers = server.fetch("/v1/completions", body, **header)
        assert status == 403 and "access-control-allow-origin" not in headers


def test_a_full_queue_and_clients_that_leave(server):
    before, streams = server.metric("twinyoke_cancelled_total"), [ask(server, stream=True, n=16, **ENDLESS)]
    server.wait_for("twinyoke_running", 16)
    streams += [ask(server, stream=True, n=16, **ENDLESS) for _ in range(4)]
    with pytest.raises(openai.RateLimitError):
        ask(server)
    for stream in streams:
        stream.close()
    server.wait_for("twinyoke_running", 0)
    with pytest.raises(openai.APITimeoutError):
        ask(server, timeout=0.3, **ENDLESS)
    server.wait_for("twinyoke_cancelled_total", before + 6)
    server.wait_for("twinyoke_running", 0)
    assert server.metric("twinyoke_tokens_total", kind="generated") < 60_000


def test_a_key_an_origin_and_sigterm(tmp_path):
    for part in (tiny_model(max_position_embeddings=65536), chat_tokenizer()):
        part.save_pretrained(tmp_path)
    with serving(tmp_path, "--lossless", "--allow-origin", "https://example.org", key="k3y") as server:
        for wrong in ("", "Bearer k3", "Basic k3y", "Bearer é"):
            assert (
                server.fetch("/v1/models", Authorization=wrong)[0]
                == server.fetch("/metrics", Authorization=wrong)[0]
                == 401
            )
        assert server.fetch("/health", Authorization="")[0] == 200
        status, _, headers = server.fetch("/v1/models", Origin="https://example.org")
        assert (status, headers["access-control-allow-origin"]) == (200, "https://example.org")
        assert server.fetch("/v1/models", Origin="https://example.com")[0] == 403
        with pytest.raises(openai.BadRequestError, match="no tool calls"):
            ask(server, tools=TOOLS)
        next(stream := ask(server, stream=True, **ENDLESS))
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(20) == -signal.SIGTERM and "Traceback" not in server.log()


def test_what_stops_it_from_starting(parts, cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in cli(f"serve {parts[0]} --port {taken.getsockname()[1]}")[2]
    assert "needs --api-key" in cli(f"serve {parts[0]} --host 0.0.0.0")[2]
    assert "too small" in cli(f"serve {parts[0]} --port 0 --cache-memory 1kB")[2]
    assert (
        cli(f"serve {parts[0]} --cache-memory much")[0] == cli(f"serve {parts[0]} --allow-origin *")[0] == 2
    )
    for part in (tiny_model(), parts[2]):
        part.save_pretrained("stock")
    assert "--lossless" in cli("serve stock --port 0")[2]
