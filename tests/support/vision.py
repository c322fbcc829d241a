"""Tiny random vision-language models with their processors, and plain transformers as the reference."""

import asyncio
import copy
import functools
import io
import json
import random

import PIL.Image
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from kuberl import images
from kuberl.mesh.client import PeerError
from kuberl.models import miniature
from tests.support import tiny
from tests.support.stage import call

KINDS = ("idefics3", "qwen2_5_vl", "qwen3_vl", "gemma3")  # SmolVLM is the first
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{% if p.type == 'image' %}IMAGE{% else %}{{ p.text }}{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = {
    "vocab_size": tiny.VOCABULARY + 4,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
SIGLIP = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 48, "depth": 2, "num_heads": 2, "out_hidden_size": 64}
QWEN_TOWER |= {"patch_size": 4}
QWEN_TOKENS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>")
QWEN_IDS = {"vision_start_token_id": 3, "image_token_id": 4, "vision_end_token_id": 5, "video_token_id": 6}
QWEN_IMAGES = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
QWEN_IMAGES |= {"temporal_patch_size": 2, "size": {"shortest_edge": 64, "longest_edge": 1024}}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
GEMMA_NAMES = {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}
TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]


def _qwen(processor, text, tower, of_images=QWEN_IMAGES):
    config = {"text_config": TEXT | text, "vision_config": QWEN_TOWER | tower, **QWEN_IDS}
    return config, QWEN_TOKENS, "".join(QWEN_TOKENS[:3]), of_images, {"processor_class": processor}


# Each one's configuration, special tokens, placeholder, image processor and processor.
RECIPES = {
    "idefics3": (
        {"text_config": TEXT | {"model_type": "llama"}, "vision_config": SIGLIP | {"image_size": 16}}
        | {"scale_factor": 2, "image_token_id": 4, "pad_token_id": 0},
        ("<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>", *TILES),
        "<image>",
        {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}}
        | {"max_image_size": {"longest_edge": 16}},
        {"processor_class": "Idefics3Processor", "image_seq_len": 4},
    ),
    "qwen2_5_vl": _qwen(
        "Qwen2_5_VLProcessor", {"rope_parameters": MROPE}, {"window_size": 16, "fullatt_block_indexes": [1]}
    ),
    "qwen3_vl": _qwen(
        "Qwen3VLProcessor",
        {"head_dim": 32, "rope_parameters": MROPE | {"mrope_interleaved": True}},
        {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
    ),
    "qwen3_5": _qwen(
        "Qwen3VLProcessor",
        {"head_dim": 32, "rope_parameters": MROPE | {"mrope_interleaved": True, "partial_rotary_factor": 1.0}}
        | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
        | {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
        {"num_position_embeddings": 16},
    ),
    "gemma3": (
        {
            "text_config": TEXT
            | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 12}
            | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
            "vision_config": SIGLIP | {"image_size": 24, "vision_use_head": False},
            "mm_tokens_per_image": 9,
            "boi_token_index": 3,
            "image_token_index": 4,
            "eoi_token_index": 5,
        },
        tuple(GEMMA_NAMES.values()),
        "<start_of_image>",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 24, "width": 24}},
        {"processor_class": "Gemma3Processor", "image_seq_length": 9},
    ),
}
QWEN2_5_WITH_PUBLISHED_PATCHES = _qwen(
    "Qwen2_5_VLProcessor",
    {"rope_parameters": MROPE},
    {"patch_size": 14, "window_size": 56, "fullatt_block_indexes": [1]},
    QWEN_IMAGES | {"patch_size": 14, "size": {"shortest_edge": 12 * 28 * 28, "longest_edge": 16 * 28 * 28}},
)
SLOT = 4


def save(folder, kind, seed=0, template=TEMPLATE, **changes):
    settings, special, placeholder, of_images, of_processor = RECIPES[kind]
    config = AutoConfig.for_model(kind, **copy.deepcopy(settings | changes))
    model = miniature.random_model(transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)], config, towers=True)
    draw = torch.Generator().manual_seed(seed)
    for parameter in model.parameters() if seed else ():
        parameter.data += torch.randn(parameter.shape, generator=draw) / 20
    model.save_pretrained(folder)
    if kind == "gemma3":  # under the names that Google published
        tensors = load_file(file := folder / "model.safetensors").items()
        save_file({key.replace("vision_tower.", "vision_tower.vision_model."): each for key, each in tensors}, file)
    tokenizer = tiny.tokenizer(template.replace("IMAGE", placeholder), ("<|im_start|>", "<|im_end|>", *special))
    tokenizer.add_tokens(["\n", "\n\n", "\n\n\n", "\n\n\n\n"])  # Gemma's images begin and end with line breaks
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    described = json.loads((folder / "tokenizer_config.json").read_text()) | (GEMMA_NAMES if kind == "gemma3" else {})
    for name, content in (("tokenizer", described), ("preprocessor", of_images), ("processor", of_processor)):
        (folder / f"{name}_config.json").write_text(json.dumps(content))
    return folder


def plain(folder):
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    model.processor = processor(folder)
    return model.eval()


@functools.cache
def processor(folder):
    """transformers' own, without the part for video, which needs torchvision."""
    settings = json.loads((folder / "processor_config.json").read_text())
    kind = getattr(transformers, settings.pop("processor_class"))
    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    tokenizer = AutoTokenizer.from_pretrained(folder)
    parts = {"image_processor": AutoImageProcessor.from_pretrained(folder, backend="pil"), "tokenizer": tokenizer}
    return lenient(**dict.fromkeys(kind.get_attributes()) | parts, chat_template=tokenizer.chat_template, **settings)


def drawn(seed, size=(40, 24), form="PNG"):
    """An image's file."""
    file = io.BytesIO()
    PIL.Image.frombytes("RGB", (6, 4), random.Random(seed).randbytes(72)).resize(size).save(file, form)
    return file.getvalue()


def opened(files):
    return [PIL.Image.open(io.BytesIO(each)).convert("RGB") for each in files]


def tokens(folder, text, files):
    """The processor's ids for a text with IMAGE for each file."""
    kind = json.loads((folder / "config.json").read_text())["model_type"]
    shown = {"images": [opened(files)]} if files else {}
    found = processor(folder)(text=[text.replace("IMAGE", RECIPES[kind][2])], add_special_tokens=False, **shown)
    return list(map(int, found["input_ids"][0]))


def placed(folder, token_ids, files):
    """The fields of a request with these images."""
    slots, starts = [index for index, token in enumerate(token_ids) if token == SLOT], []
    for each in files:
        starts.append(slots[0])
        slots = slots[tokens(folder, "IMAGE", [each]).count(SLOT) :]
    return {"images": list(map(images.checked, files)), "image_starts": starts}


def logits(model, token_ids, sampled, files):
    """The model's own forward pass over a whole sequence, with all its images at once."""
    token_ids = torch.tensor([list(token_ids)], dtype=torch.long)
    if not files:
        return model(input_ids=token_ids, use_cache=False).logits[0]
    text = [model.processor.image_token * len(files)]
    inputs = dict(model.processor(text=text, images=[opened(files)], return_tensors="pt"))
    is_slot = (token_ids == SLOT) & ~torch.tensor(list(sampled))
    inputs |= {name: is_slot.long() for name in inputs if name.endswith("token_type_ids")}
    del inputs["attention_mask"]
    # transformers would take a sampled image token for a slot, so for this call the slots have another id.
    model.config.image_token_id = unused = max(set(range(tiny.VOCABULARY)) - set(token_ids[0].tolist()))
    model.model.image_token_id = unused
    try:
        return model(**inputs | {"input_ids": token_ids.masked_fill(is_slot, unused)}, use_cache=False).logits[0]
    finally:
        model.config.image_token_id = model.model.image_token_id = SLOT


def logprobs(model, token_ids, sampled, files, temperature=0.7):
    """Of the sampled tokens."""
    scores = (logits(model, token_ids, sampled, files)[:-1] / temperature).log_softmax(-1)
    return scores.gather(-1, torch.tensor(list(token_ids))[1:, None].long())[torch.tensor(list(sampled))[1:], 0]


ZOOM = """
from PIL import Image

def zoom(images: list[Image.Image]):
    '''Shows the middle of the picture.'''
    return images[0].crop((4, 4, 20, 20))
"""


def two_tasks(project, rows=4):
    """Rows that differ only in their pictures, and one with none. In the second task, a tool gives another."""
    for index in range(1, rows):
        (project.folder / f"{index}.png").write_bytes(drawn(index))
    project.rows(
        "train.jsonl", [{"prompt": "What?", "image": (index and f"{index}.png") or None} for index in range(rows)]
    )
    project.write("zoom.py", ZOOM)
    # A random model calls no tool, so the prefill does it.
    zooming = project.task("zooming", tools=[{"python": "zoom.py:zoom"}], prefill=call("zoom"), maxTurns=2)
    return [project.task(), zooming]


async def check_sampling(replica, folder, models):
    """On a replica: one image and several, side by side with text, before and after an update."""
    a, b, tall = drawn(1), drawn(2), drawn(3, (20, 50), "JPEG")
    question = "<|im_start|>user\nIMAGEWhat is the answer, please think and answer the question?<|im_end|>\n"
    cases = [(question, [a]), (question, [b]), (question, [a]), ("no picture", []), (f"{question}aIMAGE b", [tall, a])]

    async def one(model, seed, text, files):
        prompt = tokens(folder, text, files)
        # The image's token, as if it had been sampled in an earlier turn.
        earlier = [SLOT, 50] * (seed == 2)
        reply = await replica.generate(prompt + earlier, seed=seed, **placed(folder, prompt, files))
        sampled = [False] * len(prompt) + [True] * (len(earlier) + 12)
        with torch.no_grad():
            expected = logprobs(model, prompt + earlier + reply.token_ids, sampled, files)[-12:]
        torch.testing.assert_close(torch.tensor(reply.logprobs), expected, atol=1e-4, rtol=0)

    for model in models:
        await replica.load(model)
        await asyncio.gather(*(one(model, seed, *case) for seed, case in enumerate(cases)))
        await one(model, 9, question, [drawn(4)])  # the same ids as a prompt that is in the cache
    short = tokens(folder, question, [a])
    wrong = placed(folder, short, [a])
    del short[wrong["image_starts"][0]]
    with pytest.raises(PeerError, match="not those that the processor gives"):
        await replica.generate(short, **wrong)
