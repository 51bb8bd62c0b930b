"""locate_model against a mock Hub, and its cache against huggingface_hub."""

import hashlib
import json
import random
import socket
import ssl
import subprocess
import time
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir, snapshot_download
from huggingface_hub.utils import WeakFileLock

from harness import BUILD, probe
from hub.mock_hub import EXPIRED_TOKEN, LISTING, REPOSITORY, MockHub

FOLDER = "models--owner--model"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONTENT = random.Random(0).randbytes(1_200_000)
BLOB = hashlib.sha256(CONTENT).hexdigest()
LLAMA = {"model_type": "llama", "vocab_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA |= {"hidden_size": 64, "intermediate_size": 64}
CONFIG = {"config.json": json.dumps(LLAMA).encode(), "generation_config.json": b"{}"}
TOKENIZER = CONFIG | {
    "tokenizer.json": b'{"b": 2}',
    "tokenizer_config.json": b"{}",
    "chat_template.jinja": b"",
    "additional_chat_templates/tool use.jinja": b"{{ tools }}",
}
MODEL = TOKENIZER | {WEIGHTS: CONTENT}
COPIES = {
    "README.md": b"#",
    "pytorch_model.bin": b"pickle",
    "consolidated.safetensors": b"again",
    "onnx/config.json": b"{}",
    "onnx/model.onnx": b"graph",
}
NOW = {"Retry-After": 0}


def sharded(*names):
    index = {"weight_map": {f"tensor{i}": name for i, name in enumerate(names)}}
    return TOKENIZER | {INDEX: json.dumps(index).encode()}


def files_in(folder):
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


class User:
    """Someone with a home folder of their own, who reaches no server but the mock."""

    def __init__(self, home, hub):
        self.home = home
        self.cache = home / ".cache" / "huggingface" / "hub"
        self.blobs = self.cache / FOLDER / "blobs"
        self.variables = {"HOME": str(home), "HF_ENDPOINT": hub.url}

    def start(self, levels="all", name=REPOSITORY, revision="main", **variables):
        return self.launch([probe("hub"), name, revision, *levels.split()], variables)

    def launch(self, command, variables):
        return subprocess.Popen(
            command,
            env=self.variables | variables,
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self, process, status=0):
        output, self.log = process.communicate(timeout=30)
        assert process.returncode == status, self.log
        return output.splitlines()

    def locate(self, *arguments, **options):
        return Path(self.finish(self.start(*arguments, **options))[-1])

    def refusal(self, name=REPOSITORY, revision="main", status=2, **variables):
        """What ftune says of a run on that model."""
        (self.home / "rows.jsonl").write_text('{"input_ids": [1, 2]}')
        model = {"name": name, "revision": revision}
        recipe = {"device": "cpu", "model": model, "dataset": {"path": "rows.jsonl"}}
        (self.home / "recipe.yaml").write_text(json.dumps(recipe))
        self.finish(self.launch([BUILD / "ftune", "sft", "recipe.yaml"], variables), status)
        return self.log.splitlines()[-1]


@pytest.fixture
def hub():
    with MockHub() as hub:
        hub.publish(MODEL | COPIES)
        yield hub


@pytest.fixture
def user(tmp_path, hub):
    return User(tmp_path, hub)


@pytest.fixture
def dead_endpoint():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


def test_each_level_fetches_its_files_and_no_copies(user):
    for level, expected in [("config", CONFIG), ("tokenizer", TOKENIZER), ("all", MODEL)]:
        assert files_in(user.locate(level)) == expected
    assert user.log.startswith("Downloading 1.14 MiB of owner/model\nDownloaded 1.14 MiB")


@pytest.mark.parametrize(
    "files",
    [
        sharded("a.safetensors", "b.safetensors", "a.safetensors")
        | {"a.safetensors": b"first", "b.safetensors": b"second"},
        {"adapter_config.json": b"{}", "adapter_model.safetensors": b"low rank"},
    ],
    ids=["shards", "adapter"],
)
def test_weights_come_in_other_layouts(user, hub, files):
    hub.publish(files | COPIES, branch="refs/pr/1")
    assert files_in(user.locate(revision="refs/pr/1")) == files
    assert files_in(user.locate(revision="refs/pr/1", HF_HUB_OFFLINE="1")) == files


def test_a_warm_cache_costs_one_request_a_run(user, hub):
    folder = user.locate()
    hub.seen.clear()
    assert user.locate("config tokenizer all") == folder
    assert ([seen.name for seen in hub.seen], user.log) == ([LISTING], "")


def test_a_new_commit_fetches_only_what_changed(user, hub):
    old = user.locate()
    changed = MODEL | {"config.json": b'{"a": 2}'}
    hub.publish(changed)
    assert files_in(user.locate()) == changed
    assert hub.downloads(WEIGHTS) == [None]
    assert user.locate(revision=old.name) == old
    assert files_in(user.locate(HF_HUB_OFFLINE="1")) == changed


def download_with_python(user, hub, name):
    # huggingface_hub tells the Hub from its store by the host's name, not by the port.
    hub.store_url = hub.store_url.replace("127.0.0.1", "localhost")
    return hf_hub_download(REPOSITORY, name, cache_dir=user.cache, endpoint=hub.url, token=False)


def test_huggingface_hub_reads_our_cache(user, hub):
    folder = user.locate()
    assert snapshot_download(REPOSITORY, cache_dir=user.cache, local_files_only=True) == str(folder)
    assert download_with_python(user, hub, WEIGHTS) == str(folder / WEIGHTS)
    assert hub.downloads(WEIGHTS) == [None]
    scan = scan_cache_dir(user.cache)
    assert not scan.warnings
    assert [set(repository.refs) for repository in scan.repos] == [{"main"}]


def test_we_read_the_cache_of_huggingface_hub(user, hub):
    for name in MODEL:
        download_with_python(user, hub, name)
    hub.seen.clear()
    assert files_in(user.locate(HF_HUB_OFFLINE="1")) == MODEL
    assert files_in(user.locate()) == MODEL
    assert [seen.name for seen in hub.seen] == [LISTING]


def test_the_lock_of_huggingface_hub_is_waited_for(user, hub):
    lock = user.cache / ".locks" / FOLDER / f"{BLOB}.lock"
    lock.parent.mkdir(parents=True)
    with WeakFileLock(lock):
        process = user.start()
        assert any(WEIGHTS in line and "Waiting" in line for line in process.stderr)
        (user.blobs / BLOB).write_bytes(CONTENT)
    assert files_in(user.finish(process)[0]) == MODEL
    assert hub.downloads(WEIGHTS) == []


def test_runs_side_by_side_download_once(user, hub):
    for process in [user.start() for _ in range(4)]:
        assert files_in(user.finish(process)[0]) == MODEL
    assert hub.downloads(WEIGHTS) == [None]


@pytest.mark.parametrize(
    ("faults", "ranges"),
    [
        (["cut", "cut"], [None, "bytes=600000-", "bytes=900000-"]),
        (["cut", "no range"], [None, "bytes=600000-"]),
        (["damaged"], [None, None]),
        ([(503, NOW)] * 5, [None] * 6),
    ],
)
def test_a_download_survives(user, hub, faults, ranges):
    hub.faults[WEIGHTS] = list(faults)
    assert files_in(user.locate()) == MODEL
    assert hub.downloads(WEIGHTS) == ranges


def test_a_killed_download_goes_on_in_the_next_run(user, hub):
    hub.faults[WEIGHTS] = ["stall"]
    partial = user.blobs / f"{BLOB}.incomplete"
    deadline = time.monotonic() + 20
    with user.start() as process:
        while time.monotonic() < deadline and not (
            partial.exists() and partial.stat().st_size == 600_000
        ):
            time.sleep(0.01)
        process.kill()
    assert files_in(user.locate()) == MODEL
    assert hub.downloads(WEIGHTS) == [None, "bytes=600000-"]


@pytest.mark.parametrize("leftover", [b"wrong start", CONTENT, CONTENT + b"!"], ids=len)
def test_a_leftover_is_never_trusted(user, leftover):
    user.blobs.mkdir(parents=True)
    (user.blobs / f"{BLOB}.incomplete").write_bytes(leftover)
    assert files_in(user.locate()) == MODEL


def test_a_deleted_blob_is_fetched_again(user):
    user.locate()
    (user.blobs / BLOB).unlink()
    assert files_in(user.locate()) == MODEL


@pytest.mark.parametrize(
    ("name", "faults", "message"),
    [
        (WEIGHTS, ["damaged"] * 2, "doesn't match its hash"),
        ("tokenizer.json", ["damaged"] * 2, "doesn't match its hash"),
        (WEIGHTS, ["long"], "more than the 1200000 bytes"),
        (WEIGHTS, [(500, NOW)] * 6, "HTTP 500"),
        (WEIGHTS, [(302, {"Location": "/owner/model/resolve/main/" + WEIGHTS})] * 20, "redirects"),
        (LISTING, ["html"], "didn't answer as the Hub does"),
    ],
)
def test_a_failed_download_leaves_nothing_wrong(user, hub, name, faults, message):
    hub.faults[name] = list(faults)
    assert message in user.refusal(status=1)
    assert set(files_in(user.blobs).values()) <= set(TOKENIZER.values())
    assert "not whole" in user.refusal(HF_HUB_OFFLINE="1")


def test_a_rate_limit_is_waited_out(user, hub):
    hub.faults[LISTING] = [(429, {"RateLimit": '"api";r=0;t=2'})]
    start = time.monotonic()
    user.locate("config")
    assert time.monotonic() - start >= 2
    assert "HTTP 429; trying again in 2s" in user.log


def test_the_token_goes_to_the_hub_alone(user, hub):
    user.cache.mkdir(parents=True)
    (user.cache.parent / "token").write_text("from-file\n")
    user.locate()
    sent = {(seen.server, seen.headers["Authorization"]) for seen in hub.seen}
    assert sent == {("hub", "Bearer from-file"), ("store", None)}
    user.locate(HF_TOKEN="from-variable")
    assert hub.seen[-1].headers["Authorization"] == "Bearer from-variable"


@pytest.mark.parametrize(
    ("variables", "cache"),
    [
        ({"XDG_CACHE_HOME": "~/x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/x", "HF_HOME": "home"}, "home/hub"),
        ({"HF_HOME": "home", "HF_HUB_CACHE": "~/cache"}, "cache"),
    ],
)
def test_variables_move_the_cache(user, variables, cache):
    assert user.locate("config", **variables).parents[2] == user.home / cache


def test_offline_mode_asks_nobody(user, hub):
    assert "Unset HF_HUB_OFFLINE" in user.refusal(HF_HUB_OFFLINE="TRUE")
    assert not hub.seen
    folder = user.locate("tokenizer")
    hub.seen.clear()
    assert user.locate("tokenizer", TRANSFORMERS_OFFLINE="1") == folder
    assert "not whole" in user.refusal(HF_HUB_OFFLINE="on")
    assert not hub.seen


def test_the_cache_stands_in_for_a_hub_that_is_down(user, hub, dead_endpoint):
    assert "Check the connection" in user.refusal(status=1, HF_ENDPOINT=dead_endpoint)
    folder = user.locate()
    hub.faults[LISTING] = ["stall"]
    for endpoint in [dead_endpoint, hub.url]:
        start = time.monotonic()
        assert user.locate("config all", HF_ENDPOINT=endpoint) == folder
        assert time.monotonic() - start < 5
        assert user.log.count("using the cached copy of owner/model") == 1


def test_a_run_that_began_from_the_cache_keeps_to_its_commit(user, hub):
    folder = user.locate("config")
    hub.publish(MODEL | {"config.json": b'{"a": 2}'})
    hub.faults[LISTING] = [(503, {})]
    assert user.locate("config all") == folder
    assert files_in(folder) == MODEL


def test_a_private_authority_is_trusted_on_request(tmp_path):
    command = "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out ca.pem -subj /CN=mock"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command.split() + names, cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    with MockHub(tls) as hub:
        hub.publish(MODEL)
        user = User(tmp_path, hub)
        assert "SSL_CERT_FILE" in user.refusal(status=1)
        assert files_in(user.locate("config", SSL_CERT_FILE="ca.pem")) == CONFIG
        assert files_in(user.locate(CURL_CA_BUNDLE="ca.pem")) == MODEL


def test_names_from_the_server_stay_in_the_cache(user, hub):
    hub.publish(MODEL | {"additional_chat_templates/../../../../../../out.jinja": b"!"})
    assert files_in(user.locate()) == MODEL
    hub.publish(sharded("../out.safetensors") | {"../out.safetensors": b"!"})
    assert "expected a file in the model's folder" in user.refusal()
    hub.publish(CONFIG)
    hub.tags["config.json"] = "../../../out"
    assert "gave no hash" in user.refusal(status=1)
    hub.commits["../../out"], hub.refs["next"] = MODEL, "../../out"
    assert "didn't answer as the Hub does" in user.refusal(revision="next", status=1)
    assert not list(user.home.rglob("out*"))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (TOKENIZER | COPIES, "only as PyTorch .bin files"),
        ({"model.Q4.gguf": b"!"}, "has GGUF files but no config.json"),
        (TOKENIZER, "has no model.safetensors"),
        (sharded("a.safetensors"), "names a.safetensors, which the repository lacks"),
    ],
)
def test_a_repository_without_usable_weights_is_refused(user, hub, files, message):
    hub.publish(files)
    assert message in user.refusal()


def test_a_refusal_says_how_to_get_access(user, hub):
    assert "if the model is private, set HF_TOKEN" in user.refusal(name="owner/missing")
    assert 'no branch, tag or commit "v9"' in user.refusal(revision="v9")
    hub.faults["config.json"] = [(403, {"X-Error-Code": "GatedRepo"})]
    assert f"is gated: ask for access at {hub.url}/owner/model" in user.refusal()


def test_an_expired_login_stops_only_what_needs_one(user, hub):
    renewal = f"refuses the token in HF_TOKEN: put one from {hub.url}/settings/tokens"
    assert renewal in user.refusal(name="owner/private", HF_TOKEN=EXPIRED_TOKEN)
    hub.faults["config.json"] = [(401, {"X-Error-Code": "GatedRepo"})]
    assert renewal in user.refusal(HF_TOKEN=EXPIRED_TOKEN) and "is gated" in user.log
    assert EXPIRED_TOKEN not in user.log
    assert (user.locate(HF_TOKEN=EXPIRED_TOKEN) / "config.json").exists()


def test_a_folder_is_taken_as_it_is_and_a_mistyped_one_is_named(user, hub):
    (user.home / "owner" / "model").mkdir(parents=True)
    (user.home / "weights").touch()
    assert user.locate() == Path(REPOSITORY)
    assert "no such folder" in user.refusal(name="./owner/modle")
    assert 'Did you mean "model"?' in user.log
    assert "this is a file" in user.refusal(name="weights")
    assert "expected a branch" in user.refusal(name="a/b", revision="../main")
    assert not hub.seen


def test_a_cache_that_cannot_be_written_is_named(user):
    (user.home / "file").touch()
    assert "HF_HOME moves the cache" in user.refusal(status=1, HF_HOME="file")
