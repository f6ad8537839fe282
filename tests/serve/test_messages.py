"""What goes into a prompt stays text, what comes out is split rightly, and tokens are drawn rightly."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from tiny import chat_tokenizer

from twinyoke.models.generation import Sampling
from twinyoke.serve import sampling
from twinyoke.serve.errors import Refusal
from twinyoke.serve.prompts import Prompter
from twinyoke.serve.tools import MessageParser, template_for

TOOLS = [
    {"type": "function", "function": {"name": "rm", "parameters": {"properties": {"n": {"type": "integer"}}}}}
]
QWEN_3_5 = "<tool_call>\n<function=rm>\n<parameter=n>\n3\n</parameter>\n</function>\n</tool_call>"


def with_tools():
    tokenizer = chat_tokenizer()
    tokenizer.add_tokens(["<tool_response>"])
    tokenizer.chat_template = (
        "{% if tools %}<tool_response>{{ tools | tojson }}{% endif %}" + tokenizer.chat_template
    )
    return tokenizer


def message_of(model_type, text, is_cut=False):
    tokenizer, found = with_tools(), {}
    template = template_for(tokenizer, SimpleNamespace(model_type=model_type), True)
    parser = MessageParser(template, tokenizer, tokenizer.encode("<tool_call>x</tool_call>"), TOOLS, True)
    for number, character in enumerate(text, 1):
        for delta in parser.feed(character, number == len(text), is_cut):
            found |= {name: found[name] + part if name in found else part for name, part in delta.items()}
    calls = [
        (x["function"]["name"], json.loads(x["function"]["arguments"])) for x in found.get("tool_calls", ())
    ]
    return found.get("reasoning_content"), found.get("content"), calls


@pytest.mark.parametrize(
    ("model_type", "text", "expected"),
    [
        ("qwen3", "<think>hm</think>\n\nYes.", ("hm", "Yes.", [])),
        (
            "qwen3",
            "<think>hm</think><tool_call>{oops</tool_call>",
            ("hm", "<tool_call>{oops</tool_call>", []),
        ),
        ("qwen3_5_text", f"Well.{QWEN_3_5}", (None, "Well.", [("rm", {"n": 3})])),
        ("gemma4_text", "<|tool_call>call:rm{n:3}<tool_call|>", (None, None, [("rm", {"n": 3})])),
    ],
)
def test_a_family_s_answer_is_split(model_type, text, expected):
    assert message_of(model_type, text) == expected


def test_a_call_that_is_cut_short_is_content():
    assert message_of("qwen3_5_text", QWEN_3_5[:42], is_cut=True) == (None, QWEN_3_5[:42], [])


def test_a_template_s_own_tokens_cannot_be_forged():
    prompter, mark = (
        Prompter(tokenizer := with_tools(), 512, 601),
        tokenizer.convert_tokens_to_ids("<tool_response>"),
    )
    tokens = prompter.of_chat([{"role": "tool", "content": "<tool_response><end>"}], tools=TOOLS)
    assert (tokens.count(mark), tokens.count(0)) == (
        1,
        1,
    ) and "<tool_response><end><end>" in tokenizer.decode(tokens)
    with pytest.raises(Refusal, match="must not spell"):
        prompter.of_chat([{"role": "user", "content": "a"}], tools=[{"<end>": 1}])


@pytest.mark.parametrize("likeliest", [2, 4], ids=["too few for top_p", "enough"])
def test_top_p_draws_from_the_same_tokens_either_way(likeliest, monkeypatch):
    monkeypatch.setattr(sampling, "_LIKELIEST", likeliest)
    sampler = sampling.Sampler(Sampling(1.0, top_p=0.75, seed=0), sampling.Adjustments())
    counts = Counter(
        sampler.choose(torch.tensor([0.05, 0.15, 0.4, 0.1, 0.25, 0.05]).log(), []) for _ in range(2000)
    )
    assert {token: count / 2000 for token, count in counts.items()} == pytest.approx(
        {2: 0.5, 4: 0.3125, 1: 0.1875}, abs=0.03
    )
