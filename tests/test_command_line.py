import json
import re
import shlex
import subprocess
from pathlib import Path

import jsonschema
import pytest

from kuberl.cli.examples import EXAMPLES
from kuberl.cli.main import parser
from kuberl.spec import document

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def test_every_command_in_the_help_and_the_manual_is_one():
    lines = [f"{name} {example}" for name, examples in EXAMPLES.items() for example in examples]
    lines += [
        line for page in PAGES for line in re.findall(r"^kuberl (.*)", page.read_text().replace("\\\n", ""), re.M)
    ]
    assert len(lines) > 30
    for line in lines:
        own = re.split(">| -- ", line)[0]  # flags after -- are for sbatch
        assert parser().parse_args(shlex.split(own, comments=True)).command == line.split()[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_in_the_manual_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize(
    ("words", "completed"), [("ep", "episodes"), ("episodes r --ending le", "length"), ("run j", "job.yaml")]
)
def test_bash_completes(project, words, completed):
    script = project.kuberl("completion", "bash").stdout
    script += f'COMP_WORDS=(kuberl {words}); COMP_CWORD={len(words.split())}; _shtab_kuberl; echo "${{COMPREPLY[@]}}"'
    assert (
        subprocess.run(["bash", "-c", script], cwd=project.folder, capture_output=True, text=True).stdout.strip()
        == completed
    )


def test_the_json_schema_takes_the_examples_and_refuses_mistakes():
    validator = jsonschema.Draft202012Validator(json.loads((ROOT / "docs/rljob.schema.json").read_text()))
    for path in ROOT.glob("examples/*/*.yaml"):
        validator.validate(job := document.read(path)[0])
    for training in ({"steps": 1, "epochs": 1}, {"steps": 0}, {"steps": 1, "learning_rate": 1e-6}):
        assert not validator.is_valid(job | {"spec": job["spec"] | {"training": training}})


def test_check_shows_a_prompt_the_lengths_and_the_roles(project):
    project.rows("train.jsonl", [{"prompt": "\x1b" + "x" * n} for n in range(100)])
    shown = project.kuberl("check", "job.yaml", "--set=trainer.gpus=2", "--set=tasks.0.prefill=So").stdout
    assert "letters: least 14, median 63, 90% 103, 99% 112, most 113" in shown
    assert "  │ <|im_start|>user\n  │ \\x1b<|im_end|>\n  │ <|im_start|>assistant\n  │ So\n" in shown
    assert re.search(
        r"with sequences of 121 tokens:.*trainer x2 on 2 GPUs +\d+ MiB on each GPU.*reward x1", shown, re.S
    )
