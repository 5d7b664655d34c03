"""The LLM client and the two writers, against a server on loopback and tiny local models."""

import base64
import io
import json
import re
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import ACTIONS

import lap_nb
from lap_nb.authoring.describe import write_descriptions
from lap_nb.authoring.graph_writer import EXAMPLE, write_graphs
from lap_nb.cli.main import main
from lap_nb.core.cache import Cache
from lap_nb.core.messages import LapError
from lap_nb.pretrained.endpoint import Unfinished
from lap_nb.pretrained.llm import Llm, LocalModel, UnusableReply, open_llm
from lap_nb.problem.dataset import Action, Dataset, Step, Video
from lap_nb.problem.descriptions import DESCRIPTIONS, GRAPHS, describe_actions
from lap_nb.problem.graphs import load_graphs
from lap_nb.video.decoding import write_video

KEY = "sk-made-up-for-this-test"
TEA = Dataset("custom", (Action("boil water", "Tea"), Action("add leaves", "Tea")), ())
GOOD = "1. Heat the kettle until it steams.\n2. Spoon dry tea into the pot."
HANG_UP = object()


def completion(content, ending="stop", **message):
    choice = {"message": {"content": content, **message}, "finish_reason": ending}
    return 200, json.dumps({"choices": [choice]}), {"Content-Type": "application/json"}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({"path": self.path, "key": self.headers["Authorization"], **body})
        self.server.headers = str(self.headers)
        step = self.server.script.pop(0)
        step = step(body) if callable(step) else step
        if step is HANG_UP:
            return
        if isinstance(step, str):
            step = completion(step)
        status, text, headers = step
        self.send_response(status)
        for name, value in {"Content-Length": len(text.encode()), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A server that plays its `script`, with `llm` pointed at it and the client's `waits` recorded."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("LAP_NB_API_KEY", KEY)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.requests, server.waits = [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.llm = open_llm("some-model", endpoint=server.url, cache=Cache(tmp_path / "cache"))
        monkeypatch.setattr(time, "sleep", server.waits.append)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def graph_of(thing):
    before = [[thing, "in", "jar"], ["pot", "is", "empty"], ["jar", "near", "pot"]]
    after = [[thing, "in", "pot"], ["pot", "is", "full"], ["jar", "near", "pot"]]
    return json.dumps({"before": before, "after": after, "question": "Where?", "answer": "In the pot."})


def test_descriptions_are_written_and_replies_cached(server, tmp_path):
    server.script = [GOOD]
    (tmp_path / "how.txt").write_text("Warm the pot first.", encoding="utf-16")
    for name in ("first.json", "second.json"):
        out = write_descriptions(TEA, server.llm, tmp_path / name, how_to=tmp_path / "how.txt")
        assert describe_actions(TEA, out)[1] == "Spoon dry tea into the pot."
    (request,) = server.requests
    assert (request["path"], request["model"]) == ("/v1/chat/completions", "some-model")
    assert request["key"] == f"Bearer {KEY}"
    assert "Warm the pot first." in request["messages"][0]["content"]


def test_a_damaged_cached_reply_is_asked_for_again(server, tmp_path):
    server.script = ["one", "two"]
    server.llm.ask("Count.", str)
    next((tmp_path / "cache").rglob("*.json")).write_text('{"form')
    assert server.llm.ask("Count.", str) == "two"


def test_passing_failures_are_retried_with_longer_waits(server, capsys):
    server.script = [(503, "", {}), HANG_UP, (429, "", {"Retry-After": "9"}), (500, "", {}), "at last"]
    assert server.llm.ask("Hello?", str) == "at last"
    assert server.waits == sorted(server.waits[:2]) + [pytest.approx(9, abs=1), server.waits[3]]
    assert capsys.readouterr().err.count("trying again") == 4


@pytest.mark.parametrize(("failure", "message"), [((503, "", {}), "status 503"), (HANG_UP, "in 5 tries")])
def test_a_server_that_stays_down_gives_one_message(server, failure, message):
    server.script = [failure] * 6
    with pytest.raises(LapError, match=f"{message}.*Finished work is kept"):
        server.llm.ask("Hello?", str)
    assert len(server.requests) == 5


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: completion(text, "length"),
        lambda text: completion(text, "content_filter"),
        lambda text: completion(text, "insufficient_system_resource"),
        lambda text: completion(text, refusal="I will not."),
        lambda text: completion([{"type": "text", "text": text}, {"type": "refusal", "refusal": "No."}]),
        lambda text: "I'm sorry, but I can't help with that request.",
    ],
)
@pytest.mark.parametrize(
    ("write", "text"), [(write_descriptions, "1. Heat the kettle until"), (write_graphs, graph_of("water"))]
)
def test_a_reply_that_was_cut_off_or_refused_is_never_stored(server, tmp_path, spoil, write, text):
    one_action, out = replace(TEA, actions=TEA.actions[:1]), tmp_path / "out.json"
    server.script = [spoil(text)] * 3
    with pytest.raises(LapError, match="1 of 1 actions"):
        write(one_action, server.llm, out)
    assert not list(tmp_path.rglob("*.json"))
    server.script = [completion([{"type": "text", "text": text}], None)]
    assert write(one_action, server.llm, out).is_file()


def error_in(status, **error):
    return status, json.dumps({"error": error}), {"Content-Type": "application/json"}


def test_an_error_inside_a_success_is_retried_or_shown(server):
    late = 200, json.dumps({"choices": [{"error": {"code": "502"}, "finish_reason": "error"}]}), {}
    server.script = [error_in(200, code=429, message="Slow down"), late, "at last"]
    assert server.llm.ask("Hello?", str) == "at last" and len(server.waits) == 2
    for code, message in ((402, "status 402.*No credit.*balance"), ("poor", "an error.*No credit")):
        server.script = [error_in(200, code=code, message=f"No credit for {KEY}")]
        with pytest.raises(LapError, match=message) as raised:
            server.llm.ask("Again?", str)
        assert KEY not in str(raised.value)


def cut_off(tokens):
    status, body, headers = completion(None, "length", reasoning_content="Let me think.")
    return status, json.dumps(json.loads(body) | {"usage": {"completion_tokens": tokens}}), headers


def limits(server):
    return [
        {name: value for name, value in request.items() if "tokens" in name} for request in server.requests
    ]


def test_a_reply_that_was_cut_off_gets_more_room(server):
    other_name = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    server.script = [cut_off(100), cut_off(400), error_in(400, message=other_name), "whole"]
    assert server.llm.ask("Hello?", str) == "whole"
    assert limits(server) == [{}, {"max_tokens": 400}, {"max_tokens": 1600}, {"max_completion_tokens": 1600}]
    server.script = [cut_off(4096), error_in(400, message="max_tokens is too large"), "whole"]
    assert server.llm.ask("Another?", str) == "whole"
    assert limits(server)[4:] == [{}, {"max_tokens": 16384}, {"max_tokens": 8192}]


def test_the_flags_limit_the_tokens_and_the_wait(server, tiny, tmp_path, capsys):
    command = [
        "graphs",
        "--dataset",
        "custom",
        "--data",
        tiny["data"],
        "--model",
        "m",
        "--endpoint",
        server.url,
    ]
    command += ["--out", str(tmp_path / "graphs.json"), "--cache", str(tmp_path / "cache")]
    server.script = [cut_off(50)] * 20
    assert main([*command, "--max-tokens", "50"]) == 1
    assert limits(server) == [{"max_tokens": 50}] * len(ACTIONS)
    assert "cut off at the limit of 50 tokens" in capsys.readouterr().err
    server.script = [lambda body: threading.Event().wait(0.2) or HANG_UP] * 5
    assert main([*command, "--timeout", "0.01"]) == 1
    assert "raise --timeout" in capsys.readouterr().err
    assert main([*command, "--max-tokens", "0"]) == 1 and "cannot be 0" in capsys.readouterr().err


@pytest.mark.parametrize(
    "reply",
    [
        completion("42", reasoning_content="Is it 41?"),
        completion("<think>Is it 41?</think>\n\n42"),
        completion("Is it 41?</think>42"),
        completion([{"type": "reasoning", "text": "Is it 41?"}, {"type": "text", "text": "42"}]),
    ],
)
def test_thinking_is_no_part_of_the_reply(server, reply):
    server.script = [reply]
    assert server.llm.ask("What is six times seven?", str) == "42"


def test_a_local_model_is_asked_not_to_think_and_gets_room_if_it_does(tmp_path, monkeypatch):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"?": 0, "quick": 1, "hmm": 2, "42": 3, "</think>": 4, "end": 5}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
    tokenizer.add_special_tokens({"additional_special_tokens": ["</think>"]})
    tokenizer.chat_template = "{% if enable_thinking is false %}quick{% else %}hmm{% endif %}"
    tokenizer.save_pretrained(tmp_path)
    config = transformers.GPT2Config(
        vocab_size=6, n_embd=8, n_layer=1, n_head=1, n_positions=4000, eos_token_id=5
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    asked = []

    def generate(model, input_ids, max_new_tokens, **options):
        asked.append((input_ids.tolist(), max_new_tokens))
        return torch.tensor([[1, *([2] * 1000 + [4, 3, 5])[:max_new_tokens]]])

    monkeypatch.setattr(transformers.GPT2LMHeadModel, "generate", generate)
    assert open_llm(str(tmp_path), cache=Cache(tmp_path / "cache")).ask("What is it?", str) == "42"
    assert asked == [([[1]], 768), ([[1]], 3072)]


def test_a_query_in_the_address_is_sent(server, tmp_path):
    server.script = ["hello"]
    open_llm("m", endpoint=server.url + "?api-version=1", cache=Cache(tmp_path)).ask("Hello?", str)
    assert server.requests[0]["path"] == "/v1/chat/completions?api-version=1"


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((401, "bad key", {}), "LAP_NB_API_KEY"),
        ((404, "no such model", {}), "no such model"),
        ((307, "", {"Location": "/elsewhere"}), "status 307"),
        ((200, "<html>Welcome</html>", {}), "chat completion"),
        ((200, '{"choices": []}', {}), "chat completion"),
        ((200, "{broken", {"Content-Type": "application/json"}), "chat completion"),
    ],
)
def test_lasting_failures_are_reported_at_once(server, response, message):
    server.script = [response]
    with pytest.raises(LapError, match=message):
        server.llm.ask("Hello?", str)
    assert len(server.requests) == 1


def test_the_key_is_never_stored_or_shown(server, tmp_path, capsys):
    server.script = [GOOD + f" Use {KEY}.", (401, f"Incorrect API key: {KEY}", {})]
    write_descriptions(TEA, server.llm, tmp_path / "out.json")
    with pytest.raises(LapError) as refused:
        server.llm.ask("Hello?", str)
    with pytest.raises(LapError) as mistaken:
        open_llm("some-model", endpoint=server.url, key_variable=KEY, cache=Cache(tmp_path))
    stored = [path.read_text() for path in tmp_path.rglob("*.json")]
    assert len(stored) == 2
    assert KEY not in repr([stored, refused.value, mistaken.value, server.llm, capsys.readouterr()])


def test_another_providers_key_is_not_sent(server, tmp_path, monkeypatch):
    monkeypatch.delenv("LAP_NB_API_KEY")
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway-Key: {KEY}")
    server.script = ["hello"]
    open_llm("some-model", endpoint=server.url, cache=Cache(tmp_path)).ask("Hello?", str)
    assert server.requests[0]["key"] is None and KEY not in server.headers


def test_a_model_that_fails_at_lists_is_asked_one_by_one_and_progress_is_kept(server, tmp_path):
    out = tmp_path / "out.json"
    server.script = ["1. Only one line."] * 3 + ["Heat the kettle."] + ["add leaves"] * 3
    with pytest.raises(LapError, match="1 of 2 actions, such as 'add leaves'"):
        write_descriptions(TEA, server.llm, out)
    assert "from 1 to 2" in server.requests[1]["messages"][2]["content"]
    server.script = ["Spoon in the tea."]
    write_descriptions(TEA, server.llm, out)
    assert describe_actions(TEA, out) == ["Heat the kettle.", "Spoon in the tea."]


def test_an_edit_made_while_the_model_is_writing_survives(server, tmp_path):
    mine = {"action": "boil water", "task": "Tea", "description": "My own words.", "note": "keep"}

    def edit_then_reply(body):
        with DESCRIPTIONS.editing(tmp_path / "out.json") as entries:
            entries.append(mine)
        return GOOD

    server.script = [edit_then_reply]
    out = write_descriptions(TEA, server.llm, tmp_path / "out.json")
    assert DESCRIPTIONS.read(out)[0] == mine
    assert describe_actions(TEA, out) == ["My own words.", "Spoon dry tea into the pot."]


@pytest.mark.parametrize("write", [write_descriptions, write_graphs])
def test_a_file_that_is_not_ours_is_left_alone_and_nothing_is_asked(server, tmp_path, write):
    (tmp_path / "out.json").write_text('{"my": "notes"}')
    with pytest.raises(LapError, match="is not a lap_nb"):
        write(TEA, server.llm, tmp_path / "out.json")
    assert ((tmp_path / "out.json").read_text(), server.requests) == ('{"my": "notes"}', [])


def test_descriptions_too_alike_are_named(server, tmp_path, capsys):
    server.script = [
        "1. A hand slowly tips the water into the pot.\n2. A hand slowly tips the tea into the pot."
    ]
    write_descriptions(TEA, server.llm, tmp_path / "out.json")
    assert re.search("'boil water'.*'add leaves'.*too alike.*0.89", capsys.readouterr().err)


def test_only_failing_graphs_are_written_again(server, tmp_path):
    server.script = [json.dumps(EXAMPLE), graph_of("water"), graph_of("leaves")]
    out = write_graphs(TEA, server.llm, tmp_path / "graphs.json")
    with GRAPHS.editing(out) as entries:
        entries[0]["answer"] = "My own answer."
        entries[1]["before"] = [["my", "unfinished"]]
    graphs = load_graphs(TEA, write_graphs(TEA, server.llm, out))
    assert (graphs[0].answer, graphs[1].before[0]) == ("My own answer.", ("leaves", "in", "jar"))
    assert GRAPHS.read(out)[1]["replaced"]["before"] == [["my", "unfinished"]]


def test_frames_come_from_training_videos_only(server, tmp_path):
    videos = []
    for split, shade, actions in (("test", 20, (0, 1)), ("train", 200, (0,))):
        write_video(tmp_path / f"{split}.mp4", [np.full((32, 32, 3), shade, np.uint8)] * 8, 4)
        steps = tuple(Step(action, action, action + 1) for action in actions)
        videos.append(Video(split, "Tea", split, steps, video_file=tmp_path / f"{split}.mp4"))
    server.script = [graph_of("water"), graph_of("leaves")]
    write_graphs(replace(TEA, videos=tuple(videos)), server.llm, tmp_path / "graphs.json", frames=True)
    with_frames, without = (request["messages"][0]["content"] for request in server.requests)
    sent = [base64.b64decode(part["image_url"]["url"].split(",")[1]) for part in with_frames[1:]]
    assert [np.mean(Image.open(io.BytesIO(jpeg))) for jpeg in sent] == pytest.approx([200] * 3, abs=5)
    assert "Video frames" not in without


@pytest.mark.parametrize("kind", ["decoder", "seq2seq"])
def test_local_models_return_only_their_reply(tmp_path, kind):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"?": 0, "question": 1, "reply": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    if kind == "decoder":
        config = transformers.GPT2Config(vocab_size=3, n_embd=8, n_layer=1, n_head=1, n_positions=16)
        model = transformers.GPT2LMHeadModel(config)
    else:
        config = transformers.T5Config(vocab_size=3, d_model=8, d_ff=8, num_layers=1, num_heads=1)
        model = transformers.T5ForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(suppress_tokens=[0, 1], decoder_start_token_id=0)
    model.save_pretrained(tmp_path)
    local = LocalModel(str(tmp_path))
    assert [local(["question question"], (), attempt, 3) for attempt in (0, 1)] == [Unfinished(tokens=12)] * 2
    with pytest.raises(UnusableReply, match="cut off at the limit of 3 tokens"):
        Llm("local", "local", local, Cache(tmp_path / "cache"), max_tokens=3).ask("question", str)
    local._loaded[0].generation_config.eos_token_id = 2
    assert [local(["question question"], (), attempt, 3) for attempt in (0, 1)] == ["reply"] * 2
    assert Llm("local", "local", local, Cache(tmp_path / "cache")).ask("question", str) == "reply"
    if kind == "decoder":
        with pytest.raises(LapError, match="reads at most 16 tokens"):
            local(["question " * 20])


def test_the_commands_write_beside_a_custom_dataset(server, tmp_path):
    rows = [
        f"{video},{split},{action},{n},{n + 1}"
        for video, split in (("a", "train"), ("b", "test"))
        for n, action in enumerate(["add leaves", "boil water"])
    ]
    (tmp_path / "steps.csv").write_text("\n".join(["video,split,action,start,end", *rows]))
    server.script = [GOOD, graph_of("leaves"), graph_of("water")]
    for command in ("describe", "graphs"):
        options = ["--dataset", "custom", "--data", str(tmp_path), "--model", "m", "--endpoint", server.url]
        assert main([command, *options]) == 0
    written = DESCRIPTIONS.read(tmp_path / "descriptions.json")
    assert written[1]["description"] == "Spoon dry tea into the pot."
    assert GRAPHS.read(tmp_path / "graphs.json")[1]["after"][0] == ["water", "in", "pot"]


def test_a_model_plans_between_the_ends_and_its_invalid_replies_are_counted(server, tiny, tmp_path):
    def reply(body):
        question = body["messages"][0]["content"]
        assert ("grind beans" in question) != ("spread jam" in question) or "stir cup" in question.split(
            "row:"
        )[1]
        return "1. Drop teabag." if "1. boil water\n2. ?\n3. pour milk" in question else "I would rather not."

    server.script += [reply] * 5
    given = {
        "dataset": "custom",
        "data": tiny["data"],
        "method": "lap",
        "recogniser": "truth",
        "planner": "llm",
    }
    run = lap_nb.run(out=tmp_path / "run", llm_model="some-model", llm_endpoint=server.url, **given)
    assert (run.metrics["sr"], run.metrics["no_plan_rate"], len(server.requests)) == (12.5, 75, 5)
    assert "4 of 5 replies of some-model named no valid plan." in run.metrics["caveats"]
    assert not any(KEY.encode() in file.read_bytes() for file in run.folder.rglob("*") if file.is_file())

    # A run folder from someone else must not decide where the key is sent.
    with pytest.raises(LapError, match="name it again, as --set llm_endpoint="):
        lap_nb.evaluate(run, out=tmp_path / "again")
    with pytest.raises(LapError, match="name it again, as --set llm_endpoint="):
        lap_nb.plan(run, "text:boil water", "text:pour milk")
    assert (
        lap_nb.evaluate(run, llm_endpoint=server.url, out=tmp_path / "again").predictions == run.predictions
    )
    assert len(server.requests) == 5
