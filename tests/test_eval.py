import hashlib
import io
import json
import random
import re
import zipfile
from pathlib import Path

import pytest
import torch
from conftest import SHARED, needs_download, needs_shared, prose, random_gpt

import eval as evaluation
import model
import prepare_data
import train
from eval import Question, Subject
from experiments import novelty

CPU = torch.device("cpu")
BYTES = prepare_data.tokenizer(prepare_data.vocabulary(257))
BOOLQ = [{"passage": "Cats purr.", "question": f"is {i} odd", "label": i % 3 > 0} for i in range(6)]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write(name, text):
    Path("sets", name).parent.mkdir(parents=True, exist_ok=True)
    Path("sets", name).write_bytes(text.encode())


def scores(flags):
    evaluation.main(f"{flags} --device cpu --json out.json".split())
    return json.loads(Path("out.json").read_bytes())


@pytest.fixture
def run(corpus):
    flags = f"--data {corpus} --layers 1 --d-model 16 --heads 2 --d-ff 16 --context 32 --steps 3"
    return train.run(train.parse([*flags.split(), "--device", "cpu", "--out", "a"]))


# ---- Scoring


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
    assert sum(n for _, n in evaluation.windows(subject, "a", prepare_data.EOT)) == 13


def test_a_long_context_never_holds_all_its_logits():
    gpt, rows = random_gpt("attention", widths=[16]), []
    gpt.head.register_forward_hook(lambda _, x, y: rows.append(y[..., 0].numel()))
    evaluation.log_likelihoods(Subject(gpt, BYTES, 16384, CPU), [Question([("", "a" * 16384)])])
    model.generate(gpt, torch.zeros(1, 16384, dtype=torch.long), 1)
    assert sum(rows) == 16385 and max(rows) <= 512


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


@pytest.fixture(scope="module")
def gpt2():
    return evaluation.load("gpt2", CPU)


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


# ---- Novelty


@needs_shared
@needs_download
def test_gpt2_novelty_matches_the_reference(gpt2):
    reference = json.loads((SHARED / "reference/gpt2_novelty.json").read_bytes())["gpt2"]
    text = evaluation.read_text(SHARED / "data/wikitext-2-raw/wiki.test.raw")
    result = novelty.measure(gpt2, text, 2048)
    for name, expected in reference.items():
        assert result[name] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("mixer", model.MIXERS)
def test_novelty_is_taken_against_the_blocks_raw_input(mixer):
    gpt, tokens = random_gpt(mixer), torch.arange(30)
    got, h = novelty.cosines(gpt, [tokens]), gpt.embed(tokens[None])
    for layer, block in enumerate(gpt.blocks):
        z, following = h + block.mixer(block.norm(h)), block(h)
        for name, update in ("block", following - h), ("mlp", following - z):
            cosine = (update * h).sum(-1) / update.norm(dim=-1) / h.norm(dim=-1)
            torch.testing.assert_close(got[name][layer], cosine[0])
        h = following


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


# ---- The command


def test_val_repeats_the_runs_own_figure(run):
    assert scores("a --tasks val")["val"]["loss"] == pytest.approx(run["val_loss"], abs=1e-6)


def test_val_finds_moved_tokens_and_does_not_compare_other_data(run, capsys):
    Path("other.txt").write_text(prose(900, seed=1), encoding="utf-8")
    flags = "--data other.txt --layers 1 --context 32 --steps 1 --device cpu --out b"
    train.run(train.parse(flags.split()))
    scores("a b --tasks val")
    assert "other data" in capsys.readouterr().out
    Path(run["config"]["data"]).rename("moved")
    with pytest.raises(SystemExit, match="not scored: val"):
        scores("a --tasks val")
    assert scores("a --tasks val --val-data moved")["val"]["n"] == run["val_tokens"]


def test_a_partial_file_is_marked_and_the_average_says_what_it_lacks(run, capsys):
    write("boolq/val.jsonl", jsonl(BOOLQ))
    clean = scores("a --tasks boolq --data-dir sets")
    assert clean["boolq"]["partial"] and clean["boolq"]["majority"] == pytest.approx(4 / 6)
    assert clean["average"]["missing"] == [task for task in evaluation.EIGHT if task != "boolq"]
    write("boolq/val.jsonl", "\ufeff" + jsonl(BOOLQ).replace("\n", "\r\n") + "\r\n")
    assert scores("a ./a --tasks boolq --data-dir sets") == {"a": clean, "./a": clean}
    assert re.search(r"boolq .* \+0.00 .* majority 66.7; partial", capsys.readouterr().out)


@pytest.mark.parametrize(
    "line",
    ["{", "[]", '{"passage": null, "question": "q", "label": 1}', jsonl([BOOLQ[0] | {"label": 2}])],
)
def test_a_malformed_line_is_named_before_any_scoring(run, line, monkeypatch):
    monkeypatch.setattr(evaluation, "score_val", None)
    write("boolq/val.jsonl", jsonl(BOOLQ) + line)
    with pytest.raises(SystemExit, match="val.jsonl, line 7"):
        scores("a --tasks val,boolq --data-dir sets")


def test_missing_files_and_labels_are_named(run):
    write("piqa/valid.jsonl", jsonl([{"goal": "g", "sol1": "a", "sol2": "b"}] * 2))
    for labels, cause in (
        (None, "labels.lst is missing"),
        ("0\n", "2 rows"),
        ("0\n2\n", "lst, line 2"),
    ):
        if labels:
            write("piqa/valid-labels.lst", labels)
        with pytest.raises(SystemExit, match=cause):
            scores("a --tasks piqa --data-dir sets")


def test_downloads_are_cached_and_one_failure_costs_one_task(run, server, monkeypatch):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("__MACOSX/BoolQ/val.jsonl", "junk")
        file.writestr("BoolQ/val.jsonl", jsonl(BOOLQ))
    server.files["/BoolQ.zip"] = archive.getvalue()
    digest = hashlib.sha256(archive.getvalue()).hexdigest()
    downloads = {
        file: (f"{server.url}/{url.split('/')[-1]}", digest, folder)
        for file, (url, _, folder) in evaluation.DOWNLOADS.items()
    }
    monkeypatch.setattr(evaluation, "DOWNLOADS", downloads)
    monkeypatch.setattr(evaluation, "ROWS_API", f"{server.url}/rows")
    monkeypatch.setitem(
        evaluation.TASKS, "arc_easy", evaluation.TASKS["arc_easy"]._replace(rows=130)
    )
    row = {"question": "Q", "choices": {"text": ["a", "b"], "label": ["1", "2"]}, "answerKey": "2"}

    def serve_page(offset, rows):
        query = f"dataset=allenai%2Fai2_arc&config=ARC-Easy&split=test&offset={offset}&length=100"
        server.files[f"/rows?{query}"] = json.dumps({"rows": [{"row": row}] * rows}).encode()

    serve_page(0, 100)
    with pytest.raises(SystemExit, match="not scored: lambada, arc_easy"):
        scores("a --tasks lambada,arc_easy,boolq")
    assert json.loads(Path("out.json").read_bytes())["boolq"]["n"] == 6
    serve_page(100, 30)
    server.requests.clear()
    assert scores("a --tasks arc_easy,boolq")["arc_easy"]["n"] == 130
    assert len(server.requests) == 1


def test_niah_marks_lengths_beyond_the_context_and_sampling_continues_a_prompt(run, capsys):
    result = scores("a --tasks niah --lengths 1024 --limit 1 --haystack corpus.txt --sample Once")
    assert result["niah"]["beyond_context"] == [1024] and result["niah"]["MQ-NIAH@1024"] == 0
    output = capsys.readouterr().out
    assert output.count("beyond context") == 4 and "a:\nOnce" in output


def test_finished_needle_scores_survive_ctrl_c(run, monkeypatch):
    seen = []

    def answer(subject, budget, prompts, label):
        seen.append(label)
        if len(seen) == 6:
            raise KeyboardInterrupt
        return prompts

    monkeypatch.setattr(evaluation, "greedy_answers", answer)
    with pytest.raises(SystemExit):
        scores("a ./a --tasks niah --lengths 1024 --limit 1 --haystack corpus.txt")
    saved = json.loads(Path("out.json").read_bytes())
    first, second = saved["a"]["niah"], saved["./a"]["niah"]
    assert first["MQ-NIAH@1024"] == second["S-NIAH-1@1024"] == 100 and "S-NIAH-2@1024" not in second
