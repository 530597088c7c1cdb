import json
import random
import re

import pytest
import torch
from conftest import (
    BYTES,
    CPU,
    SHARED,
    error_of,
    needs_download,
    needs_shared,
    prose,
    random_gpt,
)

import eval as evaluation
import model
from eval import Question, Subject
from experiments import sweep
from tapered_lm.text import EOT


@pytest.mark.parametrize("mixer", model.MIXERS)
@pytest.mark.parametrize("budget", [1, 200, 100_000])
def test_scores_equal_one_plain_pass_per_candidate(mixer, budget):
    gpt, rng = random_gpt(mixer).double(), random.Random(0)

    def word(most):
        return "".join(rng.choices("abc", k=rng.randint(1, most)))

    def plain(context, continuation):
        tokens = torch.tensor(list((context + continuation).encode())[-33:])
        log_p = gpt(tokens[None, :-1])[0].log_softmax(-1)
        return log_p[range(len(log_p)), tokens[1:]][-len(continuation) :].sum().item()

    questions = [evaluation.choose(word(36), [word(9) for _ in range(3)], 0) for _ in range(15)]
    questions += [Question([("ab" + word(3), " the end"), ("ab" + word(5), " the end")])]
    questions += [Question([("one pass", "?"), ("one pass", "!")]), Question([("alone", " x")])]
    got, _ = evaluation.log_likelihoods(Subject(gpt, BYTES, 32, CPU), questions, budget)
    for question, row in zip(questions, got, strict=True):
        assert row == pytest.approx([plain(*pair) for pair in question.candidates], abs=1e-4)


def test_windows_score_each_token_once_and_reach_back_at_the_end():
    subject, (a, b, c, d, e, f) = Subject(None, BYTES, 4, CPU), b"abcdef"
    windows = list(evaluation.windows(subject, "", "abcdef"))
    assert windows == [([256, a, b, c, d], 4), ([b, c, d, e, f], 2)]
    assert list(evaluation.windows(subject, "a ", "b")) == [([a, 32, b], 2)]
    assert sum(n for _, n in evaluation.windows(subject, "a", EOT)) == 13


def test_a_long_context_never_holds_all_its_logits():
    gpt, rows = random_gpt("attention", widths=[16]), []
    gpt.head.register_forward_hook(lambda _, x, y: rows.append(y[..., 0].numel()))
    evaluation.log_likelihoods(Subject(gpt, BYTES, 16384, CPU), [Question([("", "a" * 16384)])])
    model.generate(gpt, torch.zeros(1, 16384, dtype=torch.long), 1)
    assert sum(rows) == 16385 and max(rows) <= 512


# fmt: off
ARC = {"stem": "Why?", "choices": [{"text": "Heat", "label": "1"}, {"text": "Ice", "label": "2"}]}
@pytest.mark.parametrize("task, row, candidates, gold", [
    ("lambada", {"text": "She saw the\nred door"}, [("She saw the\nred", " door")], 0),
    ("piqa", {"goal": "Dry it ", "sol1": "Towel", "sol2": "Hose", "label": "1"},
     [("Question: Dry it \nAnswer:", " Towel"), ("Question: Dry it \nAnswer:", " Hose")], 1),
    ("winogrande", {"sentence": "So _ fell. ", "option1": "Al", "option2": "Bo", "answer": "2"},
     [("So Al", " fell."), ("So Bo", " fell.")], 1),
    ("arc_easy", {"question": ARC, "answerKey": "2"},
     [("Question: Why?\nAnswer:", " Heat"), ("Question: Why?\nAnswer:", " Ice")], 1),
    ("arc_challenge", {"question": "Why?", "choices": {"text": ["Ice"], "label": ["A"]},
                       "answerKey": "A"}, [("Question: Why?\nAnswer:", " Ice")], 0),
    ("siqa", {"context": "Al ran.", "question": "Why?", "answerA": "a", "answerB": "b",
              "answerC": "c", "label": "3"}, [("Q: Al ran. Why?\nA:", f" {x}") for x in "abc"], 2),
    ("boolq", {"passage": "Ice -- Cold.", "question": "is it", "label": True},
     [("Ice -- Cold.\nQuestion: is it?\nAnswer:", answer) for answer in (" no", " yes")], 1),
])
def test_the_prompts_are_the_harnesss(task, row, candidates, gold):
    assert evaluation.TASKS[task].question(row) == (candidates, gold)
# fmt: on


def test_acc_norm_divides_by_characters_without_the_space():
    question = evaluation.choose("Q", ["\xe9", "abc"], 1)
    assert not evaluation.is_right(question, [-2.0, -5.0], "acc")
    assert evaluation.is_right(question, [-2.0, -5.0], "acc_norm")  # -2 / 1 against -5 / 3


def test_wikitext_is_split_at_titles_and_detokenised():
    raw = " = A = \n x ( 1 @.@ 5 ) , it 's \n = = Part = = \n = B = \n y \n"
    first, second = evaluation.wikitext_documents(raw)
    assert evaluation.detokenise(first) == " = A =\nx (1.5), it's\n== Part == "
    assert second == " = B = \n y \n"


def test_hellaswag_cleans_wikihow_markers():
    row = {
        "activity_label": "Home",
        "ctx_a": "[header] How to sweep [title] Get a broom.",
        "label": "1",
    }
    endings = ["[step] Hold it. [substeps] Push. ", "Rest   here"]
    question = evaluation.hellaswag(row | {"ctx_b": "", "endings": endings})
    context = "Home: How to sweep. Get a broom."
    assert question == ([(context, "  Hold it. Push."), (context, " Rest  here")], 1)
    question = evaluation.hellaswag(row | {"ctx_b": "then BOB", "endings": endings})
    assert question.candidates[0][0] == context + " Then bob"


@needs_shared
def test_the_real_files_have_the_published_counts():
    tasks = {name: evaluation.read_task(name, SHARED / "data") for name in evaluation.TASKS}
    expected = {name: task.rows for name, task in evaluation.TASKS.items()} | {"hellaswag": 3243}
    assert {name: len(questions) for name, questions in tasks.items()} == expected
    documents = [question.candidates[0][1] for question in tasks["wikitext"]]
    assert sum(len(re.split(r"\s+", document)) for document in documents) == 241_335
    assert sum(len(document.encode()) for document in documents) == 1_290_527
    assert sum(question.gold for question in tasks["boolq"]) == 2033


@needs_shared
@needs_download
@pytest.mark.parametrize("task", evaluation.TASKS)
def test_gpt2_matches_the_harness(gpt2, task, monkeypatch):
    reference = json.loads((SHARED / "reference/gpt2_harness.json").read_bytes())[task]
    seen, original = [], evaluation.log_likelihoods
    monkeypatch.setattr(
        evaluation, "log_likelihoods", lambda *a: seen.append(original(*a)) or seen[0]
    )
    questions = evaluation.read_task(task, SHARED / "data")[: reference["n"]]
    result = evaluation.score_task(gpt2, task, questions, 2048)
    for ours, theirs in zip(seen[0][0], reference.pop("loglikelihoods"), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-2, rel=1e-4)
    assert {metric: result[metric] for metric in reference} == pytest.approx(reference, rel=1e-4)


# ---- Needles


def niah(reader):
    def answer(prompts, _):
        return [reader(prompt) for prompt in prompts]

    cells = evaluation.score_niah(answer, BYTES, prose(300).split(), [1024], 5)
    return [cell[f"{task}@1024"] for task, cell in zip(evaluation.NIAH, cells, strict=True)]


def test_a_reader_that_copies_scores_100_and_a_blind_one_0():
    def copy(prompt):
        keys = re.findall(r"\w+-\w+", prompt.rsplit("The special magic", 1)[1])
        return [re.search(rf"for {key} is: (\S+)\.", prompt)[1].upper() for key in keys]

    assert niah(lambda prompt: " ".join(copy(prompt))) == [100] * 4
    assert niah(lambda prompt: copy(prompt)[0]) == [100, 100, 100, 25]
    assert niah(lambda prompt: prompt.rsplit("\n", 1)[1] + " 1234567") == [0] * 4


@pytest.mark.parametrize("task", evaluation.NIAH)
def test_a_prompt_is_seeded_and_fills_its_length(task):
    def make(seed):
        return evaluation.niah_prompt(task, 4096, BYTES, prose(300).split(), random.Random(seed))[0]

    assert make(0) == make(0) != make(1)
    slack = 4096 - 128 - len(make(0).encode())
    assert 0 <= slack <= (len(evaluation.NOISE) if task == "S-NIAH-1" else 8)


def test_the_prompts_are_rulers():
    one, (value,) = evaluation.niah_prompt("S-NIAH-3", 700, BYTES, ["Hay."], random.Random(0))
    key = re.search(r"uuids for (\S+) is", one)[1]
    assert one.replace("Hay. ", "").replace(" Hay.", "") == (
        "A special magic uuid is hidden within the following text. Make sure to memorize it. "
        "I will quiz you about the uuid afterwards.\n"
        f"One of the special magic uuids for {key} is: {value}.\n"
        f"What is the special magic uuid for {key} mentioned in the provided text? "
        f"The special magic uuid for {key} mentioned in the provided text is"
    )
    four, _ = evaluation.niah_prompt("MQ-NIAH", 1024, BYTES, ["Hay."], random.Random(0))
    assert four.startswith("Some special magic numbers are hidden") and four.endswith("text are")
    assert re.search(r"\nWhat are all the special magic numbers for (\S+, ){3}and \S+ men", four)


@pytest.mark.parametrize(
    "sentence", ["\u5c0f\u732b\u559d\u8336\u3002", "\u0e41\u0e21\u0e27", "no marks "]
)
def test_a_needle_goes_to_any_depth_of_a_full_prompt_in_any_script(sentence):
    hay, depths = (sentence * 999).split(), []
    for seed in range(20):
        prompt, (value,) = evaluation.niah_prompt("S-NIAH-2", 2048, BYTES, hay, random.Random(seed))
        assert 2048 - 128 - 8 < len(prompt.encode()) <= 2048 - 128
        depths.append(prompt.split("\n")[1].index(value) / len(prompt.split("\n")[1]))
    assert min(depths) < 0.3 and max(depths) > 0.8


def test_absurd_sizes_are_refused():
    assert "1,048,576" in error_of("a --lengths 1000000000", evaluation.main)
    assert "1,000" in error_of("headline --seeds 1000000", sweep.main)
