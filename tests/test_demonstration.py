"""What `sft` trains of a conversation."""

import pytest

from kuberl.chat.demonstration import demonstration
from kuberl.chat.template import Chat
from kuberl.data.tasks import load_tasks
from kuberl.errors import InputError
from kuberl.spec.model import Model

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def trained(folder, *turns):
    chat = Chat(Model(name=str(folder)))
    messages = [{"role": role, "content": content, **dict(*more)} for role, content, *more in turns]
    return [chat.raw_text(each.token_ids[each.loss_mask].tolist()) for each in demonstration(chat, messages)]


def test_only_the_assistants_turns_and_their_ends_bear_loss(chat_models):
    turns = [("system", "s"), ("user", "q"), ("assistant", " one "), ("user", "r"), ("assistant", "two"), ("user", "x")]
    assert trained(chat_models["chatml"], *turns) == [" one <|im_end|>two<|im_end|>"]
    assert trained(chat_models["llama3"], *turns) == ["one<|eot_id|>two<|eot_id|>"]


def test_thinking_that_the_template_later_drops_is_trained_in_a_sequence_of_its_own(chat_models):
    turns = [("user", "q"), ("assistant", "<think>a</think>b"), ("user", "r"), ("assistant", "<think>c</think>d")]
    expected = [f"<think>\n{thought}\n</think>\n\n{said}<|im_end|>" for thought, said in ("ab", "cd")]
    assert trained(chat_models["qwen3"], *turns) == expected


def test_a_call_is_trained_and_its_result_is_not(chat_models):
    turns = [("user", "q"), ("assistant", "", {"tool_calls": [CALL]}), ("tool", "RESULT"), ("assistant", "done")]
    (text,) = trained(chat_models["qwen3"], *turns)
    assert '"name": "add"' in text and "RESULT" not in text and text.endswith("</tool_call><|im_end|>done<|im_end|>")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "user", "content": "q"}]}, "field 'messages': should be chat messages, with an"),
        ({"prompt": "q"}, "no field 'answer'"),
        ({"messages": [{"role": "assistant", "tool_calls": "[]"}]}, "tool_calls should be a list"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": "f"}]}]}, "tool_calls should be a list"),
        ({"prompt": "q", "answer": [{"role": "user", "content": "a"}]}, "should begin with the assistant's turn"),
        ({"mesages": []}, "did you mean 'mesages'"),
        ({"prompt": "q", "answer": "x" * 300}, "tokens"),
    ],
)
def test_a_row_that_cannot_be_trained_is_named(project, row, message):
    project.rows("train.jsonl", [{"prompt": "q", "answer": 1}, row])
    spec = project.job("algorithm={name: sft}", "tasks.0.rewards=null", "sampling=null").spec
    with pytest.raises(InputError, match=f"train.jsonl:2: .*{message}"):
        load_tasks(spec, Chat(spec.model))


def test_a_prompt_and_its_label_are_a_conversation(project):
    talk = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "7"}]
    project.rows(
        "train.jsonl", [{"messages": talk}, {"prompt": "q", "answer": 7}, {"prompt": talk[:1], "answer": talk[1:]}]
    )
    spec = project.job("algorithm={name: sft}", "tasks.0.rewards=null", "sampling=null").spec
    assert [row.messages for row in load_tasks(spec, Chat(spec.model))[0].rows.values()] == [talk] * 3
