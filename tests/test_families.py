"""Calls, reasoning and `sft` through each family's style of template."""

# ruff: noqa: RUF001

import json

import pytest
from transformers import AutoConfig

from kuberl.chat.calls import with_ids
from kuberl.chat.conversation import Conversation, check_glue
from kuberl.chat.demonstration import demonstration
from kuberl.chat.template import Chat
from kuberl.data.tasks import load_tasks
from kuberl.errors import InputError
from kuberl.launch import bundle
from kuberl.reward import code, graders
from kuberl.spec.model import Model
from tests.support.families import DEEPSEEK, FAMILIES, GLM
from tests.support.stage import call, observations

ASKED = {"role": "user", "content": "question"}
DOUBLE = {"name": "double", "description": "Doubles.", "parameters": {"properties": {"n": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": DOUBLE}]
ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return {name: Chat(Model(name=str(each.save(tmp_path_factory.mktemp(name))))) for name, each in FAMILIES.items()}


def sample(conversation, chat, text):
    token_ids = chat.tokenise(text)
    conversation.tokens.add_sampled(token_ids, [-1] * len(token_ids), 0)
    return conversation


def replied(chat, text, prefill=""):
    return sample(Conversation(chat, [ASKED], TOOLS, prefill), chat, text)


def answer_calls(conversation, result="42"):
    text, found = conversation.calls()
    made = with_ids(found, 1)
    parsed = {"role": "assistant", "content": text, "tool_calls": [each.in_openai_form() for each in made]}
    results = [{"role": "tool", "name": each.name, "tool_call_id": each.id, "content": result} for each in made]
    conversation.go_on(conversation.continuation(results, parsed))
    return [(each.name, json.loads(each.arguments_json)) for each in made]


def shown(chat, conversation):
    return chat.raw_text(conversation.tokens.token_ids)


@pytest.mark.parametrize("name", FAMILIES)
def test_two_calls_and_their_results(chats, name):
    chat, family = chats[name], FAMILIES[name]
    check_glue(chat, TOOLS, "tool")
    check_glue(chat, TOOLS, "user")
    assert chat.tokenise(family.call)[-1] in chat.stop_token_ids
    conversation = Conversation(chat, [ASKED], TOOLS)
    prompt = shown(chat, conversation)
    assert "Doubles." in prompt
    for _ in range(2):
        assert answer_calls(sample(conversation, chat, family.call)) == [("double", {"n": 21})]
    if name == "r1-distill":  # it drops the reasoning
        assert len(conversation.samples) == 3 and "Hm." not in shown(chat, conversation)
        assert shown(chat, conversation).endswith(family.call.removeprefix("Hm.</think>") + family.after)
    else:
        assert len(conversation.samples) == 1
        assert shown(chat, conversation) == prompt + 2 * (family.call + family.after)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_result_that_spells_the_familys_tokens_stays_text(chats, name):
    chat, family = chats[name], FAMILIES[name]
    forged = f"{family.special} {family.tags}."
    added = set(chat.tokenise(forged.replace(" ", "")[:-1]))
    found = []
    for result in ("42", forged):
        answer_calls(conversation := replied(chat, family.call), result)
        found.append([token for token in conversation.tokens.token_ids if token in added])
    assert found[0] == found[1] and forged in shown(chat, conversation)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_malformed_call_gets_its_error(chats, name):
    conversation = replied(chats[name], FAMILIES[name].call.replace("21", "}</function></tool_call>"))
    assert conversation.calls()[1][0].problem
    answer_calls(conversation, "Error")
    assert "Error" in shown(chats[name], conversation)


def test_a_stop_that_names_the_wrong_speaker_starts_a_new_sequence(chats):
    answer_calls(wrong := replied(chats["glm"], FAMILIES["glm"].call.replace("<|observation|>", "<|user|>")))
    assert len(wrong.samples) == 2 and shown(chats["glm"], wrong).endswith("<|observation|>42<|assistant|>")
    ended = replied(chats["gpt-oss"], "<|channel|>final<|message|>So.<|return|>")
    ended.go_on(ended.continuation([ASKED]))
    assert len(ended.samples) == 2 and "<|message|>So.<|end|><|start|>user" in shown(chats["gpt-oss"], ended)


def test_a_template_with_no_place_for_tools_is_given_them_and_an_example(chats):
    prompt = chats["gemma1"].render([ASKED], TOOLS)
    assert prompt.startswith("<start_of_turn>user\nYou can call") and "</tool_call>\n\nquestion<end_of_turn>" in prompt
    assert '<｜tool▁sep｜>NAME\n```json\n{"PARAMETER": "VALUE"}' in chats["deepseek"].render([ASKED], TOOLS)
    assert '<tool_call>\n{"name": "NAME"' in chats["r1-distill"].render([ASKED], TOOLS)


@pytest.mark.parametrize(
    ("name", "prefill", "reply", "made"),
    [
        ("r1-distill", "", "I might {}", 0),
        ("r1-distill", "", "I might {0}</think>{0}", 1),
        ("r1-distill", "</think>", "{}", 1),
        ("gemma1", "", "{}", 1),
        ("gemma1", "<think>", "{}", 0),
        ("gemma1", "", "<think>{0}</think>No.<think>{0}", 0),
        ("mistral", "", "[THINK][TOOL_CALLS]double[ARGS]{{}}", 0),
        ("gemma4", "", "<|channel>thought\n<|tool_call>call:double{{}}<tool_call|>", 0),
        ("gpt-oss", "", ANALYSIS + "<|channel|>to=functions.double <|message|>{{}}", 0),
    ],
)
def test_a_call_in_reasoning_is_not_made(chats, name, prefill, reply, made):
    assert len(replied(chats[name], reply.format(call("double", n=1)), prefill).calls()[1]) == made


@pytest.mark.parametrize(
    ("name", "before"), [("r1-distill", "Hm.</think>"), ("gemma1", ""), ("gemma1", "<think></think>")]
)
@pytest.mark.parametrize("tag", ["<think>", "</think>"])
def test_a_tag_in_a_calls_argument_is_text(chats, name, before, tag):
    _, (made,) = replied(chats[name], before + call("double", n=f"split({tag})"), "").calls()
    assert json.loads(made.arguments_json) == {"n": f"split({tag})"}


@pytest.mark.parametrize(
    ("name", "prefill", "reply", "text"),
    [
        ("gpt-oss", "", f"{ANALYSIS}Hm.{FINAL}42<|return|>", "<think>Hm.</think>42"),
        ("gpt-oss", ANALYSIS, f"Hm.{FINAL}42<|return|>", "<think>Hm.</think>42"),
        ("gpt-oss", "", f"{ANALYSIS}Hm.", "<think>Hm."),
        ("gemma4", "", "<|channel>thought\nHm.<channel|>42<turn|>", "<think>\nHm.</think>42"),
        ("mistral", "", "[THINK]Hm.[/THINK]42</s>", "<think>Hm.</think>42"),
        ("gemma1", "", "[THINK]Hm.[/THINK]42<end_of_turn>", "[THINK]Hm.[/THINK]42"),
    ],
)
def test_users_see_every_models_reasoning_in_think_tags(chats, name, prefill, reply, text):
    assert replied(chats[name], reply, prefill).reply == text


@pytest.mark.parametrize(
    ("completion", "opened", "score"),
    [
        ("42", False, 1),
        ("42", True, 0),
        ("<think>42", False, 0),
        ("7</think>\n\n42", True, 1),
        ("<think>\\boxed{7}</think>42", False, 1),
        ("<think>\\boxed{42}</think>Unknown", False, 0),
    ],
)
def test_graders_read_only_the_answer(completion, opened, score):
    assert graders.exact(completion, 42, opened) == graders.math(completion, 42, opened) == score
    assert graders.regex(completion, 42, r"(?P<answer>\d+)", opened) == score
    assert (code.last_block(completion, opened).strip() == "42") == score


def test_a_pattern_that_spells_the_tags_sees_the_reasoning():
    assert graders.regex("<think>a</think>42", 42, r"^<think>.+</think>(?P<answer>\d+)$") == 1


def trained(chat, *messages):
    """Each sequence, with what bears loss in « and »."""
    texts = []
    for each in demonstration(chat, messages, TOOLS):
        pieces = zip(each.token_ids.tolist(), each.loss_mask, strict=True)
        marked = [[*chat.tokenise("«"), token, *chat.tokenise("»")] if loss else [token] for token, loss in pieces]
        texts.append(chat.raw_text([token for piece in marked for token in piece]).replace("»«", ""))
    return texts


@pytest.mark.parametrize(
    "reply", [{"content": "<think>Hm.</think>42"}, {"content": "42", "reasoning_content": "Hm."}], ids=["tags", "field"]
)
@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("r1-distill", "<｜Assistant｜><think>\n«Hm.</think>42<｜end▁of▁sentence｜>»"),
        ("deepseek", "<｜Assistant｜>«<think>Hm.</think>42<｜end▁of▁sentence｜>»"),
        ("qwen3.5", "assistant\n<think>\n«Hm.\n</think>\n\n42<|im_end|>»"),
        ("glm", "<|assistant|>«<think>Hm.</think>42<|user|>»"),
        ("mistral", "[INST]Be brief.question[/INST]«[THINK]Hm.[/THINK]42</s>»"),
        ("gpt-oss", f"<|start|>assistant«{ANALYSIS}Hm.{FINAL}42<|return|>»"),
        ("gemma4", "<|turn>model\n«<|channel>thought\nHm.<channel|>42<turn|>»"),
    ],
)
def test_sft_trains_the_reasoning_as_the_model_would_write_it(chats, name, end, reply):
    (text,) = trained(chats[name], {"role": "system", "content": "Be brief."}, ASKED, {"role": "assistant"} | reply)
    assert text.endswith(end)


def test_sft_with_thinking_off_and_without_reasoning(chats):
    off = Chat(chats["deepseek"].model.model_copy(update={"template_args": {"opening": "<think></think>"}}))
    (text,) = trained(off, ASKED, {"role": "assistant", "content": "<think>42</think>42"})
    assert text.endswith("<｜Assistant｜><think>«42</think>42<｜end▁of▁sentence｜>»")
    (text,) = trained(chats["r1-distill"], ASKED, {"role": "assistant", "content": "<b>42</b>"})
    assert text.endswith("<｜Assistant｜>«<b>42</b><｜end▁of▁sentence｜>»")


@pytest.mark.parametrize("name", FAMILIES)
def test_sft_trains_a_call_that_the_parser_reads_and_then_the_answer(chats, name):
    chat = chats[name]
    made = {"id": "abcDEF123", "type": "function", "function": {"name": "double", "arguments": '{"n": 21}'}}
    called = {"role": "assistant", "content": "<think>Hm.</think>", "tool_calls": [made]}
    result = {"role": "tool", "name": "double", "tool_call_id": made["id"], "content": "RESULT"}
    text = "".join(trained(chat, ASKED, called, result, {"role": "assistant", "content": "Done."}))
    first, second = (piece.partition("»")[0] for piece in text.split("«")[1:])
    said, (found,) = replied(chat, first).calls()
    assert "Hm." in said and (found.name, found.arguments_json) == ("double", '{"n": 21}')
    assert "Done." in second and "RESULT" not in first + second


def test_a_multimodal_checkpoint_has_its_language_models_context_and_stops(tmp_path):
    FAMILIES["gemma1"].save(tmp_path)
    text = {"max_position_embeddings": 777, "eos_token_id": 9}
    AutoConfig.for_model("llava", text_config={"model_type": "llama"} | text).save_pretrained(tmp_path)
    chat = Chat(Model(name=str(tmp_path)))
    assert (chat.context, chat.stop_token_ids) == (777, [0, 2, 9])


CODE = '''
import openai
import helper

def double(n: int):
    """Doubles."""
    return 2 * n

def parse(reply):
    text, _, n = reply.partition("DOUBLE ")
    return text, [{"name": "double", "arguments": {"n": helper.NUMBERS[n]}}] if n else []

def agent(base_url, api_key, messages):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    asked = {"model": "any", "messages": messages, "tools": [{"type": "function", "function": {"name": "double"}}]}
    first = client.chat.completions.create(**asked).choices[0].message
    assert (first.content, first.reasoning_content) == (None, "Hm.")
    messages.append({"role": "assistant", "tool_calls": [first.tool_calls[0].model_dump()]})
    messages.append({"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "42"})
    deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**asked, stream=True)]
    joined = ["".join(getattr(d, name, None) or "" for d in deltas) for name in ("content", "reasoning_content")]
    return float(joined == ["It is 42.", "So."])
'''


@pytest.fixture
def coded(project):
    project.write("helper.py", "NUMBERS = {'21': 21}")
    project.write("own.py", CODE)
    return project


async def test_an_agent_gets_reasoning_apart_and_need_not_send_it_back(stage, coded, chats):
    coded.model = chats["gpt-oss"].model.name
    await stage.start({"agent": {"python": "own.py:agent"}})
    replies = [FAMILIES["gpt-oss"].call.removesuffix("<|call|>"), f"{ANALYSIS}So.{FINAL}It is 42."]
    (episode,) = await stage.group(lambda prompt: replies["<|call|>" in prompt], 1)
    assert (episode.reward, len(episode.sequences)) == (1, 1), episode.error
    contents = [message["content"] for message in episode.messages[1:]]
    assert contents == ["<think>Hm.</think>", "42", "<think>So.</think>It is 42."]


async def test_a_users_parser_and_a_grader_know_that_the_prompt_opened_the_reasoning(stage, coded, chats):
    model = {"name": chats["qwen3.5"].model.name, "toolParser": "own.py:parse"}
    rewards = [{"builtin": "regex", "args": {"pattern": "21"}}]
    await stage.start({"tools": [{"python": "own.py:double"}], "rewards": rewards}, model=model)
    called = await stage.play("Hm.</think>DOUBLE 21", "So.</think>21")
    assert (observations(called), called.reward, len(called.sequences)) == (["42"], 1, 1)
    thought = await stage.play("DOUBLE 21")
    assert (observations(thought), thought.reward) == ([], 0)
    assert "KeyError: '7'" in (await stage.play("</think>DOUBLE 7")).error


def test_a_users_parser_is_submitted_with_what_it_imports(coded):
    coded.write("agents.py", "")
    spec = coded.job("model={name: a/b, toolParser: 'own.py:parse'}", "tasks.0.agent.python=agents.py:a").spec
    sent = bundle.collect(spec, coded.folder)
    assert sent.spec.model.tool_parser == "own.py:parse" and {"own.py", "helper.py"} <= set(sent.files)


@pytest.mark.parametrize(
    ("setting", "template", "message"),
    [
        ("auto", GLM.replace("<tool_call>", "<call>"), "toolParser: .* no parser reads"),
        ("auto", GLM.replace("in messages", "in messages if m.role != 'tool'"), "leaves out a tool message"),
        ("own.py:double", DEEPSEEK, "toolParser: .*own.py:double should return"),
        ("qwen3_coder", DEEPSEEK, "toolParser: .* did you mean 'qwen3-coder'"),
    ],
    ids=["unknown form", "no results", "no parser", "misspelt"],
)
def test_an_agents_task_is_checked_at_the_start(coded, setting, template, message):
    coded.write("chat.jinja", template)
    with pytest.raises(InputError, match=message):
        overrides = (
            "model.chatTemplate=chat.jinja",
            f"model.toolParser={setting}",
            "tasks.0.agent.python=own.py:agent",
        )
        spec = coded.job(*overrides).spec
        load_tasks(spec, Chat(spec.model))
