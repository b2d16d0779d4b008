"""lm-eval's tasks get the answers and the scores that its own `transformers` backend gives."""

import json
import math
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.scoring import assert_batches_generate_as_each_alone
from tests.support import BASE_JOB, flags, keys, read_metrics, small_job, torchrun
from tests.tasks import CHOICE, TASKS, WRITE, sentence, write_tasks
from tests.unit.checkpoint.conftest import one_rank  # noqa: F401
from tests.unit.checkpoint.helpers import masters, run, same
from torchtitan_like.config import load_config
from torchtitan_like.config.schema import Validation
from torchtitan_like.data.batch import IGNORE, PADDING
from torchtitan_like.data.tokenizer import Bytes
from torchtitan_like.errors import UserError
from torchtitan_like.runtime.tasks import open_harness
from torchtitan_like.runtime.tasks.encoder import Encoder, LikelihoodRequest
from torchtitan_like.runtime.tasks.generation import Decoding, draw
from torchtitan_like.runtime.tasks.likelihood import Document, Likelihood, pack, plan_batches
from torchtitan_like.tools import evaluate, export_hf
from torchtitan_like.tools.trained import open_trained

CONTEXT = 64
JOB = keys(model__n_layers=2, training__seq_len=CONTEXT, training__steps=40, optimizer__lr=0.01)
JOB |= keys(data__chat_template="chatml.jinja", checkpoint__enable=True, checkpoint__interval=39)


@pytest.fixture(scope="module")
def trained(one_rank, tmp_path_factory):  # noqa: F811
    """A job that has learnt to spell the tasks' words, its export, and the tasks' folder."""
    pytest.importorskip("lm_eval")
    folder, rng = tmp_path_factory.mktemp("tasks"), random.Random(1)
    lines = (json.dumps({"text": sentence(rng, 30)}) for _ in range(200))
    (folder / "text.jsonl").write_text("\n".join(lines))
    job = small_job(folder, JOB) | keys(training__dataset_path=f"{folder}/text.jsonl")
    run(job)
    export_hf.main([job["job.dump_folder"], f"{folder}/hf"])
    return job, f"{folder}/hf", write_tasks(folder / "tasks")


def by_their_backend(model, folder, names, context=CONTEXT, **options):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    backend = HFLM(model, device="cpu", dtype="float32", max_length=context)
    manager = TaskManager(include_path=folder, include_defaults=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # it runs pip
        patch.setenv("DISABLE_MULTIPROC", "1")
        return simple_evaluate(
            backend, None, names, task_manager=manager, bootstrap_iters=2, **options
        )


def assert_same_as_theirs(printed, samples_file, theirs):
    ours = [json.loads(line) for line in Path(samples_file).read_text().splitlines()]
    expected = [item for items in theirs["samples"].values() for item in items]
    for own, other in zip(ours, expected, strict=True):
        assert own["arguments"] == json.loads(json.dumps(other["arguments"]))
        if own["task"] == "write":
            assert own["resps"] == other["resps"]
        else:  # a log-likelihood, and except for a whole text, whether it is the greedy answer
            np.testing.assert_allclose(own["resps"], np.array(other["resps"]), atol=1e-4, rtol=0)
    scores = {each.pop("name"): each for each in json.loads(printed)}
    assert scores.keys() == theirs["results"].keys()
    for name, metrics in scores.items():
        metrics.pop("perplexity_stderr", None)  # it is drawn at random
        wanted = {metric: theirs["results"][name][f"{metric},none"] for metric in metrics}
        assert metrics == pytest.approx(wanted, rel=1e-4) and metrics
    return ours


@pytest.fixture(scope="module")
def theirs(trained):
    return by_their_backend(*trained[1:], list(TASKS))


@pytest.mark.slow
def test_each_kind_of_task_matches_lm_evals_backend(trained, theirs, tmp_path, capsys):
    job, _, folder = trained
    options = ["--task-path", folder, "--samples", f"{tmp_path}/samples", "--json"]
    capsys.readouterr()
    evaluate.main([job["job.dump_folder"], "--tasks", *TASKS, *options])
    samples = assert_same_as_theirs(capsys.readouterr().out, tmp_path / "samples", theirs)
    texts = [each["resps"][0][0] for each in samples if each["task"] == "write"]
    assert min(map(len, texts)) < 10 <= max(map(len, texts))  # some stop early, and some do not
    answers = [x for each in samples if each["task"] in ("letter", "ending") for x in each["resps"]]
    assert {is_greedy for ((_, is_greedy),) in answers} == {False, True}


@pytest.mark.slow
def test_so_it_does_on_two_ranks_of_which_one_generates(trained, theirs, tmp_path):
    job, _, folder = trained
    options = ["--task-path", folder, "--samples", tmp_path / "samples", "--json"]
    options += ["--validation.local_batch_size=2"]
    done = torchrun(2, "scripts/evaluate.py", job["job.dump_folder"], "--tasks", *TASKS, *options)
    assert done.returncode == 0, done.stderr
    assert_same_as_theirs(done.stdout, tmp_path / "samples", theirs)


@pytest.mark.slow
def test_so_it_does_with_the_chat_template_examples_and_a_limit(trained, tmp_path, capsys):
    begun = {"gen_prefix": "red", "description": "Go on."}
    tasks = {"choice": CHOICE | {"doc_to_text": "{{context}}?"}, "write": WRITE | begun}
    model, folder = trained[1], write_tasks(tmp_path / "tasks", tasks)
    chat = {"apply_chat_template": True, "num_fewshot": 1, "limit": 3}
    theirs = by_their_backend(model, folder, list(tasks), 512, **chat)
    options = ["--chat", "--num-fewshot=1", "--limit=3", "--json", "--validation.seq_len=512"]
    capsys.readouterr()
    places = ["--task-path", folder, "--samples", f"{tmp_path}/samples"]
    evaluate.main([model, "--tasks", *tasks, *places, *options])
    samples = assert_same_as_theirs(capsys.readouterr().out, tmp_path / "samples", theirs)
    assert "<|im_start|>system\nGo on." in samples[-1]["arguments"][0][0]


@pytest.mark.slow
def test_the_table_has_the_loss_and_the_scores_of_a_mean_of_checkpoints(trained, capsys):
    job, _, folder = trained
    arguments = [job["job.dump_folder"], job["training.dataset_path"], "--task-path", folder]
    tables = []
    for average in "12":
        evaluate.main([*arguments, "--average", average, "--tasks", "choice", "whole"])
        tables.append([line.split() for line in capsys.readouterr().out.splitlines()])
    assert [row[:2] for row in tables[0][3:]] == [
        *(["task", "metric"], ["choice", "acc"], ["choice", "acc_norm"]),
        ["whole", "bits_per_byte"],
    ]
    assert [len(row) for row in tables[0][4:]] == [4, 4, 3]  # the last has no standard error
    assert tables[0][1] != tables[1][1] and tables[0][-1] != tables[1][-1]


@pytest.mark.slow
def test_scoring_during_training_changes_no_bit_of_it(trained, tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    job, _, folder = trained
    job = job | keys(training__steps=4, metrics__enable_tensorboard=True)
    plain = masters(run(job, job__dump_folder=tmp_path / "plain"))
    job |= keys(validation__tasks=",".join(TASKS), validation__task_path=folder)
    job |= keys(validation__freq=2, validation__at_start=True, job__dump_folder=tmp_path / "run")
    random.seed(5), np.random.seed(5)
    assert same(masters(run(job)), plain)
    assert random.random() == random.Random(5).random()
    assert np.random.rand() == np.random.RandomState(5).rand()

    lines = read_metrics(tmp_path / "run")
    assert [x["loss"] for x in lines[1:]] == [x["loss"] for x in read_metrics(tmp_path / "plain")]
    assert [x["step"] for x in lines if "task/choice/acc_stderr" in x] == [0, 2, 4]
    events = EventAccumulator(str(tmp_path / "run/tb")).Reload()
    assert [x.step for x in events.Scalars("task/write/exact_match")] == [0, 2, 4]
    capsys.readouterr()
    evaluate.main([f"{tmp_path}/run", "--tasks", *TASKS, "--task-path", folder, "--json"])
    for scores in json.loads(capsys.readouterr().out):
        name = scores.pop("name")
        assert scores == pytest.approx({x: lines[-1][f"task/{name}/{x}"] for x in scores})

    # A run that stopped between its last save and the scoring makes up for it.
    text = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    unscored = {name: value for name, value in lines[-1].items() if not name.startswith("task/")}
    (tmp_path / "run/metrics.jsonl").write_text("\n".join([*text[:-1], json.dumps(unscored), ""]))
    run(job)
    assert read_metrics(tmp_path / "run")[-1] == lines[-1]


BROKEN = {
    "no data": (CHOICE | {"dataset_kwargs": {"data_files": "absent.jsonl"}}, "Loading bad fails"),
    "template": (CHOICE | {"doc_to_text": "{{1 // (3 - context[:3]|length)}}"}, "ZeroDivision"),
    "metric": (WRITE | {"metric_list": [{"metric": "perplexity"}]}, "Computing the tasks' metrics"),
    "unsafe": (WRITE | {"unsafe_code": True}, "runs code that the model writes"),
    "beams": (WRITE | {"generation_kwargs": {"num_beams": 4}}, "num_beams = 4"),
    "top_p": (WRITE | {"generation_kwargs": {"do_sample": True, "top_p": 0}}, "top_p = 0, which"),
    "temperature": (WRITE | {"generation_kwargs": {"temperature": -1}}, "a number from 0"),
    "until": (WRITE | {"generation_kwargs": {"until": [1]}}, "must be texts"),
    "number": (TASKS["whole"] | {"doc_to_target": "gold"}, "which is no text"),
    "no metric": (CHOICE | {"metric_list": []}, "no metric that is a number"),
    "long text": (WRITE | {"generation_kwargs": {"max_gen_toks": 64}}, "fills the context of 64"),
    "long answer": (CHOICE | {"doc_to_choice": ["a", "b", "c" * 70]}, "from 1 to 64"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BROKEN)
def test_a_task_that_cannot_be_scored_fails_before_the_run_has_a_folder(trained, tmp_path, name):
    task, message = BROKEN[name]
    folder = write_tasks(tmp_path / "tasks", {"bad": task})
    tasks = keys(validation__tasks="bad", validation__task_path=folder)
    with pytest.raises(UserError, match=message):
        run(trained[0] | tasks, job__dump_folder=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_mistakes_on_the_command_line_are_named(trained, monkeypatch, tmp_path):
    job, _, folder = trained
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", f"{tmp_path}/x")  # its index is slow
    mistakes = {
        (): "give DATA to measure the loss on, or --tasks",
        ("text.txt", "--limit", "3"): "--limit needs --tasks",
        ("--tasks", "choise", "--task-path", folder): "no task choise. Did you mean choice",
        ("--tasks", "choice", "--task-path", "absent"): "absent, which is no folder",
        ("--tasks", ""): "--tasks has an empty name",
        ("--tasks", "choice", "--chat-template", "chatml.jinja"): "only with --chat",
        ("--tasks", "choice", "--chat", "--chat-template", "absent.jinja"): "absent.jinja",
        ("--tasks", "choice", "--limit", "0"): "validation.task_limit",
        ("--tasks", "choice", "--task-path", folder, "--samples", folder): "cannot be written",
    }
    for arguments, message in mistakes.items():
        with pytest.raises(UserError, match=message):
            evaluate.main([job["job.dump_folder"], *arguments])


def harness_for(folder, tasks, **settings):
    pytest.importorskip("lm_eval")
    path = write_tasks(folder, tasks)
    return open_harness(Validation(tasks=tuple(tasks), task_path=path, **settings))


@pytest.mark.slow
def test_examples_that_a_task_does_not_allow_are_not_dropped_in_silence(tmp_path, caplog):
    never = {"never": CHOICE | {"num_fewshot": 0}}
    with pytest.raises(UserError, match="allows no examples in never"):
        harness_for(tmp_path, never, task_shots=2)
    harness_for(tmp_path, never | {"choice": CHOICE}, task_shots=2)
    assert "no examples in never. As in lm-eval" in caplog.text


@pytest.mark.slow
def test_a_perplexity_that_overflows_is_infinite_and_the_environment_stays(tmp_path, monkeypatch):
    names = [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}]
    harness = harness_for(tmp_path, {"whole": TASKS["whole"] | {"metric_list": names}})
    texts = [request.continuation for request in harness.likelihood_requests]
    removed = []  # other threads would miss these variables
    monkeypatch.setattr(os, "unsetenv", removed.append)
    for nats, perplexity in {2: math.exp(2), 800: math.inf}.items():
        answers = [Likelihood(-nats * len(text.split()), False) for text in texts]
        scores = harness.score(answers, [])["whole"]
        assert scores["word_perplexity"] == pytest.approx(perplexity)
        assert math.isfinite(scores["bits_per_byte"])
    assert not removed


def test_many_requests_with_one_input_do_not_multiply_a_batchs_labels():
    encoder = Encoder(Bytes(), load_config(flags(BASE_JOB)), None, 64, ())
    # These are the requests of acc_mutual_info, for a task whose answers are letters.
    requests = [LikelihoodRequest("task", "", letter) for letter in "ABCD" * 250]
    _, (samples,) = plan_batches(encoder.documents(requests), 4096, 16, 1)
    batch, numbers = pack(samples, 16)
    assert batch.labels.shape == (4, 16, 16)
    found = dict(zip(numbers.tolist(), batch.labels[batch.labels != IGNORE].tolist(), strict=True))
    assert found == dict(enumerate(b"ABCD" * 250))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "qwen3_5"])
def test_other_mixers_generate_in_batches_too(family):
    assert_batches_generate_as_each_alone(family, torch.device("cpu"))


@pytest.mark.slow
def test_tasks_need_no_length_that_suits_the_layout(trained, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "6")
    words = [trained[1], "--tasks", "choice", "--parallelism.context_parallel_degree=3"]
    words += ["--parallelism.pipeline_parallel_degree=2"]
    config = evaluate.config_for(open_trained(trained[1]), *evaluate.read_command_line(words))
    assert config.validation_local_batch_size * config.validation_seq_len >= 4096


@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=30),
    batch_tokens=st.integers(1, 300),
    ranks=st.integers(1, 4),
)
def test_every_answer_is_packed_once_behind_its_own_inputs(lengths, batch_tokens, ranks):
    documents = [
        Document(
            np.arange(length) + 100 * n,
            [(2 * n + k, np.arange(length)[k * length // 2 :] + 100 * n + 1) for k in range(2)],
        )
        for n, length in enumerate(lengths)
    ]
    seq_len, batches = plan_batches(documents, batch_tokens, 8, ranks)
    assert seq_len % 8 == len(batches) % ranks == 0 and len({*map(len, batches)}) == 1
    assert len(batches[0]) * seq_len <= max(batch_tokens, seq_len)
    found = {}
    for batch, requests in (pack(samples, seq_len) for samples in batches):
        is_label = batch.labels != IGNORE
        assert (batch.labels == batch.tokens[..., None] + 1)[is_label].all()
        assert (batch.positions == batch.tokens % 100)[batch.positions != PADDING].all()
        for request, label in zip(requests, batch.labels[is_label].tolist(), strict=True):
            found.setdefault(request, []).append(label)
    assert found == {n: ids.tolist() for each in documents for n, ids in each.answers}


@pytest.mark.parametrize(
    ("options", "chances"),
    [
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1, "top_k": 3}, [0, 4, 2, 3]),
        ({"temperature": 1, "top_p": 0.5}, [0, 4, 0, 3]),
    ],
)
def test_a_task_that_samples_gets_its_distribution(options, chances):
    logits, generator = torch.tensor([1.0, 4, 2, 3]).log(), torch.Generator().manual_seed(0)
    draws = [draw(logits, Decoding((), 1, **options), generator) for _ in range(600)]
    shares = np.bincount(draws, minlength=4) / len(draws)
    np.testing.assert_allclose(shares, np.array(chances) / sum(chances), atol=0.06)
    assert [share > 0 for share in shares] == [chance > 0 for chance in chances]
