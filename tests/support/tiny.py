"""A tiny random chat model, and plain transformers run a row at a time as the reference."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY, END_OF_TURN = 301, 2
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "tie_word_embeddings": False}


def tokenizer(template=CHATML, special=("<|im_start|>", "<|im_end|>"), tags=()):
    """`tags` are tokens that are not marked as special, like Qwen's <think>."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - len(tags),
        special_tokens=["<|endoftext|>", *special],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(["system user assistant question number ab What is the answer, please think"] * 9, trainer)
    bpe.add_tokens(list(tags))
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|endoftext|>", chat_template=template)


def save(folder, kind="llama", seed=0, chat=(), **settings):
    sizes = {
        "vocab_size": VOCABULARY,  # odd, so that ranks hold unequal shards
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "eos_token_id": 0,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | settings))
    # Defaults that no engine may apply.
    model.generation_config = GenerationConfig(do_sample=True, top_k=3, repetition_penalty=1.5, eos_token_id=0)
    model.save_pretrained(folder)
    tokenizer(*chat).save_pretrained(folder)
    return folder


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def logprobs(model, token_ids, temperature):
    """Entry i is the log-probability of token i, and 0 for the first."""
    token_ids = torch.tensor(list(token_ids), dtype=torch.long)
    scores = (model(token_ids[None]).logits[0, :-1] / temperature).log_softmax(-1)
    return torch.cat([torch.zeros(1), scores.gather(-1, token_ids[1:, None])[:, 0]])


def row_logprobs(model, row, temperature):
    return logprobs(model, row["token_ids"], temperature)


def reference_loss(model, rows, temperature, cap=2.0, of_row=row_logprobs, taught=1.0):
    """GRPO's loss for rows of token_ids, loss_mask, logprobs and advantage."""
    total = 0
    for row in rows:
        mask = torch.tensor(list(map(bool, row["loss_mask"])))
        current = of_row(model, row, temperature)[mask]
        weight = (current.detach() - torch.tensor(list(row["logprobs"]))[mask]).exp().clamp(max=cap)
        advantage = row["advantage"] or 0.0
        if row.get("teacher_logprobs"):
            advantage += taught * (torch.tensor(row["teacher_logprobs"]) - torch.tensor(row["logprobs"]))[mask]
        total = total - (weight * advantage * (current - current.detach()).exp()).sum()
    return total / sum(int(sum(row["loss_mask"])) for row in rows)
