"""Images in data files, in each form that people have them."""

import base64
import io
import json

import fsspec
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kuberl import content, images, limits
from kuberl.chat.template import Chat
from kuberl.data.tasks import load_tasks
from kuberl.errors import InputError
from kuberl.images import ImageError
from kuberl.launch import bundle
from kuberl.spec import manifest
from tests.support import vision

A, B = vision.drawn(1), vision.drawn(2, form="JPEG")
NAMES = {images.hash_of(A): "{a}", images.hash_of(B): "{b}"}
URL = images.data_url(A)
TEXT = {"type": "text", "text": "What?"}


@pytest.fixture
def load(project, vision_models):
    project.model = vision_models["qwen2_5_vl"]
    (project.folder / "data/pictures").mkdir(parents=True)
    for name, data in (("a.png", A), ("b.JPG", B), ("a", A), ("cut.png", A[:-40]), ("page.png", b"<html>")):
        (project.folder / "data/pictures" / name).write_bytes(data)

    def load(rows, name="train.jsonl", **data):
        if name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(rows), project.folder / "data" / name)
        elif isinstance(rows, str):
            project.write(f"data/{name}", rows)
        else:
            project.rows(f"data/{name}", rows)
        data |= {"python": f"data/{name}:rows"} if name.endswith(".py") else {"path": f"data/{name}"}
        project.manifest(tasks=[project.task(data=data)])
        spec = project.job().spec
        return load_tasks(spec, Chat(spec.model), {})[0]

    return load


def shown(task):
    """Each row's messages as text, with {a} and {b} for the images."""
    for row in task.rows.values():
        files = row.read_images()
        parts = (part for message in row.messages for part in content.parts_of(message))
        yield "".join(p if isinstance(p, str) else NAMES[images.hash_of(files[p.hash].data)] for p in parts)


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_forms_in_json(load, project):
    fsspec.filesystem("memory").pipe("/a.png", A)
    forms = [
        ({"image": "pictures/a.png"}, "{a}What?"),
        ({"Image ": " pictures\\b.JPG"}, "{b}What?"),
        ({"image": "pictures/a"}, "{a}What?"),
        ({"image": str(project.folder / "data/pictures/a.png")}, "{a}What?"),
        ({"image": (project.folder / "data/pictures/a.png").as_uri()}, "{a}What?"),
        ({"image": "memory://a.png"}, "{a}What?"),
        ({"image": URL}, "{a}What?"),
        ({"image": base64.b64encode(A).decode()}, "{a}What?"),
        ({"image": {"bytes": None, "path": "pictures/a.png"}}, "{a}What?"),
        ({"images": ["pictures/b.JPG", {"image": URL}]}, "{b}{a}What?"),
        ({"prompt": "Is <image> like <image>?", "images": ["pictures/a.png", "pictures/b.JPG"]}, "Is {a} like {b}?"),
        ({"prompt": user(TEXT, {"type": "image_url", "image_url": {"url": URL}})}, "What?{a}"),
        ({"prompt": [TEXT, {"type": "image", "image": "pictures/b.JPG"}]}, "What?{b}"),
        ({"prompt": user(TEXT, {"type": "image"}), "image": "pictures/a.png"}, "What?{a}"),
        ({"prompt": user(TEXT, {"type": "image", "url": URL}), "images": [URL]}, "What?{a}"),
        (
            {"prompt": user({"type": "image", "url": URL}, {"type": "text", "text": "<image>"}), "image": URL},
            "{a}<image>",
        ),
        ({"prompt": [{"role": "user", "content": "What?", "images": [URL]}]}, "{a}What?"),
        ({"image": None}, "What?"),
        ({"images": []}, "What?"),
    ]
    task = load([{"prompt": "What?"} | row for row, _ in forms])
    assert list(shown(task)) == [expected for _, expected in forms]
    assert task.with_images == len(forms) - 2


@pytest.mark.parametrize(
    "row", [{"image": "python:3.12-slim"}, {"image": "pictures/gone"}, {"prompt": "What is SVG's <image>?"}]
)
def test_what_is_text_by_itself_is_an_error_among_rows_with_images(load, row):
    row = {"prompt": "?"} | row
    assert load([row]).with_images == 0
    for rows, number in (([row, {"prompt": "?", "image": URL}], 1), ([{"prompt": "?", "image": URL}, row], 2)):
        with pytest.raises(InputError, match=f"train.jsonl:{number}: .* other rows have images in field 'image'"):
            load(rows)


def test_images_in_a_column_of_another_name_are_not_lost_unseen(load, project, tiny_model):
    rows = [{"prompt": "?", "file_name": None}, {"prompt": "?", "file_name": "pictures/a.png"}]
    with pytest.raises(InputError, match="is not shown the column 'file_name'"):
        load(rows)
    assert list(shown(load(rows, imageField="file_name"))) == ["?", "{a}?"]
    project.model = tiny_model
    assert load(rows).with_images == 0
    with pytest.raises(InputError, match=r"set data\.imageField to 'img'"):
        load([{"prompt": "<image>?", "img": A}], "a.parquet")


@pytest.mark.parametrize(
    ("name", "rows", "settings", "expected"),
    [
        ("a.parquet", [{"prompt": "?", "image": A}, {"prompt": "?", "image": None}], {}, ["{a}?", "?"]),
        ("a.parquet", [{"prompt": "?<image>", "images": [{"bytes": B, "path": "gone.jpg"}]}], {}, ["?{b}"]),
        ("a.csv", "Prompt;Image\n?;pictures/a.png\n!;\n", {}, ["{a}?", "!"]),
        ("a.csv", "prompt,images\n?,\"['pictures/a.png', 'pictures/b.JPG']\"\n", {}, ["{a}{b}?"]),
        (
            "a.jsonl",
            [{"prompt": "?", "extra": {"scan": URL}, "image": "x.png"}],
            {"imageField": "extra.scan"},
            ["{a}?"],
        ),
        ("a.jsonl", [{"prompt": "?", "image": "x.png"}], {"imageField": ""}, ["?"]),
        ("a.py", "def rows():\n    yield {'prompt': '?', 'image': 'pictures/a.png'}", {}, ["{a}?"]),
    ],
)
def test_other_sources(load, name, rows, settings, expected):
    assert list(shown(load(rows, name, **settings))) == expected


def saved(image, form, **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def turned():
    (exif := PIL.Image.Exif())[274] = 6
    return saved(PIL.Image.new("RGB", (8, 16), "red"), "JPEG", exif=exif)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(PIL.Image.new("RGBA", (16, 8), (0, 0, 0, 0)), "PNG"), (255, 255, 255)),
        (saved(PIL.Image.new("P", (16, 8), 0), "PNG", transparency=0), (255, 255, 255)),
        (saved(PIL.Image.new("RGBA", (16, 8), (255, 0, 0, 128)), "WEBP", lossless=True), (255, 127, 127)),
        (saved(PIL.Image.new("L", (16, 8), 90), "JPEG"), (90, 90, 90)),
        (saved(PIL.Image.new("I;16", (16, 8), 90 * 256), "PNG"), (90, 90, 90)),
        (saved(PIL.Image.new("CMYK", (16, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (saved(PIL.Image.new("CMYK", (16, 8), (0, 255, 255, 0)), "TIFF"), (255, 0, 0)),
        (turned(), (255, 0, 0)),
    ],
    ids=["alpha", "palette", "webp", "grey", "16 bits", "cmyk", "tiff", "exif"],
)
def test_pixels_are_what_a_viewer_shows(data, colour):
    found, described = images.pixels(data), images.checked(data)
    assert found.size == (described.width, described.height) == (16, 8)
    assert found.getpixel((3, 3)) == pytest.approx(colour, abs=2)


def animated():
    first, second = vision.opened([A, B])
    return saved(first, "WEBP", save_all=True, append_images=[second])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"image": "a.png"},
            "field 'image': '.*/data/a.png' is missing; a relative path starts at the data file's folder",
        ),
        ({"images": [URL, "pictures/cut.png"]}, "field 'images', image 1: .* is broken"),
        ({"image": "pictures/page.png"}, "field 'image': .* is not a PNG, JPEG"),
        ({"image": "data:image/png;base64,A"}, "field 'image': the image has broken base64"),
        ({"image": images.data_url(saved(PIL.Image.new("1", (9000, 9000)), "PNG"))}, "field 'image': .* pixels"),
        ({"image": images.data_url(animated())}, "field 'image': the image is animated"),
        ({"image": images.data_url(vision.drawn(1, (900, 2)))}, "the image .* the model's processor refuses it"),
        ({"prompt": "<image><image>", "images": [URL]}, r"field 'images': has 1 image\(s\), .* 2 <image>"),
        ({"prompt": "<image>", "images": [URL, URL]}, r"field 'images': has 2 image\(s\), .* 1 <image>"),
        ({"prompt": "<image>", "images": []}, r"field 'images': has 0 image\(s\)"),
        ({"prompt": "<image>", "scan": "pictures/a.png"}, "the messages .* set data.imageField to 'scan'"),
        ({"images": [{"image": URL, "max_pixels": 9}]}, "field 'images': max_pixels .* model.processorArgs"),
        ({"image": [[0, 0], [0, 0]]}, "field 'image', image 0: should be an image's path"),
        ({"image": str({"bytes": A, "path": None})}, "field 'image': .*"),
        ({"image": URL, "images": ["pictures/b.JPG"]}, "fields 'image' and 'images' both hold images"),
        ({"audio": {"array": [0.1], "sampling_rate": 8000}}, "field 'audio': holds audio"),
        ({"videos": ["a.mp4"]}, "field 'videos': holds video"),
        ({"image": "a.wav"}, "field 'image': holds audio"),
        ({"prompt": user({"type": "input_audio"})}, "field 'prompt': message 0, part 0: holds audio"),
        ({"prompt": user(TEXT, {"type": "video_url"})}, "field 'prompt': message 0, part 1: holds video"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_file_row_and_field(load, row, message):
    with pytest.raises(InputError, match=f"train.jsonl:2: {message}"):
        load([{"prompt": "?"}, {"prompt": "?"} | row])


def test_files_over_the_limits(load, monkeypatch):
    monkeypatch.setattr(limits, "EPISODE_IMAGE_BYTES", len(A) + 100)
    with pytest.raises(InputError, match="image 1: the row's images are over the limit"):
        load([{"prompt": "?", "images": ["pictures/a.png", "pictures/b.JPG"]}])
    monkeypatch.setattr(limits, "IMAGE_BYTES", len(A) - 1)
    with pytest.raises(InputError, match=r"a\.png' is over the limit"):
        load([{"prompt": "?", "image": "pictures/a.png"}])


@pytest.mark.parametrize(
    "row", [{"image": "pictures/a.png"}, {"prompt": user({"type": "image_url", "image_url": URL})}]
)
def test_a_text_only_model_refuses_images(load, project, tiny_model, row):
    project.model = tiny_model
    with pytest.raises(InputError, match=r"train\.jsonl:1: field .* holds an image, but .* is a text-only model"):
        load([{"prompt": "?"} | row])


def test_a_row_keeps_only_the_path_and_notices_a_changed_file(load, project):
    (row,) = (first := load([{"prompt": "?", "image": "pictures/a.png"}])).rows.values()
    assert list(row.image_sources.values()) == [str(project.folder / "data/pictures/a.png")]
    (project.folder / "data/pictures/a.png").write_bytes(B)
    with pytest.raises(ImageError, match="has changed since the job started"):
        row.read_images()
    assert load([{"prompt": "?", "image": "pictures/a.png"}]).digest != first.digest


@pytest.mark.parametrize("kind", vision.KINDS)
def test_a_prompts_ids_are_the_processors_and_a_users_text_stays_text(load, project, vision_models, kind):
    project.model = vision_models[kind]
    placeholder = vision.RECIPES[kind][2]
    parts = ({"type": "image", "url": URL}, {"type": "text", "text": "\nand\n"}, {"type": "image", "url": URL}, TEXT)
    plain, spelled = load([{"prompt": user(*parts)}, {"prompt": json.dumps(placeholder)}]).rows.values()
    chat = Chat(project.job().spec.model)
    text = "<|im_start|>user\nIMAGE\nand\nIMAGEWhat?<|im_end|>\n<|im_start|>assistant\n"
    assert chat.prompt_ids(plain.messages, "", ()) == vision.tokens(project.model, text, [A, A])
    assert vision.SLOT not in chat.prompt_ids(spelled.messages, "", ())


def test_submit_sends_the_files_that_rows_name_and_score_shows_them(load, project):
    load([{"prompt": "?", "image": "pictures/a.png"}, {"prompt": "?", "image": URL}])
    project.write("rewards.py", "def letters(images):\n    return images[0].width")
    spec = manifest.read(project.path, ["model.name=org/model"]).spec
    assert list(bundle.images_named(spec, project.folder, bundle.collect(spec, project.folder))) == [
        "data/pictures/a.png"
    ]
    project.rows("replies.jsonl", [{"row": 0, "completion": ""}])
    assert json.loads(project.kuberl("score", "job.yaml", "replies.jsonl").stdout)["reward"] == 40


def test_sglang_is_refused_images_whose_tokens_see_one_another(project, vision_models):
    project.model = vision_models["gemma3"]
    project.manifest(tasks=vision.two_tasks(project), rollout={"engine": "sglang"})
    assert "rollout.engine: this model's image tokens see one" in project.kuberl("check", "job.yaml", status=2).stderr
