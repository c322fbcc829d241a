"""Images from tools, environments and agents, and in rewards."""

import pytest

from kuberl import images, limits
from kuberl.environment.observations import pieces_of
from tests.support import clients, vision
from tests.support.stage import call, observations

A, B = vision.drawn(1), vision.drawn(2, (24, 24), "JPEG")
CODE = '''
import pathlib
from PIL import Image

B = pathlib.Path(__file__).with_name("b.jpg").read_bytes()

def crop(width: int, height: int, images: list[Image.Image]):
    """Cuts a piece from the newest image."""
    return ["Here: ", images[-1].crop((0, 0, width, height))]

def photo(form: str):
    """Gives a photo."""
    return {"bytes": B, "dict": {"took": 1, "photo": B}, "cut": B[:-99], "path": "b.jpg", "text": "<|image_pad|>"}[form]

class Maze:
    def reset(self):
        return B

    def step(self, reply, images):
        return [f"{len(images)} so far", B[:-99] if reply == "cut" else images[0]], 1, reply == "out"

def sizes(images):
    return {"score": len(images), "width": images[-1].width}

def trls(completions, image):
    return [image[0].width]

def agent(base_url, api_key, messages, images, row):
    import base64, openai

    def ask(*more):
        create = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create
        reply = create(model="any", messages=[*messages, *more])
        return {"role": "assistant", "content": reply.choices[0].message.content}

    def showing(url, kind="image_url"):
        return {"role": "user", "content": [{"type": kind, kind: {"url": url}}]}

    first = ask()
    url = "data:image/jpeg;base64," + base64.b64encode(B).decode()
    for wrong, words in row["refused"]:
        try:
            ask(first, showing(*wrong))
            return 0
        except openai.BadRequestError as error:
            assert words in str(error), error
    ask(first, showing(url))
    messages[0]["content"][0]["image_url"]["url"] = url
    ask(first, showing(url))
    return images[0].width
'''


@pytest.fixture(autouse=True)
def _files(project, stage, vision_models):
    project.model = vision_models["qwen2_5_vl"]
    project.write("code.py", CODE)
    (project.folder / "b.jpg").write_bytes(B)
    project.rows("train.jsonl", [{"prompt": "Look.", "image": images.data_url(A)}])


def task(*tools, reward="sizes", **settings):
    tools = [{"python": f"code.py:{name}"} if isinstance(name, str) else name for name in tools]
    return {"tools": tools, "rewards": [{"python": f"code.py:{reward}"}]} | settings


def shown(stage, episode, index=0):
    """The files of a sequence's images. Their tokens must be the processor's, and no other token an image's."""
    token_ids, media = episode.sequences[index].token_ids.tolist(), episode.sequences[index].placed_media()
    files = [episode.images[name] for name, _ in media]
    assert [start for _, start in media] == vision.placed(stage.project.model, token_ids, files)["image_starts"]
    expected = vision.tokens(stage.project.model, "IMAGE" * len(files), files)
    assert token_ids.count(vision.SLOT) == expected.count(vision.SLOT)
    return files


@pytest.mark.parametrize("kind", vision.KINDS)
async def test_a_tool_is_given_the_images_and_gives_one(stage, project, vision_models, kind):
    project.model = vision_models[kind]
    await stage.start(task("crop"))
    assert list(stage.source.tools[0]["function"]["parameters"]["properties"]) == ["width", "height"]
    episode = await stage.play(call("crop", width=16, height=24), "Done.")
    first, second = shown(stage, episode)
    assert first == A and images.pixels(second).tobytes() == images.pixels(A).crop((0, 0, 16, 24)).tobytes()
    assert observations(episode) == ["Here: <image>"] and (episode.reward, episode.scores["sizes/width"]) == (2, 16)
    assert stage.model.images == [[A], [A, second]]
    after = vision.tokens(project.model, "Here: IMAGE", [second])
    assert stage.chat.raw_text(after) in stage.model.prompts[-1]


async def test_what_a_tool_may_return(stage):
    await stage.start(task("photo", "crop"))
    calls = [call("photo", form=form) for form in ("bytes", "dict", "path", "text", "cut")]
    episode = await stage.play("".join(calls), call("crop", width=1, height=900), "Done.")
    *good, cut, sliver = observations(episode)
    assert good == ["<image>", '<image>{"took": 1}', "b.jpg", "<|image_pad|>"]
    assert cut.startswith("Error: the image is broken") and "processor refuses it" in sliver
    assert shown(stage, episode) == [A, B, B]


@pytest.mark.parametrize("limit", ["tokens", "bytes"])
async def test_an_image_and_its_tokens_go_or_stay_together(stage, monkeypatch, limit):
    reply = call("photo", form="bytes")
    await stage.start(
        task("photo"),
        sampling={"maxNewTokens": 80, "maxResponseTokens": len(reply) + 30 if limit == "tokens" else 1000},
    )
    if limit == "bytes":
        monkeypatch.setattr(limits, "EPISODE_IMAGE_BYTES", len(A) + len(B))
    episode = await stage.play(reply, "Done.")
    assert (episode.ending, shown(stage, episode), list(episode.images.values())) == ("length", [A], [A])


def test_an_image_is_found_wherever_it_is_in_a_result():
    (image,) = vision.opened([A])
    assert pieces_of([{"type": "image", "image": image}, {"type": "text", "text": "here"}]) == [image, "here"]
    assert pieces_of([{"title": "a", "thumb": A}]) == [A, '{"title": "a"}']
    assert pieces_of({"result": {"out": ["caption", A]}}) == ["caption", A]
    (circle := []).append(circle)
    assert pieces_of(circle) is None


async def test_an_environment_shows_images(stage):
    await stage.start(task(environment={"python": "code.py:Maze"}))
    episode = await stage.play("left", "out")
    row, first, again = shown(stage, episode)
    assert (row, first, images.pixels(again).tobytes()) == (A, B, images.pixels(A).tobytes())
    assert observations(episode) == ["2 so far<image>"]
    assert "gave an image that is broken" in (await stage.play("cut")).error


async def test_a_text_only_model_is_shown_none(stage, project, chat_models):
    project.model = chat_models["chatml"]
    project.rows("train.jsonl", [{"prompt": "Look."}])
    await stage.start(task("photo"))
    assert "photo gave an image, but the model takes only text" in (await stage.play(call("photo", form="bytes"))).error


async def test_an_agent_sends_data_urls_and_nothing_is_fetched(stage, project):
    refused = [
        [["http://127.0.0.1:9/a.png"], "fetches nothing"],
        [[str(project.folder / "b.jpg")], "fetches nothing"],
        [["data:image/png;base64,AAAA"], "is not a PNG"],
        [["data:video/mp4;base64,AAAA", "video_url"], "is video"],
    ]
    project.rows("train.jsonl", [{"prompt": "Look.", "image": images.data_url(A), "refused": refused}])
    await stage.start({"agent": {"python": "code.py:agent"}})
    episode = await stage.play("Yes.")
    assert episode.reward == 40, episode.error
    # The last call has the same text as the one before, and another first image.
    assert [shown(stage, episode, index) for index in range(len(episode.sequences))] == [[A, B], [B, B]]


async def test_every_api_takes_images(stage):
    await stage.start_held()
    for api in clients.APIS:
        async with stage.agent("Yes.") as held:
            client = api(held.access)
            client.tools = []
            for picture in (A, B):
                client.show(images.data_url(picture))
                await client.ask()
        assert [shown(stage, held.episode, index) for index in range(len(held.episode.sequences))] == [[A, B]]


async def test_trls_reward_gets_the_column_as_an_image(stage):
    await stage.start(task(reward="trls", environment={"python": "code.py:Maze"}))
    assert (await stage.play("out")).scores["trls"] == 40


async def test_a_row_whose_file_has_gone_fails_with_its_place(stage, project):
    project.rows("train.jsonl", [{"prompt": "Look.", "image": "b.jpg"}])
    await stage.start(task("crop"))
    (project.folder / "b.jpg").unlink()
    assert "train.jsonl:1: " in (error := (await stage.play("Done.")).error) and "is missing" in error


MCP_SERVER = '''
from mcp.server import MCPServer
from mcp.server.mcpserver import Image

server = MCPServer("screen")

@server.tool()
def screenshot():
    """Shows the screen."""
    return ["Before", Image(path="b.jpg"), "after"]

server.run()
'''


async def test_an_mcp_tool_gives_an_image(stage, project):
    project.write("server.py", MCP_SERVER)
    await stage.start(task({"mcp": "server.py"}))
    episode = await stage.play(call("screenshot"), "Done.")
    assert (observations(episode), shown(stage, episode)) == (["Before<image>after"], [A, B])


OPENENV_SERVER = """
import base64, pathlib, sys, uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

SCREEN = base64.b64encode(pathlib.Path(__file__).with_name("b.jpg").read_bytes()).decode()

class Click(Action):
    at: int

class Page(Observation):
    text: str
    screen: str = SCREEN

class Browser(Environment):
    state = State()

    def reset(self, seed=None):
        return Page(text="start")

    def step(self, action):
        return Page(text="next", done=not action.at)

uvicorn.run(create_fastapi_app(Browser, Click, Page), port=int(sys.argv[1]))
"""


async def test_an_openenv_observation_holds_an_image(stage, project, server, openenv_python):
    url = server(openenv_python, project.write("browser.py", OPENENV_SERVER))
    await stage.start(task(environment={"openenv": url}))
    episode = await stage.play('{"at": 1}', '{"at": 0}')
    assert (observations(episode), shown(stage, episode)) == (["<image>next"], [A, B, B])
